"""From a path, a glob or a folder to its files."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator

from jaxrl.data.sources.base import Source
from jaxrl.data.sources.file import File
from jaxrl.data.sources.formats import SUFFIXES, file_source
from jaxrl.data.sources.plain_text import aligned
from jaxrl.data.sources.splits import SPLIT_NAMES, choose_split
from jaxrl.errors import UserError
from jaxrl.storage import is_remote, locate

_ALIGNED = re.compile(r"\.(source|target)(?=(\.gz)?$)", re.IGNORECASE)
_NOT_DATA = re.compile(r"[._]|(readme|licen[cs]e|notice|dataset_infos?)\b", re.IGNORECASE)


def file_sources(name: str, role: str, split: str | None, names: Collection[str]) -> list[Source]:
    """`role` is `train` or `eval`. `names` are those by which a table's header is recognised."""
    path = locate(name)
    if path.is_dir():
        return _folder_sources(File(path, name), role, split, names)
    if split:
        raise UserError(f"data.{role}: split has no effect on {name}, which is not a folder. Leave it out.")
    files = [File(path, name)] if path.exists() else _matches(name)
    if not files:
        raise UserError(
            f"data.{role}: cannot read {name} (not found). Name a file, a glob, a folder, tfds:NAME or hf:NAME; "
            "a relative path starts at the working directory."
        )
    return _sources(files, names)


def has_aligned_validation(name: str) -> bool:
    """Whether this is a folder in which `val.source` lies beside `train.source`."""
    if not (path := locate(name)).is_dir():
        return False
    return {"train.source", "val.source"} <= {file.name.removesuffix(".gz") for file in path.iterdir()}


def _matches(pattern: str) -> list[File]:
    if not (wildcard := re.search(r"[*?[]", pattern)):
        return []
    if is_remote(pattern):
        if "**" in pattern:
            raise UserError(f"{pattern}: a bucket cannot be searched with **. Write * for each level.")
        folder = pattern[: wildcard.start()].rpartition("/")[0]
        found: Iterable[str] = map(os.fspath, locate(folder).glob(pattern[len(folder) + 1 :]))
    else:
        found = glob.glob(os.path.expanduser(pattern), recursive=True)
    return [file for name in found if not (file := File(locate(name), name)).path.is_dir()]


def _folder_sources(folder: File, role: str, split: str | None, names: Collection[str]) -> list[Source]:
    files = list(_data_files(folder))
    if not files:
        raise UserError(f"data.{role}: cannot read {folder.name}: it holds no {', '.join(SUFFIXES)} or .source file.")
    words = {file: re.findall(r"[^\W_\d]+", file.name.removeprefix(folder.name).lower()) for file in files}
    present = sorted({word for found in words.values() for word in found if word in SPLIT_NAMES})
    if split:
        whole_word = re.compile(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])", re.IGNORECASE)
        chosen = [file for file in files if whole_word.search(file.name.removeprefix(folder.name))]
        if not chosen:
            raise UserError(f"data.{role}: no file in {folder.name} is named for the split {split!r}. Check its name.")
    elif present:
        split = choose_split(folder.name, role, present)
        chosen = [file for file in files if split in words[file]]
    else:
        chosen = files
    sources = _sources(chosen, names)
    if others := sorted(file.path.name for file in files if file not in chosen and not {*words[file]} & SPLIT_NAMES):
        remark = f"these files beside it are named for no split, and are not read: {', '.join(others)}"
        sources[0].remarks.append(remark)
    return sources


def _data_files(folder: File) -> Iterator[File]:
    for path in folder.path.iterdir():
        file = File(path, f"{folder.name.rstrip('/')}/{path.name}")
        # A bucket's console marks a folder with an empty object, which is listed in it under the folder's own name.
        is_marker = path.name == folder.path.name and not path.exists()
        if _NOT_DATA.match(path.name) or path == folder.path or is_marker:
            continue
        if file.suffix in SUFFIXES or _ALIGNED.search(path.name):
            yield from _data_files(file) if path.is_dir() else [file]
        elif path.is_dir():
            yield from _data_files(file)


def _sources(files: list[File], names: Collection[str]) -> list[Source]:
    """In the order of their names, with `part-2` before `part-10`."""
    by_name = {_ALIGNED.sub(".source", file.name): file for file in files}
    ordered = sorted(by_name, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
    return [_pair(by_name[x]) if _ALIGNED.search(x) else file_source(by_name[x], names) for x in ordered]


def _pair(either: File) -> Source:
    def side(suffix: str) -> File:
        name = _ALIGNED.sub(lambda found: suffix.upper() if found[0].isupper() else suffix, either.name)
        file = File(either.path.with_name(os.path.basename(name)), name)
        if not file.path.exists():
            raise UserError(f"{either.name} has no {file.path.name} beside it. Add it, with the same number of lines.")
        return file

    return aligned(side(".source"), side(".target"))
