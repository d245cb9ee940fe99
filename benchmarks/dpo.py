"""A DPO step with AdamW, reference pass included: on pairs of one length, on real pairs, and with LoRA."""

import json
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import Case, Options, Rows, Side, exact_pair
from benchmarks.trainers import baseline_sides, on_torch, split_batch, time_jaxrl, time_trl
from benchmarks.tunix_dpo import time_tunix

PAIRS, PROMPT, ANSWER = 2, 384, 64
REAL_DATA = {"dpo-short": "qa_feedback/train.jsonl", "dpo-long": "qa_feedback/with_passages.jsonl"}


def cases(options: Options) -> Iterator[Case]:
    rng = random.Random(0)
    rows = [exact_pair(PROMPT, ANSWER, rng) for _ in range(PAIRS * options.steps)]
    config = jaxrl_config(options, PAIRS, PROMPT + ANSWER)
    ours, work = partial(time_jaxrl, config, rows), f"{PAIRS} pairs of {PROMPT} prompt and {ANSWER} answer tokens"
    tunix = Side(
        "Tunix's `DPOTrainer`",
        partial(time_tunix, options.model, rows, PAIRS),
        python=options.tunix_python or "",
        skip="" if options.tunix_python else "give --tunix-python PATH, a Python 3.12 that has google-tunix.",
    )
    # TRL's layout in jaxrl, which parts the gain of the shared prompt from that of XLA.
    unshared = partial(time_jaxrl, config | {"objective": {"name": "dpo", "layout": "concatenated"}}, rows)
    own = [*baseline_sides(options, ours), Side("jaxrl, concatenated", unshared)]
    yield Case("dpo", f"DPO, {work}", ours, [*own, *trl_sides(options, rows, PAIRS, [PAIRS]), tunix])

    yield real_case(options, "dpo-short", "short prompts", batch=8, at_once=[8, 2, 1], max_length=1024)
    # One of these pairs already makes large matrices, so a second at once would only add padding and memory.
    yield real_case(options, "dpo-long", "passages in the prompt", batch=2, at_once=[1], max_length=2048)

    adapted = partial(time_jaxrl, config | {"model": {"name": options.model, "lora": {"rank": 16}}}, rows)
    yield Case("lora", f"DPO with LoRA of rank 16, {work}", adapted, [Side("jaxrl", ours, "all weights")])


def real_case(options: Options, name: str, kind: str, *, batch: int, at_once: Sequence[int], max_length: int) -> Case:
    """jaxrl gets the whole file, since the longest pair bears on the width of its rows. `max_length` cuts nothing."""
    rows = real_pairs(options, name, batch)
    config = jaxrl_config(options, batch, max_length)
    ours = partial(time_jaxrl, config, rows)
    unpacked = partial(time_jaxrl, config | {"data": config["data"] | {"packing": False}}, rows)
    own = [*baseline_sides(options, ours), Side("jaxrl, unpacked", unpacked)]
    return Case(
        name,
        f"DPO, {batch} real pairs with {kind}",
        ours,
        [*own, *trl_sides(options, rows[: batch * options.steps], batch, at_once)],
        skip="" if rows else how_to_supply(REAL_DATA[name]),
    )


def real_pairs(options: Options, name: str, batch: int) -> Rows:
    """The pairs of the case of that name, shuffled, after a batch to warm up on."""
    rows = read_pairs(options, REAL_DATA[name])
    # Neighbours in these files share a question, and so have less padding than a real run's batches.
    random.Random(0).shuffle(rows)
    # The warm-up is quickest on the shortest pairs.
    return sorted(rows, key=lambda row: len(str(row)))[:batch] + rows


def read_pairs(options: Options, name: str) -> Rows:
    """The records of that file in the data folder; none if it is not there."""
    if not (options.data and (options.data / name).is_file()):
        return []
    return [json.loads(line) for line in (options.data / name).read_bytes().splitlines() if line.strip()]


def how_to_supply(name: str) -> str:
    return f"give --data DIR, where DIR/{name} has chat messages under prompt, chosen and rejected."


def jaxrl_config(options: Options, batch: int, max_length: int) -> dict[str, Any]:
    return {
        "model": {"name": options.model},
        "objective": {"name": "dpo"},
        "data": {"max_length": max_length},
        "train": {"steps": options.steps, "batch_size": batch},
    }


def trl_sides(options: Options, rows: Rows, batch: int, at_once: Sequence[int]) -> list[Side]:
    """TRL 1.20 has turned its `padding_free` off, so accumulating gradients is its only way to pad less."""
    sides = []
    for size in at_once:
        settings = {"max_length": None, "max_steps": options.steps, **split_batch(batch, size)}
        theirs = partial(time_trl, "DPO", options.model, settings, rows)
        sides += on_torch("TRL's `DPOTrainer`", theirs, options, f"{size} at once")
    return sides
