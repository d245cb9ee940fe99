"""The public surface as lines of text. `python -m tests.stored.surface` adds the new ones to `surface.txt`.

Each line is a promise that some program may rely on, so that an addition only ever adds lines.
"""

import dataclasses
import inspect
import typing
from pathlib import Path

import jaxrl
from docs.reference import COMMANDS, choices_of, default_of, fields_of
from jaxrl.losses import dpo, grpo
from jaxrl.objectives import CONFIGS
from jaxrl.objectives.dpo.config import REFERENCE_FREE, SFT_TERM
from jaxrl.objectives.grpo.config import BUILT_IN
from jaxrl.training.callbacks.base import Run

STORED = Path(__file__).with_name("surface.txt")
METHODS = [
    *(f"LoadedModel.{name}" for name in ("apply", "hidden_states", "unembedding", "partition", "combine")),
    *(f"Callback.on_{name}" for name in ("start", "log", "evaluate", "save", "end")),
    "Seq2SeqCollator.__call__",
    "WeightedSum.mean",
]


def callable_lines(name, function):
    signature = inspect.signature(function)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    yield f"{name} needs ({', '.join(x.name for x in parameters if x.default is x.empty)})"
    for place, parameter in enumerate(parameters):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name}={parameter.default!r}"
    result = signature.return_annotation
    if hasattr(result, "_fields"):
        yield f"{name} gives ({', '.join(result._fields)})"
    elif dataclasses.is_dataclass(result) or typing.is_typeddict(result):
        yield from (f"{name} gives {field}" for field in result.__annotations__)


def python_lines():
    for name in [*jaxrl.__all__, *METHODS]:
        owner, _, method = name.partition(".")
        value = getattr(getattr(jaxrl, owner), method) if method else getattr(jaxrl, owner)
        yield f"jaxrl.{name}"
        if isinstance(value, type) and issubclass(value, Exception):
            yield from (f"jaxrl.{name} is a {base.__name__}" for base in value.__mro__[1:-3])
        elif name not in ("Config", "LoadedModel"):
            yield from callable_lines(f"jaxrl.{name}", value)
    yield from (f"a callback's run has {name}" for name in vars(Run) if not name.startswith("_"))


def command_lines():
    for name, command in COMMANDS.items():
        required = [x.opts[0] for x in command.params if x.required]
        yield f"jaxrl {name} needs ({', '.join(required)})"
        for parameter in command.params:
            yield from (f"jaxrl {name} takes {flag}={parameter.default}" for flag in parameter.opts)


def config_lines():
    """With the defaults: a stored config names every key, and a key that is unread must be at its default."""
    fields = dict(fields_of(jaxrl.Config))
    for name, objective in CONFIGS.items():
        fields |= dict(fields_of(objective, f"objective[{name}]."))
        yield f"config objective[{name}] has the learning rate {objective.default_learning_rate}"
    for key, field in fields.items():
        yield f"config {key} is required" if field.is_required() else f"config {key}={default_of(field)}"
        yield from (f"config {key} may be {choice}" for choice in choices_of(field))
    names = {
        "objective[dpo].loss_type": [*dpo.VARIANTS, *REFERENCE_FREE, SFT_TERM],
        "objective[grpo].loss_type": grpo.VARIANTS,
        "objective[grpo].rewards.name": BUILT_IN,
    }
    yield from (f"config {key} may be {name}" for key in names for name in names[key])


def current():
    return {*python_lines(), *command_lines(), *config_lines()}


def stored():
    return set(STORED.read_text().splitlines())


if __name__ == "__main__":
    STORED.write_text("".join(f"{line}\n" for line in sorted(stored() | current())))
