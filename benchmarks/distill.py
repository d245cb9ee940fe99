"""A whole step of on-policy distillation, sampling included, against TRL's `DistillationTrainer`."""

import json
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Case, Options
from benchmarks.trainers import on_torch, split_batch, time_jaxrl, time_trl

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS, COMPLETION = 4, 64


def cases(options: Options) -> Iterator[Case]:
    lines = (options.data / "gsm8k" / "train.jsonl").read_bytes().splitlines() if options.data else []
    # The whole file, from which a real run would choose the widths of its rows.
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    # Greedy, so that both sides write the same completions and do the same work.
    shared = {"max_completion_length": COMPLETION, "top_k": 1}
    config = {
        "model": {"name": options.model},
        "objective": {"name": "distill", "teacher": TEACHER, **shared},
        "train": {"steps": options.steps, "batch_size": PROMPTS},
    }
    settings = shared | split_batch(PROMPTS, PROMPTS) | {"max_steps": options.steps}
    settings |= {"teacher_model_init_kwargs": {"dtype": "float32"}}
    theirs = partial(time_trl, "Distillation", options.model, settings, rows, teacher_model=TEACHER)
    yield Case(
        "distill",
        f"Distillation from SmolLM2-360M, {PROMPTS} prompts of GSM8K with completions of up to {COMPLETION}",
        partial(time_jaxrl, config, rows),
        on_torch("TRL's `DistillationTrainer`", theirs, options),
        skip="" if rows else "give --data DIR.",
    )
