"""A DPO step with LoRA on a mixture of experts, and on a decoder with gated delta nets."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks.dpo import ANSWER, PAIRS, PROMPT, REAL_DATA, how_to_supply, jaxrl_config, real_pairs
from benchmarks.harness import Case, Options, Rows, Timing, exact_pair
from benchmarks.random_models import qwen3_5, random_model
from benchmarks.trainers import on_torch, split_batch, time_jaxrl, time_trl

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANK = 16
REAL_BATCH = 4


def cases(options: Options) -> Iterator[Case]:
    rng = random.Random(0)
    even = [exact_pair(PROMPT, ANSWER, rng) for _ in range(PAIRS * options.steps)]
    real = real_pairs(options, "dpo-short", REAL_BATCH)
    models = [
        ("experts", "Granite 3.1 1B-A400M", partial(str, GRANITE), ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("delta-net", "a random Qwen3.5 of 216M", partial(random_model, qwen3_5, options.model), ["all-linear"]),
    ]
    for name, title, find, targets in models:
        case = partial(lora_case, options, find, targets)
        yield case(name, f"{title}, {PAIRS} pairs of {PROMPT} and {ANSWER} words", even, PAIRS, [PAIRS])
        yield case(f"{name}-short", f"{title}, {REAL_BATCH} real pairs", real, REAL_BATCH, [REAL_BATCH, 1])


def lora_case(
    options: Options,
    find: Callable[[], str],
    targets: list[str],
    name: str,
    title: str,
    rows: Rows,
    batch: int,
    at_once: Sequence[int],
) -> Case:
    """`find` gives the model's name, in the side's own process."""
    peers = []
    for size in at_once:
        settings = {"max_length": None, "max_steps": options.steps, **split_batch(batch, size)}
        theirs = partial(_time_trl, find, targets, settings, rows[: batch * options.steps])
        peers += on_torch("TRL's `DPOTrainer`", theirs, options, f"{size} at once")
    ours = partial(_time_jaxrl, find, targets, jaxrl_config(options, batch, 1024), rows)
    return Case(
        name, f"DPO with LoRA, {title}", ours, peers, skip="" if rows else how_to_supply(REAL_DATA["dpo-short"])
    )


def _time_jaxrl(find: Callable[[], str], targets: list[str], config: dict, rows: Rows) -> Timing:
    return time_jaxrl(config | {"model": {"name": find(), "lora": {"rank": RANK, "target_modules": targets}}}, rows)


def _time_trl(find: Callable[[], str], targets: list[str], settings: dict, rows: Rows) -> Timing:
    import peft

    modules = targets[0] if targets == ["all-linear"] else targets
    lora = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules=modules, task_type="CAUSAL_LM")
    return time_trl("DPO", find(), settings, rows, peft_config=lora)
