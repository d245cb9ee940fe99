"""Bounds on every number of a config, which no real run reaches. Past them it would overflow, or fill the memory."""

import fnmatch
from collections.abc import Iterator
from typing import Any

from jaxrl.errors import UserError
from jaxrl.training.config import Config
from jaxrl.training.optimizer import MOST_STEPS

# Compiled programs compute in float32.
_SMALLEST_FLOAT, _LARGEST_FLOAT = 1.2e-38, 3.4e38
_MOST_TOKENS_IN_A_MICROBATCH = 2**26
_NEVER = 2**63 - 1

# Any other integer is at most `MOST_STEPS`.
_LARGEST = {
    "train.batch_size": 2**20,
    "*microbatch_size": 2**14,
    "data.row_length": 2**20,
    "data.max_source_length": 2**20,
    "data.max_target_length": 2**20,
    "objective.max_completion_length": 2**20,
    "objective.*_new_tokens": 2**20,
    "objective.*_len": 2**20,
    "objective.num_generations*": 2**12,
    "objective.num_iterations": 2**12,
    "objective.*.num_beams": 2**10,
    "objective.*.no_repeat_ngram_size": 2**10,
    "model.lora.rank": 2**14,
    "distributed.num_processes": 2**16,
    "train.epochs": MOST_STEPS,
    "train.seed": 2**32 - 1,
    # These stay on the host, where people write a huge number for "never" or "all".
    "train.*_every": _NEVER,
    "train.keep_checkpoints": _NEVER,
    "train.max_nonfinite_steps": _NEVER,
    "data.max_image_pixels": _NEVER,
    "objective.num_completions_to_log": _NEVER,
}


def refuse_absurd_sizes(config: Config) -> None:
    """Raises `UserError` for a number that is past its bound."""
    bounds = dict(_LARGEST)
    # Elsewhere the data decides the width of a row, and a huge `max_length` only means that nothing is cut.
    if config.objective.pads_to_max_length:
        bounds["data.max_length"] = bounds["data.row_length"]
    for key, number in _numbers(config.model_dump(), ""):
        default = _LARGEST_FLOAT if isinstance(number, float) else MOST_STEPS
        largest = next((bound for keys, bound in bounds.items() if fnmatch.fnmatchcase(key, keys)), default)
        if abs(number) > largest:
            raise UserError(f"{key} is {number!s:.40}, but its size can be {largest:,} at most. Lower it.")
        if 0 < abs(number) < _SMALLEST_FLOAT:
            raise UserError(f"{key} is {number}, which float32 would take for 0. Raise it.")
    rows, length = config.train.microbatch_size or 1, config.data.row_length or 1
    if rows * length > _MOST_TOKENS_IN_A_MICROBATCH:
        raise UserError(
            f"train.microbatch_size times data.row_length is {rows * length:,} tokens for one device, but can be "
            f"{_MOST_TOKENS_IN_A_MICROBATCH:,} at most. Lower one of them."
        )


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, item in value.items():
            # The values of such keys are another library's to judge.
            if not str(name).endswith("_kwargs"):
                yield from _numbers(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item, key)
    elif isinstance(value, int | float):
        yield key, value
