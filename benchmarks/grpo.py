"""A whole GRPO step, sampling included and with no KL, against TRL's `GRPOTrainer`; and what a length limit costs."""

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness import Case, Options, Rows, Side, Timing, exact_text, time_calls
from benchmarks.trainers import baseline_sides, hide_torch, on_torch, time_jaxrl, time_trl

GROUP = 8
LENGTHS = {"grpo": (256, 32), "grpo-short-prompt": (48, 128)}
_COUNTRIES = ("France", "Japan", "Italy", "Egypt", "Canada", "Spain", "Peru", "Kenya")


def by_place(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Rewards that always differ, so that no group is skipped."""
    # Each side samples its own text, so this shows whether they did the same work.
    print(f"    Sampled {sum(map(len, completion_ids))} tokens, and {max(map(len, completion_ids))} in the longest.")
    return [float(place) for place in range(len(completion_ids))]


def cases(options: Options) -> Iterator[Case]:
    for name, (prompt, completion) in LENGTHS.items():
        rng = random.Random(0)
        rows = [{"prompt": exact_text(prompt, rng)} for _ in range(options.steps)]
        title = f"GRPO, a prompt of {prompt} tokens with {GROUP} completions of {completion}"
        yield _step(name, title, options, rows, batch=1, limit=completion)

    lines = (options.data / "gsm8k" / "train.jsonl").read_bytes().splitlines() if options.data else []
    rows = [{"prompt": [{"role": "user", "content": json.loads(x)["question"]}]} for x in lines[: 2 * options.steps]]
    case = _step("grpo-gsm8k", f"GRPO on GSM8K, 2 prompts with {GROUP} completions of up to 384", options, rows, 2, 384)
    yield replace(case, skip="" if rows else "give --data DIR.")

    low = Side("a limit of 128", partial(_time_short_answers, options, 128))
    title = f"{len(_COUNTRIES)} short answers under a limit of 4,096"
    yield Case("length-limit", title, partial(_time_short_answers, options, 4096), [low])


def _step(name: str, title: str, options: Options, rows: Rows, batch: int, limit: int) -> Case:
    shared = {"num_generations": GROUP, "max_completion_length": limit}
    config = {
        "model": {"name": options.model},
        "objective": {"name": "grpo", **shared},
        "train": {"steps": options.steps, "batch_size": batch},
    }
    ours = partial(time_jaxrl, config, rows, reward_funcs=by_place)
    # A group at a time, for TRL's memory.
    sizes = {"max_steps": options.steps, "per_device_train_batch_size": GROUP, "gradient_accumulation_steps": batch}
    theirs = partial(time_trl, "GRPO", options.model, sizes | shared, rows, reward_funcs=by_place)
    return Case(name, title, ours, [*baseline_sides(options, ours), *on_torch("TRL's `GRPOTrainer`", theirs, options)])


def _time_short_answers(options: Options, limit: int) -> Timing:
    hide_torch()
    import jaxrl

    model, prompts = jaxrl.load_model(options.model), [f"What is the capital of {name}?" for name in _COUNTRIES]
    return time_calls(lambda _: jaxrl.generate(model, prompts, max_new_tokens=limit), options.steps)
