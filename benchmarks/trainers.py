"""Times the steps of jaxrl, transformers and TRL, each reading its rows in the order given."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Options, Rows, Side, Timing, between

TRAINING_ARGUMENTS = {
    "use_cpu": True,
    "lr_scheduler_type": "constant",
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def hide_torch() -> None:
    """transformers imports torch if it can, and a user of jaxrl has none to count against its time and memory."""
    sys.modules["torch"] = None


def time_jaxrl(config: dict[str, Any], rows: Rows, **arguments: Any) -> Timing:
    """An ordinary run, whose peak memory includes the last checkpoint and the export."""
    hide_torch()
    import jaxrl

    if config["objective"]["name"] != "plm":
        config = config | {"data": config.get("data", {}) | {"shuffle": False}}
    with tempfile.TemporaryDirectory() as folder:
        jaxrl.train(config | {"output_dir": folder}, train_data=rows, **arguments)
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    # jaxrl counts the update's three passes, and GRPO's sampler makes a fourth.
    passes = 4 / 3 if config["objective"]["name"] == "grpo" else 1
    flops = [passes * line["model_flops_per_second"] * line["step_time"] for line in lines]
    return Timing([line["step_time"] for line in lines], flops)


def baseline_sides(options: Options, run: Callable[[], Timing]) -> list[Side]:
    """The same run of jaxrl in the other checkout, if there is one."""
    return [Side("the baseline", partial(_in_checkout, options.baseline, run))] if options.baseline else []


def _in_checkout(checkout: Path, run: Callable[[], Timing]) -> Timing:
    assert "jaxrl" not in sys.modules
    sys.path.insert(0, str(checkout))
    return run()


def time_trainer(trainer: Any) -> Timing:
    """For one of transformers' or TRL's trainers."""
    import transformers

    moments = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

        on_step_end = on_train_begin

    trainer.add_callback(Clock())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return between(moments)


def time_trl(
    kind: str,
    model: str,
    settings: dict[str, Any],
    rows: Rows,
    prepare: Callable[[Any], None] = lambda trainer: None,
    **arguments: Any,
) -> Timing:
    import datasets
    import trl

    datasets.disable_progress_bars()
    samples = kind in ("GRPO", "Distillation")
    in_order = {"shuffle_dataset": False} if samples else {"train_sampling_strategy": "sequential"}
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{kind}Config")(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            # TRL's defaults for these two are slower on a CPU.
            activation_checkpointing=False,
            bf16=False,
            **TRAINING_ARGUMENTS | in_order | settings,
        )
        data = datasets.Dataset.from_list(rows)
        trainer = getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=data, **arguments)
        prepare(trainer)
        return time_trainer(trainer)


def split_batch(batch: int, at_once: int) -> dict[str, int]:
    """A trainer's arguments for a step on `batch` examples. The fewer at once, the less of them is padding."""
    return {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": batch // at_once}


def on_torch(name: str, run: Callable[[], Timing], options: Options, *settings: str) -> list[Side]:
    """A side for each thread count."""
    sides = []
    for threads in options.threads:
        named = [*settings, f"threads={threads}"] if len(options.threads) > 1 else settings
        sides.append(Side(name, partial(_with_threads, threads, run), ", ".join(named)))
    return sides


def _with_threads(threads: int, run: Callable[[], Timing]) -> Timing:
    import torch

    torch.set_num_threads(threads)
    return run()
