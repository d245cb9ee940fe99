"""How long `jaxrl train` takes to its first step, once an earlier run has filled the caches."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Case, Options, Timing, exact_pair
from benchmarks.results import spread

PAIRS, PROMPT, ANSWER, STEPS = 2, 32, 16, 100
STEADY_STEPS = 3
# What the installed `jaxrl` script does, on a machine with no torch.
JAXRL = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; from jaxrl.cli.main import main; main()"]


def cases(options: Options) -> Iterator[Case]:
    title = f"From `jaxrl train` to the end of its first step: DPO, {PAIRS} pairs of {PROMPT} and {ANSWER} tokens"
    yield Case("start", title, partial(time_start, options.model, options.samples), warm_up=0)


def time_start(model: str, samples: int) -> Timing:
    folder, rng = Path(tempfile.mkdtemp()), random.Random(0)
    pairs, config = folder / "pairs.jsonl", folder / "config.yaml"
    pairs.write_text("".join(json.dumps(exact_pair(PROMPT, ANSWER, rng)) + "\n" for _ in range(PAIRS * STEPS)))
    settings = {
        "model": {"name": model},
        "objective": {"name": "dpo"},
        "data": {"train": str(pairs)},
        "train": {"batch_size": PAIRS, "cache_dir": str(folder / "cache")},
    }
    config.write_text(json.dumps(settings))
    cold, step_times = launch(config, folder / "warming", 1 + STEADY_STEPS)
    step = statistics.median(step_times[1:])
    seconds = [launch(config, folder / f"run-{number}", 1)[0] for number in range(samples)]
    note = (
        f"Less the {step:.2f} s of a later step, the first step begins after {spread([x - step for x in seconds])} s. "
        f"With empty token and compilation caches, it ends after {cold - sum(step_times[1:]):.1f} s."
    )
    return Timing(seconds, note=note)


def launch(config: Path, output: Path, steps: int) -> tuple[float, list[float]]:
    """The seconds until that many steps are in `metrics.jsonl`, and their own times. The run is then killed."""
    metrics, log = output / "metrics.jsonl", output.with_suffix(".log")
    started = time.perf_counter()
    with log.open("w") as file:
        run = subprocess.Popen([*JAXRL, "train", config, f"output_dir={output}"], stdout=file, stderr=file)
    try:
        while not (metrics.exists() and (text := metrics.read_text()).count("\n") >= steps):
            if run.poll() is not None:
                raise RuntimeError(f"jaxrl train ended with status {run.returncode}:\n{log.read_text()}")
            time.sleep(0.02)
        return time.perf_counter() - started, [json.loads(line)["step_time"] for line in text.splitlines()[:steps]]
    finally:
        run.kill()
        run.wait()
