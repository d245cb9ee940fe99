"""Puts seeded damaged input through every parser: `python -m tests.damaged --count 2000`. It needs Linux.

Each input must give a result or a `UserError`, within the limits in `runner.py`. The exit status is 1 if one does not.
"""

import argparse
import fnmatch
import os
import sys
import warnings
from collections import Counter

# The threads of the tokenizer's pool would be missing in a forked child.
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from tests.damaged import calls, configs, files, shards
from tests.damaged.runner import outcomes

PARSERS = files.PARSERS | shards.PARSERS | configs.PARSERS | calls.PARSERS


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--count", type=int, default=1000, help="inputs for each parser")
    options.add_argument("--first", type=int, default=0, help="the first input's number, to repeat a failure")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--only", nargs="+", default=["*"], help=f"globs of: {', '.join(PARSERS)}")
    given = options.parse_args()
    names = [name for name in PARSERS if any(fnmatch.fnmatch(name, pattern) for pattern in given.only)]
    if not names:
        options.error("--only matches no parser.")

    # Pillow warns of each damaged tag.
    warnings.filterwarnings("ignore", module="PIL")
    files.warm_up()
    numbers, failures = range(given.first, given.first + given.count), []
    print(f"{'parser':20}{'inputs':>10}{'results':>10}{'errors':>10}{'failures':>10}", flush=True)
    for name in names:
        found = dict(zip(numbers, outcomes(name, PARSERS[name], numbers, given.seed), strict=True))
        kinds = Counter(outcome.kind for outcome in found.values())
        print(f"{name:20}{len(found):10}{kinds['result']:10}{kinds['error']:10}{kinds['failure']:10}", flush=True)
        failures += [f"{name} {number}: {cause!a}" for number, (kind, cause) in found.items() if kind == "failure"]
    print(*failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
