"""A reward model's step with AdamW, from a language model with a new head, on real pairs with passages."""

from collections.abc import Iterator
from functools import partial

from benchmarks.dpo import REAL_DATA, how_to_supply, jaxrl_config, real_pairs
from benchmarks.harness import Case, Options
from benchmarks.trainers import on_torch, split_batch, time_jaxrl, time_trl

PAIRS, MAX_LENGTH = 2, 2048


def cases(options: Options) -> Iterator[Case]:
    """jaxrl gets the whole file, as in DPO's cases. `MAX_LENGTH` drops nothing."""
    rows = real_pairs(options, "dpo-long", PAIRS)
    config = jaxrl_config(options, PAIRS, MAX_LENGTH) | {"objective": {"name": "reward"}}
    # A second pair at once would only add padding and memory.
    settings = {"max_length": None, "max_steps": options.steps, **split_batch(PAIRS, 1)}
    theirs = partial(time_trl, "Reward", options.model, settings, rows[: PAIRS * options.steps])
    yield Case(
        "reward",
        f"Reward model, {PAIRS} real pairs with passages in the prompt",
        partial(time_jaxrl, config, rows),
        on_torch("TRL's `RewardTrainer`", theirs, options, "1 at once"),
        skip="" if rows else how_to_supply(REAL_DATA["dpo-long"]),
    )
