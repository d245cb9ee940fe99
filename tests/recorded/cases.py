"""Files of cases, one JSON object a line, each with its inputs and what a reference made of them."""

import json
from pathlib import Path

TESTS = Path(__file__).parents[1]


def read_cases(name):
    return [json.loads(line) for line in (TESTS / name).read_text().splitlines()]


def record_cases(name, outputs_of):
    """Writes each case's outputs anew. To add a case, append a line with its inputs alone."""
    cases = [case | outputs_of(case) for case in read_cases(name)]
    (TESTS / name).write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
