"""A whole GRPO step, sampling included and with no KL, against TRL's `GRPOTrainer`."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.harness import Case, Options, exact_text
from benchmarks.trainers import on_torch, time_jaxrl, time_trl

GROUP = 8
LENGTHS = {"grpo": (256, 32), "grpo-short-prompt": (48, 128)}


def by_place(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Rewards that always differ, so that no group is skipped."""
    # Each side samples its own text, so this shows whether they did the same work.
    print(f"    Sampled {sum(map(len, completion_ids))} tokens, and {max(map(len, completion_ids))} in the longest.")
    return [float(place) for place in range(len(completion_ids))]


def cases(options: Options) -> Iterator[Case]:
    for name, (prompt, completion) in LENGTHS.items():
        rng = random.Random(0)
        rows = [{"prompt": exact_text(prompt, rng)} for _ in range(options.steps)]
        shared = {"num_generations": GROUP, "max_completion_length": completion}
        ours = {
            "model": {"name": options.model},
            "objective": {"name": "grpo", **shared},
            "train": {"steps": options.steps, "batch_size": 1},
        }
        theirs = {"max_steps": options.steps, "per_device_train_batch_size": GROUP, **shared}
        yield Case(
            name,
            f"GRPO, a prompt of {prompt} tokens with {GROUP} completions of {completion}",
            partial(time_jaxrl, ours, rows, reward_funcs=by_place),
            on_torch("TRL", partial(time_trl, "GRPO", options.model, theirs, rows, reward_funcs=by_place), options),
        )
