"""Reading a config from YAML and `a.b=value` overrides, with messages that name the key."""

import copy
import difflib
import itertools
import json
import os
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxrl.data.records.limits import MAX_CHARACTERS, MAX_DEPTH, shortened
from jaxrl.data.sources.config import SourceConfig
from jaxrl.errors import UserError, suggest
from jaxrl.objectives import CONFIGS
from jaxrl.settings import Section
from jaxrl.storage import locate
from jaxrl.training.config import Config
from jaxrl.training.limits import refuse_absurd_sizes

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

_FROM_TRL = {
    "load_best_model_at_end": "With train.metric_for_best_model, the best model is written to the run's best/.",
    "push_to_hub": "After the run, use `jaxrl export RUN --push REPO`.",
}
_ALTERNATIVES = {"train": ("steps", "epochs"), "data": ("eval", "eval_fraction")}
_CURLY_QUOTES = "\u2018\u201c\u201d\u201e"
_ODD_SPACE = re.compile(r"^ *(\w+:?)?[\t\u00a0\u3000]", re.MULTILINE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_VALUES = 2**16


class _TooLarge(yaml.YAMLError):
    """A document that is deeper or longer than any config, once its aliases are written out."""


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text, for each key's own type to read: YAML would turn the folder `010` into 8."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # Each token costs the scanner a step for each bracket that is open.
        if self.flow_level > MAX_DEPTH:
            raise _TooLarge
        super().fetch_flow_collection_start(token_class)

    def get_single_data(self) -> Any:
        try:
            return super().get_single_data()
        except RecursionError as error:
            raise _TooLarge from error
        # PyYAML lets these out for an escape past Unicode's end, and for `!!bool maybe`.
        except (ValueError, OverflowError, KeyError) as error:
            raise yaml.MarkedYAMLError(problem=f"cannot read a value: {error}", problem_mark=self.get_mark()) from error

    def construct_document(self, node: yaml.Node) -> Any:
        # Before anything is built, since a few aliases or merges can stand for more values than memory holds.
        values, characters, level = 0, 0, [node]
        for _ in range(MAX_DEPTH):
            below: list[yaml.Node] = []
            for each in level:
                if isinstance(each, yaml.ScalarNode):
                    characters += len(each.value)
                    continue
                values += len(each.value)
                if values > _MOST_VALUES:
                    raise _TooLarge
                below += itertools.chain(*each.value) if isinstance(each, yaml.MappingNode) else each.value
            level = below
        if level or characters > MAX_CHARACTERS:
            raise _TooLarge
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        # A word processor's quotes would silently become part of the value.
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value.startswith(tuple(_CURLY_QUOTES)):
            raise yaml.MarkedYAMLError(problem=f'{node.value[0]} is a curly quote, not "', problem_mark=node.start_mark)
        return super().construct_scalar(node)


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.yaml_constructors["tag:yaml.org,2002:str"])
# A run stores its config as JSON, which has no bytes, so this tag is refused as an unknown one is.
_Loader.add_constructor("tag:yaml.org,2002:binary", _Loader.yaml_constructors[None])


def load_config(source: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """The checked config of a YAML file, a dict or another config, with `section.key=value` overrides applied."""
    try:
        return _load(source, overrides)
    except UserError as error:
        error.args = (shortened(str(error)),)
        raise


def _load(source: ConfigLike, overrides: Iterable[str]) -> Config:
    if isinstance(source, Config):
        settings = source.model_dump()
    elif isinstance(source, Mapping):
        settings = copy.deepcopy(dict(source))
    else:
        settings = _read(os.fspath(source))
    overrides = list(overrides)
    _drop_displaced(settings, overrides)
    for override in overrides:
        _apply(override, settings)
    _refuse_surrogates(settings, "")
    # A section whose keys are all commented out reads as null.
    settings = {key: value for key, value in settings.items() if value is not None or key not in Config.model_fields}
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise UserError("\n".join(_explain(problem, settings) for problem in error.errors())) from None
    refuse_absurd_sizes(config)
    return config


def dump_config(config: Config) -> str:
    """YAML that loads as `config`, on any number of hosts."""
    return yaml.safe_dump(config.model_dump(mode="json", exclude={"distributed"}), sort_keys=False, allow_unicode=True)


def _read(path: str) -> dict[str, Any]:
    text = _text_of(path)
    if text.lstrip().startswith("{"):
        # JSON is YAML too, but for the tabs that may indent it.
        text = text.replace("\t", " ")
    try:
        settings = yaml.load(text, _Loader)
    except _TooLarge:
        settings = None
    except yaml.MarkedYAMLError as error:
        _refuse_an_odd_space(path, text)
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} line {line}: not valid YAML ({error.problem}). Mend that line.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path} line {line} has the control character {error.character:#x}. Remove it.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold sections such as model:, objective: and data:, with a few keys in each.")
    if any(re.search(r"\s", str(key)) for key in settings):
        _refuse_an_odd_space(path, text)
    return settings


def _text_of(path: str) -> str:
    try:
        contents = locate(path).read_bytes()
        return contents.decode(json.detect_encoding(contents))
    except OSError as error:
        raise UserError(
            f"Cannot read the config {path} ({error.strerror or 'not found'}). Name a YAML file."
        ) from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _refuse_an_odd_space(path: str, text: str) -> None:
    if space := _ODD_SPACE.search(text):
        line = text.count("\n", 0, space.start()) + 1
        raise UserError(f"{path} line {line}: not valid YAML (it has a tab or a no-break space). Use plain spaces.")


def _drop_displaced(settings: dict[str, Any], overrides: list[str]) -> None:
    """Takes out each key whose alternative an override sets, such as `epochs` for `train.steps=2`."""
    given: dict[str, Any] = {}
    for override in overrides:
        _apply(override, given)
    for section, keys in _ALTERNATIVES.items():
        if isinstance(given.get(section), dict) and isinstance(settings.get(section), dict):
            for key, other in (keys, keys[::-1]):
                if given[section].get(key) is not None:
                    settings[section].pop(other, None)


def _apply(override: str, settings: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key or key.count(".") > MAX_DEPTH:
        raise UserError(f"{override!r} is not an override. Write it as section.key=value, with no spaces.")
    *sections, last = key.split(".")
    for depth, section in enumerate(sections, 1):
        if settings.get(section) is None:
            settings[section] = {}
        elif _holds_a_source(sections[:depth]) and isinstance(settings[section], str):
            settings[section] = {"path": settings[section]}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise UserError(f"{key}: {section} is a value, not a section. Write {section}=value.")
    try:
        # Only these are read as YAML, so that a path may hold a colon or a hash.
        structured = text.startswith(("[", "{", '"', "'")) or text.lower() in ("null", "~", "true", "false")
        settings[last] = yaml.load(text, _Loader) if structured else text
    except _TooLarge as error:
        raise UserError(f"{key}: its value is too large or too deeply nested. Give it a plain one.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{key}: cannot read {text!r:.200}. Write a list as [a,b], and close every quote.") from error


def _refuse_surrogates(value: Any, key: str) -> None:
    """A byte of the command line that is not UTF-8 becomes one too. No file of a run could hold it."""
    if isinstance(value, str) and _SURROGATE.search(value):
        raise UserError(f"{key or 'config'}: {value!r:.200} is not valid Unicode. Write it in UTF-8.")
    if isinstance(value, dict):
        for name, item in value.items():
            _refuse_surrogates(name, key)
            _refuse_surrogates(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple | set):
        for item in value:
            _refuse_surrogates(item, key)


def _holds_a_source(key: list[str]) -> bool:
    """Whether this is `data.train`, `data.eval` or a named set, where a bare path stands for `{path: ...}`."""
    is_a_set = len(key) == 3 and key[:2] == ["data", "eval"] and key[2] not in SourceConfig.model_fields
    return is_a_set or key in (["data", "train"], ["data", "eval"])


def _explain(problem: ErrorDetails, settings: dict[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"]) or "config"
    value, context = problem["input"], problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden" if "." in str(problem["loc"][-1]):
            return f"{key}: dots are for the command line. In a file, nest the key, as in train: {{steps: 3}}."
        case "extra_forbidden" if problem["loc"][-1] in _FROM_TRL:
            return f"{key} is not a setting. {_FROM_TRL[str(problem['loc'][-1])]}"
        case "int_parsing" | "int_from_float" if key == "optimizer.warmup_steps" and str(value).startswith("0."):
            return f"{key} is a count. For a share of the run, set optimizer.warmup_ratio={value}."
        case "extra_forbidden":
            return f"{key} is not a setting. {_nearest_key(key, settings)}"
        case "missing" if isinstance(problem["loc"][-1], str):
            return f"{key}{'' if '.' in key else '.name'} is required. Add it to the config."
        case "literal_error":
            choices = re.findall("'(.*?)'", context["expected"])
            return f"{key}: {value!r:.200} is unknown. {suggest(value, choices)}"
        case "value_error":
            return f"{key}: {context['error']}"
        case "int_parsing" if re.fullmatch(r"[\d.]+e\+?\d+", str(value), re.IGNORECASE):
            return f"{key} is {value}, but must be a whole number. Write it out in digits."
        case "model_type":
            return f"{key} is a section, but is set to {value!r:.200}. Give it keys, as in {key}: {{key: value}}."
        case _:
            return f"{key}: {problem['msg'].replace('Input', 'it')}, but is {value!r:.200}."


def section_classes(objective: str | None) -> dict[str, type[Section]]:
    """The class of each section, for a config of that objective."""
    classes = {name: field.annotation for name, field in Config.model_fields.items() if name != "output_dir"}
    if objective in CONFIGS:
        classes["objective"] = CONFIGS[objective]
    return classes  # type: ignore[return-value]


def _nearest_key(key: str, settings: dict[str, Any]) -> str:
    objective = settings.get("objective")
    classes = section_classes(str(objective.get("name")) if isinstance(objective, dict) else None)
    section, _, name = key.rpartition(".")
    top, *below = section.split(".")
    owner = classes.get(top, Config)
    for part in below:
        if field := owner.model_fields.get(part):
            owner = _section_in(field.annotation) or owner
    siblings = list(owner.model_fields)
    everywhere = {field: f"{where}.{field}" for where, kind in classes.items() for field in kind.model_fields}
    everywhere |= {"output_dir": "output_dir"} | {field: f"{section}.{field}".lstrip(".") for field in siblings}
    nearest = difflib.get_close_matches(name.lower(), everywhere, n=1)
    return f"Did you mean {everywhere[nearest[0]]}?" if nearest else f"Choose from: {', '.join(siblings)}."


def _section_in(annotation: Any) -> type[Section] | None:
    """The class of a nested section, which may be optional or one of a list."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)
