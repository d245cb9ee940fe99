"""Writes `config.md` and `commands.md` from the code: `python -m docs.reference`."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

import typer.main
from pydantic.fields import FieldInfo

from jaxrl.cli.main import app
from jaxrl.objectives import CONFIGS
from jaxrl.settings import Section
from jaxrl.training.config import Config
from jaxrl.training.config_file import section_classes

CONFIG_HEAD = """# Config reference

A config is a YAML file with these sections. Only `model.name`, `objective.name` and the training data are
required. GRPO also needs a reward, and distillation a teacher. `objective.name` is one of
{objectives}.

An unknown key is refused, and so is one that the objective or the loss would not read. Relative paths start at the
working directory. On the [command line](commands.md), `section.key=value` overrides the file.
"""
COMMANDS_HEAD = """# Commands

Every command takes `--help`, and `jaxrl --version` prints the version.

`KEY=VALUE` overrides a key of the [config](config.md). Its value is text for that key to read, unless it is `null`,
`true`, `false`, quoted, or starts with `[` or `{`:

```sh
jaxrl train configs/dpo.yaml train.steps=100 data.eval=null "objective.loss_type=[sigmoid, sft]"
```

Some keys are alternatives, and an override of one takes the place of the other: `train.steps` and `train.epochs`,
and `data.eval` and `data.eval_fraction`.

The exit status is 0 on success, 2 for a mistake in the arguments, config, data or rewards, 75 for a failure that may
pass, and 1 for any other: see [Runs](runs.md#stopping).
"""
SEE_ALSO = {
    "train": "[Runs](runs.md)",
    "inspect": "[Inspecting](inspect.md)",
    "eval": "[Evaluation](evaluation.md)",
    "compare": "[Comparing runs](inspect.md#comparing-runs)",
    "generate": "[Sampling](sampling.md)",
    "export": "[Runs](runs.md#the-run-folder) and [LoRA](lora.md#in-and-out)",
    "plan": "[Planning a run](plan.md)",
    "selfcheck": "[Checking a machine](selfcheck.md)",
}
COMMANDS: dict[str, typing.Any] = typer.main.get_command(app).commands


def sections_in(annotation: typing.Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for part in typing.get_args(annotation) for section in sections_in(part)]


def fields_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each key by its dotted name, with the keys of the sections inside it."""
    for key, field in section.model_fields.items():
        yield prefix + key, field
        for inner in dict.fromkeys(sections_in(field.annotation)):
            yield from fields_of(inner, f"{prefix}{key}.")


def default_of(field: FieldInfo) -> str:
    return json.dumps({} if isinstance(field.default, Section) else field.default)


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    return typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()


def quoted(names: typing.Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(title: str, section: type[Section], keys: list[str]) -> str:
    """The keys of a section, followed by those of the sections inside it."""
    lines, inner = [f"\n## {title}\n", "| key | default | meaning |", "| --- | --- | --- |"], {}
    for key in keys:
        field = section.model_fields[key]
        default = "" if field.is_required() else "`{}`".format(default_of(field).replace('"', "") or '""')
        listed = f" One of {quoted(choices)}." if (choices := choices_of(field)) else ""
        lines.append(f"| `{key}` | {default} | {' '.join(str(field.description).split())}{listed} |")
        for kind in dict.fromkeys(sections_in(field.annotation)):
            inner.setdefault(kind, []).append(f"{title.partition(':')[0]}.{key}")
    nested = (table(" and ".join(names), kind, list(kind.model_fields)) for kind, names in inner.items())
    return "\n".join(lines) + "\n" + "".join(nested)


def config_page() -> str:
    page = CONFIG_HEAD.format(objectives=quoted(CONFIGS)) + table("top level", Config, ["output_dir"])
    for name, section in section_classes(None).items():
        if name != "objective":
            page += table(name, section, list(section.model_fields))
    for name, objective in CONFIGS.items():
        if keys := [key for key in objective.model_fields if key != "name"]:
            page += table(f"objective: {name}", objective, keys)
    return page


def command_section(name: str, command: typing.Any) -> str:
    usage, rows = f"jaxrl {name}", []
    for parameter in command.params:
        default, meaning = "", parameter.help
        if parameter.param_type_name == "argument":
            shown = parameter.metavar if parameter.required else f"[{parameter.metavar}]"
            shown += "..." if parameter.nargs == -1 else ""
        elif parameter.is_flag:
            shown = parameter.opts[0]
        else:
            kind = typing.get_type_hints(command.callback)[parameter.name]
            choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            value = "NAME" if choices else {int: "N", float: "X"}.get([*typing.get_args(kind), kind][0], "TEXT")
            shown = f"{parameter.opts[0]} {parameter.metavar or value}"
            default = "" if parameter.default is None else f"`{parameter.default}`"
            meaning += f" One of {quoted(choices)}." if choices else ""
        usage += f" {shown}" * (parameter.required or parameter.param_type_name == "argument")
        if parameter.name not in ("config", "overrides"):
            rows.append(f"| `{shown}` | {default} | {meaning} |\n")
    see_also = f" See {SEE_ALSO[name]}." if name in SEE_ALSO else ""
    head = "\n| argument | default | meaning |\n| --- | --- | --- |\n" if rows else ""
    return f"\n## {name}\n\n`{usage}`\n\n{command.help}{see_also}\n{head}{''.join(rows)}"


def pages() -> dict[Path, str]:
    commands = COMMANDS_HEAD + "".join(command_section(name, command) for name, command in COMMANDS.items())
    return {Path(__file__).with_name("config.md"): config_page(), Path(__file__).with_name("commands.md"): commands}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
