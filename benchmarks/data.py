"""Preparing pairs for DPO with SmolLM2's tokenizer: against TRL, at ten times the size, and again from the cache."""

import json
import os
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks.dpo import REAL_DATA, how_to_supply, read_pairs
from benchmarks.harness import Case, Options, Rows, Side, Timing, exact_pair, time_calls
from benchmarks.trainers import hide_torch

PROMPT, ANSWER, MAX_LENGTH = 24, 25, 1024


def cases(options: Options) -> Iterator[Case]:
    yield make_case(options, "data", "made-up pairs", [])
    chats = read_pairs(options, REAL_DATA["dpo-short"])
    yield make_case(options, "data-chats", "real chats", chats, "" if chats else how_to_supply(REAL_DATA["dpo-short"]))


def make_case(options: Options, name: str, kind: str, like: Rows, skip: str = "") -> Case:
    few, many = options.pairs, 10 * options.pairs
    ours, theirs = (partial(prepare, options.model, like) for prepare in (prepare_with_jaxrl, prepare_with_trl))
    return Case(
        name,
        f"Preparing {few:,} {kind}",
        partial(ours, few),
        [
            Side("TRL's `DPOTrainer`", partial(theirs, few, n), f"processes={n}")
            for n in sorted({1, os.cpu_count() or 1})
        ],
        also=[Side(f"Preparing {many:,} {kind}", partial(ours, many), cache) for cache in ("", "from the cache")],
        warm_up=0,
        skip=skip,
    )


def file_of_pairs(like: Rows, count: int) -> Path:
    """Different pairs: made-up text, or those chats again and again with the questions numbered.

    The sides of a case share their temporary folder, so the first to ask writes the file.
    """
    path, rng = Path(tempfile.gettempdir(), f"{count}.jsonl"), random.Random(0)
    if not path.exists():
        with path.open("w") as file:
            for number in range(count):
                if like:
                    row = like[number % len(like)]
                    row = row | {"prompt": [x | {"content": f"{number}. {x['content']}"} for x in row["prompt"]]}
                else:
                    row = exact_pair(PROMPT, ANSWER, rng)
                file.write(json.dumps(row) + "\n")
    return path


def prepare_with_jaxrl(model: str, like: Rows, count: int) -> Timing:
    hide_torch()
    import jax

    from jaxrl.training.config_file import load_config
    from jaxrl.training.job import Job

    path = file_of_pairs(like, count)
    data, train = {"train": path, "max_length": MAX_LENGTH}, {"cache_dir": path.parent / "cache"}
    config = load_config({"model": {"name": model}, "objective": {"name": "dpo"}, "data": data, "train": train})
    job = Job(config, jax.devices())
    job.objective.preparation()

    def prepare(_: int) -> object:
        dataset = job.read("train")["train"]
        # The rest of what a start asks of the data.
        return job.microbatch_shape(dataset), dataset.digest

    return time_calls(prepare, 1)


def prepare_with_trl(model: str, like: Rows, count: int, processes: int) -> Timing:
    import datasets
    import transformers
    import trl

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    path, cache = file_of_pairs(like, count), tempfile.mkdtemp()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    workers = processes if processes > 1 else None
    config = trl.DPOConfig(cache, max_length=MAX_LENGTH, dataset_num_proc=workers, bf16=False, use_cpu=True)
    # The trainer's own method, without the model that its constructor would load.
    method = partial(trl.DPOTrainer._prepare_dataset, SimpleNamespace(_tokenizer=tokenizer))

    def prepare(_: int) -> object:
        return method(datasets.Dataset.from_json(str(path), cache_dir=cache), tokenizer, config, "train")

    return time_calls(prepare, 1)
