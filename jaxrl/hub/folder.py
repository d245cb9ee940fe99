"""The files of a folder in the Hugging Face format, and how an export marks and replaces its own."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from jaxrl.storage import PARTIAL, list_folder, publish_bytes, reading, remove_file

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TEMPLATES = "additional_chat_templates"

_UNFINISHED = ".unfinished-export"

_TOKENIZER = (
    r"tokenizer(_config|\.[\d.]+)?\.json",
    r"(special_tokens_map|added_tokens|vocab|tekken)\.json",
    r"(vocab|merges)\.txt",
    r"(tokenizer|spiece|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\d+)?",
    rf"(chat_template|{TEMPLATES}/[\w-]+)\.jinja",
)
_SETTINGS = (
    r"((adapter|generation|processor|preprocessor|video_preprocessor)_)?config\.json",
    r"chat_template\.json",
    re.escape(WEIGHTS_INDEX),
)
_WEIGHTS = r"(adapter_model|model(-\d+-of-\d+)?)\.safetensors"


def is_tokenizer_file(name: str) -> bool:
    """Whether this file belongs to a tokenizer or its chat templates."""
    return any(re.fullmatch(pattern, name) for pattern in _TOKENIZER)


def is_description(name: str) -> bool:
    """Whether this is one of the small files that say what the model is: its settings and its tokenizer."""
    return is_tokenizer_file(name) or any(re.fullmatch(pattern, name) for pattern in _SETTINGS)


def as_json(settings: Mapping[str, Any]) -> bytes:
    """The bytes of a JSON file that holds `settings`."""
    return (json.dumps(settings, indent=2) + "\n").encode()


def names_in(folder: epath.Path) -> list[str]:
    """The names in `folder`, with those in its folder of chat templates."""
    names = list_folder(folder)
    if TEMPLATES in names:
        names += [f"{TEMPLATES}/{name}" for name in list_folder(folder / TEMPLATES)]
    return names


def remove_files(folder: epath.Path, wanted: Callable[[str], bool]) -> None:
    """Removes the `wanted` files. The configs go first, so that what is left never loads."""
    for name in sorted(filter(wanted, names_in(folder)), key=lambda name: name not in (CONFIG, ADAPTER_CONFIG)):
        remove_file(folder / name)


def replace_description(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` in order, in place of any other model's description."""
    remove_files(folder, lambda name: is_description(name) and name not in (*files, WEIGHTS_INDEX))
    for name, contents in files.items():
        publish_bytes(folder / name, contents)


def is_free(folder: epath.Path) -> bool:
    """Whether an export may be written there: the folder is new or empty, or holds an export that was cut short."""
    if names := list_folder(folder):
        return _UNFINISHED in names or all(re.fullmatch(PARTIAL, name) for name in names)
    with reading(folder):
        return not folder.exists() or folder.is_dir()


def begin_export(folder: epath.Path) -> None:
    """Marks the folder as unfinished, and removes what an earlier export left. Any other file stays."""
    publish_bytes(folder / _UNFINISHED, b"jaxrl has not finished this export. Run the same command again.\n")
    remove_files(folder, lambda name: is_description(name) or bool(re.fullmatch(f"{_WEIGHTS}|{PARTIAL}", name)))


def finish_export(folder: epath.Path) -> None:
    """Removes the mark that `begin_export` left."""
    remove_file(folder / _UNFINISHED)


def is_whole(folder: epath.Path) -> bool:
    """Whether an exported model or adapter was finished, and still has its config and every weight file."""
    names = set(list_folder(folder))
    if _UNFINISHED in names:
        return False
    if {CONFIG, WEIGHTS_INDEX} <= names:
        try:
            with reading(folder):
                return set(json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()) <= names
        except (ValueError, KeyError):
            return False
    return {CONFIG, WEIGHTS} <= names or {ADAPTER_CONFIG, ADAPTER_WEIGHTS} <= names
