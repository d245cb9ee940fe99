import re
import typing

import pytest

from jaxrl import UserError
from jaxrl.objectives import CONFIGS
from jaxrl.training.config_file import _section_in, load_config, section_classes
from jaxrl.training.optimizer import OptimizerConfig, make_schedule


def load(objective, *overrides):
    required = {"teacher": "t"} if objective == "distill" else {}
    return load_config({"model": {"name": "m"}, "objective": {"name": objective, **required}}, overrides)


def is_a_number(annotation):
    return annotation in (int, float) or any(map(is_a_number, typing.get_args(annotation)))


def numeric_keys(section, name):
    for key, field in section.model_fields.items():
        if inner := _section_in(field.annotation):
            yield from numeric_keys(inner, f"{name}.{key}") if key not in ("train", "eval", "rewards") else ()
        elif is_a_number(field.annotation):
            yield f"{name}.{key}"


@pytest.mark.parametrize("objective", CONFIGS)
def test_every_numeric_key_refuses_an_absurd_value_by_name(objective):
    keys = [key for name, section in section_classes(objective).items() for key in numeric_keys(section, name)]
    assert "optimizer.warmup_steps" in keys
    for key in keys:
        # Some keys set the default of another, which is then the one that is refused.
        with pytest.raises(UserError, match=f"{key.rpartition('.')[2]}|has no effect|distributed|max_length"):
            load(objective, f"{key}={10**40}")


@pytest.mark.parametrize(
    ("key", "power"),
    [
        ("train.batch_size", 9),
        ("train.microbatch_size", 7),
        ("data.row_length", 8),
        ("train.steps", 20),
        ("optimizer.warmup_steps", 11),
        ("objective.num_generations", 6),
        ("model.lora.rank", 6),
    ],
)
def test_an_absurd_size_is_refused_however_it_is_written(key, power):
    with pytest.raises(UserError, match=f"{re.escape(key)} is {10**power}, but .* at most"):
        load("grpo", f"{key}={10**power}")
    with pytest.raises(UserError, match=f"{re.escape(key)} is 1e{power}, but"):
        load("grpo", f"{key}=1e{power}")


def test_sizes_that_are_absurd_together_or_too_small_for_float32_are_refused():
    with pytest.raises(UserError, match=r"microbatch_size times data\.row_length"):
        load("sft", "train.microbatch_size=10000", "data.row_length=1000000")
    with pytest.raises(UserError, match=r"data\.max_length is"):
        load("dpo", "objective.layout=concatenated", f"data.max_length={10**9}")
    with pytest.raises(UserError, match="take for 0"):
        load("grpo", "objective.temperature=1e-50")
    with pytest.raises(UserError, match=r"train\.epochs makes"):
        make_schedule(OptimizerConfig(), 1.0, 2**31)


def test_a_huge_number_may_still_stand_for_never():
    config = load("sft", f"train.save_every={10**12}", f"data.max_length={10**9}", f"train.seed={2**32 - 1}")
    assert config.train.save_every == 10**12
