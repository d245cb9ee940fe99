"""A run's settings and metric names without the paths and addresses in them, for a model card."""

import re
from collections.abc import Mapping
from typing import Any

from jaxrl.hub.names import is_known_hub_id
from jaxrl.user_code import names_user_code

NOT_SHOWN = "(not shown)"

# Keys that may name a model on the hub, and keys that always name a file or a folder.
_MODELS = ("model.name", "model.adapter", "objective.ref_model", "objective.teacher")
_PLACES = (
    *("output_dir", "model.chat_template_path", "data.image_root"),
    *("train.cache_dir", "train.resume_from_checkpoint"),
)
_CODE = (
    *("objective.loss_type", "objective.rewards", "objective.rewards.name"),
    *("objective.tools", "objective.environment", "train.callbacks"),
)
_SOURCES = ("data.train", "data.eval")
# A reward that calls a service may get its credentials as options.
_CREDENTIAL = re.compile(r"objective\.rewards\.options\..*(key|token|secret|password|authorization)", re.IGNORECASE)

_REST = r"""[^\s"'`<>]*"""
# What is a path by its look, in any text. `</think>`, `/no_think` and `and/or` are none.
_PATH = re.compile(
    "|".join(
        [
            rf"[A-Za-z][\w+.-]{{0,15}}://{_REST}",
            rf"(?<![\w.~])(~[\w-]*|\.\.?|\$\w+|\$\{{\w+\}})/{_REST}",
            rf"(?<![\w<])/+[\w.@-]+[/.][\w.]{_REST}",
            rf"(?<![\w\\])[A-Za-z]:\\[\w .-]{{2,}}\\{_REST}",
            r"(?<![\w./-])[\w./-]+\.(py|jinja|jsonl?|csv|tsv|txt|parquet|arrow|ya?ml|safetensors)\b",
        ]
    )
)


class Redactor:
    """Hides the values of the keys that name places, and in any other text those values and what looks like a path."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._places: set[str] = set()
        self._code_files: set[str] = set()
        self.datasets: list[str] = []
        """The hub ids of the training data."""
        # Two passes, since a place that one key names may recur in the text of an earlier one.
        self.settings: dict[str, Any] = self._in_every_text(self._by_key(config, ""))

    def text(self, text: str) -> str:
        for file in sorted(self._code_files, key=len, reverse=True):
            text = text.replace(f"{file}:", "")
        for place in sorted(self._places, key=len, reverse=True):
            # A bare name such as `model` is a word too.
            if "/" in place.strip("/"):
                text = text.replace(place, NOT_SHOWN)
        return _PATH.sub(NOT_SHOWN, text)

    def _by_key(self, value: Any, key: str) -> Any:
        if key in _SOURCES:
            return self._sources(value, key)
        if isinstance(value, Mapping):
            return {name: self._by_key(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
        if isinstance(value, list):
            return [self._by_key(each, key) for each in value]
        if not isinstance(value, str):
            return value
        if _CREDENTIAL.fullmatch(key):
            return NOT_SHOWN
        if key in _CODE and names_user_code(value):
            file, _, function = value.rpartition(":")
            self._code_files.add(file)
            self._hide(file)
            return function
        is_model = key in _MODELS or (key == "objective.rewards.name" and "/" in value)
        return self._hide(value) if key in _PLACES or (is_model and not is_known_hub_id(value)) else value

    def _sources(self, value: Any, key: str) -> Any:
        """A source, a list of them, or sets of them by name."""
        if isinstance(value, list):
            return [self._sources(each, key) for each in value]
        if isinstance(value, Mapping):
            is_source = isinstance(value.get("path"), str)
            kept = ("split", "config", "columns", "weight") if is_source else ()
            return {name: each if name in kept else self._sources(each, key) for name, each in value.items()}
        if not isinstance(value, str) or value.startswith("tfds:"):
            return value
        # `hf:` takes a folder too.
        name = value.removeprefix("hf:")
        if name == value or not is_known_hub_id(name, "dataset"):
            return self._hide(name)
        if key == "data.train" and name not in self.datasets:
            self.datasets.append(name)
        return value

    def _hide(self, place: str) -> str:
        self._places.add(place)
        return NOT_SHOWN

    def _in_every_text(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self.by_name({name: self._in_every_text(each) for name, each in value.items()})
        if isinstance(value, list):
            return [self._in_every_text(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The same values under names without paths. Names that have become the same are numbered."""
        shown: dict[str, Any] = {}
        for number, (name, value) in enumerate(values.items(), 1):
            name = self.text(name)
            shown[f"{name} {number}" if name in shown else name] = value
        return shown
