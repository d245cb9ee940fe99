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
CONFIGS = CONFIG, ADAPTER_CONFIG
TEMPLATES, CARD = "additional_chat_templates", "README.md"
STAGING = ".next-export"
"""The folder inside an export in which its replacement is written."""

_UNFINISHED = ".unfinished-export"

_VOCABULARY = (
    r"(tokenizer(\.[\d.]+)?|vocab|tekken)\.json",
    r"vocab\.txt",
    r"(tokenizer|spiece|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\d+)?",
)
_TOKENIZER = (
    *_VOCABULARY,
    r"(tokenizer_config|special_tokens_map|added_tokens)\.json",
    r"merges\.txt",
    rf"(chat_template|{TEMPLATES}/[\w-]+)\.jinja",
)
_SETTINGS = (
    r"((adapter|generation|processor|preprocessor|video_preprocessor)_)?config\.json",
    r"chat_template\.json",
    re.escape(WEIGHTS_INDEX),
)
_WEIGHTS = r"(adapter_model|model(-\d+-of-\d+)?)\.safetensors"


def is_vocabulary(name: str) -> bool:
    """Whether this file lists a tokenizer's ordinary tokens."""
    return any(re.fullmatch(pattern, name) for pattern in _VOCABULARY)


def is_tokenizer_file(name: str) -> bool:
    """Whether this file belongs to a tokenizer or its chat templates."""
    return any(re.fullmatch(pattern, name) for pattern in _TOKENIZER)


def is_description(name: str) -> bool:
    """Whether this is one of the small files that say what the model is: its settings and its tokenizer."""
    return is_tokenizer_file(name) or any(re.fullmatch(pattern, name) for pattern in _SETTINGS)


def is_weights(name: str) -> bool:
    return re.fullmatch(_WEIGHTS, name) is not None


def is_exported(name: str) -> bool:
    """Whether an export writes files of this name, and so replaces them. The card is apart: it may be a person's."""
    return is_description(name) or is_weights(name) or re.fullmatch(f"({TEMPLATES}/)?{PARTIAL}", name) is not None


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
    for name in sorted(filter(wanted, names_in(folder)), key=lambda name: name not in CONFIGS):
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
    remove_files(folder, is_exported)


def finish_export(folder: epath.Path) -> None:
    """Removes the mark that `begin_export` left."""
    remove_file(folder / _UNFINISHED)


def is_finished(folder: epath.Path) -> bool:
    """Whether an export was written to its end, whatever has become of its weights since."""
    names = list_folder(folder)
    return _UNFINISHED not in names and any(name in names for name in CONFIGS)


def is_whole(folder: epath.Path) -> bool:
    """Whether an export needs no writing: it has all of its files, and no replacement of it was cut short."""
    return STAGING not in list_folder(folder) and has_config_and_weights(folder)


def has_config_and_weights(folder: epath.Path) -> bool:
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
