"""From a path, a glob or a folder to its files."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from jaxrl.data.sources.base import Source
from jaxrl.data.sources.file import File
from jaxrl.data.sources.readers.formats import SUFFIXES, file_source
from jaxrl.data.sources.readers.plain_text import aligned
from jaxrl.data.sources.sides import SOURCE_AND_TARGET, Sides
from jaxrl.data.sources.splits import SPLIT_NAMES, choose_split
from jaxrl.errors import UserError
from jaxrl.storage import is_remote, list_folder, locate

_PAPERS = "readme|licen[cs]e|notice"
_NOT_DATA = re.compile(rf"\..*|({_PAPERS})\.txt|dataset_infos?\.json", re.IGNORECASE)
# Such as `_metadata.json` or `LICENSE-MIT.txt`.
_HARDLY_DATA = re.compile(rf"_.*|({_PAPERS})\b.*\.txt", re.IGNORECASE)
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".zst", ".bz2", ".xz", ".arrow", ".feather", ".pkl")
_NAMES_SHOWN = 8


def file_sources(
    name: str, role: str, split: str | None, names: Collection[str], languages: Sides | None
) -> list[Source]:
    """Opens the files that a path, a glob or a folder names.

    Args:
        name: The path as the user wrote it.
        role: `train` or `eval`.
        split: The part of a folder to read. By default `role` decides.
        names: The column names by which a table's header is recognised.
        languages: The endings of line-aligned files.

    Returns:
        A source for each file or pair of line-aligned files, in the order of their names.
    """
    path = locate(name)
    if path.is_dir():
        return _folder_sources(File(path, name), role, split, names, languages)
    if split:
        raise UserError(f"data.{role}: split has no effect on {name}, which is not a folder. Leave it out.")
    files = [File(path, name)] if path.exists() else _matches(name)
    if not files:
        raise UserError(
            f"data.{role}: cannot read {name} (not found). Name a file, a glob, a folder, tfds:NAME or hf:NAME; "
            "a relative path starts at the working directory."
        )
    return _sources(files, names, languages)


def aligned_validation(name: str, languages: Sides | None) -> str | None:
    """The split of validation data, if this is a folder in which it lies beside line-aligned training data."""
    if not (path := locate(name)).is_dir():
        return None
    held = list_folder(path)
    for sides, splits in ((SOURCE_AND_TARGET, ["val"]), (languages, ["val", "validation", "valid", "dev"])):
        if sides and "train" in (stems := set(map(sides.stem, held))):
            return next((split for split in splits if split in stems), None)
    return None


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


def _folder_sources(
    folder: File, role: str, split: str | None, names: Collection[str], languages: Sides | None
) -> list[Source]:
    def is_in_a_language(file: File) -> bool:
        return bool(languages and languages.stem(file.name))

    found = [file for file in _files_in(folder) if _has_a_format(file) or is_in_a_language(file)]
    unread = [file for file in found if file.suffix in _OTHER_FORMATS or _HARDLY_DATA.fullmatch(file.path.name)]
    if not (files := [file for file in found if file not in unread]):
        raise UserError(
            f"data.{role}: cannot read {folder.name}: it holds no {', '.join(SUFFIXES)} or .source file. "
            "For files such as train.en and train.de, set data.src_lang and data.tgt_lang."
        )
    chosen, of_no_split = _of_split(folder, files, role, split)
    # Beside data in another form, such files are what it was made from.
    if not all(map(is_in_a_language, chosen)):
        unread += filter(is_in_a_language, chosen)
        chosen = [file for file in chosen if not is_in_a_language(file)]
    remarks = []
    if of_no_split:
        remarks.append(f"these files beside it are named for no split, and are not read: {_list(of_no_split)}")
    if unread:
        remarks.append(f"these files beside it may hold data, but are not read: {_list(unread)}")
    first, *others = _sources(chosen, names, languages)
    return [replace(first, remarks=tuple(remarks)), *others]


def _list(files: list[File]) -> str:
    names = sorted(file.path.name for file in files)
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


def _of_split(folder: File, files: list[File], role: str, split: str | None) -> tuple[list[File], list[File]]:
    """The files to read, and those that are left out though they belong to no other split."""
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
    return chosen, [file for file in files if file not in chosen and not {*words[file]} & SPLIT_NAMES]


def _files_in(folder: File) -> Iterator[File]:
    for name in list_folder(folder.path):
        if _NOT_DATA.fullmatch(name):
            continue
        file = File(folder.path / name, f"{folder.name.rstrip('/')}/{name}")
        if not file.path.is_dir():
            yield file
        # Spark, Delta Lake and macOS keep their own files in such folders.
        elif not name.startswith("_"):
            yield from _files_in(file)


def _has_a_format(file: File) -> bool:
    return file.suffix in SUFFIXES + _OTHER_FORMATS or bool(SOURCE_AND_TARGET.stem(file.name))


def _sources(files: list[File], names: Collection[str], languages: Sides | None) -> list[Source]:
    """In the order of their names, with `part-2` before `part-10`."""
    by_name: dict[str, Source] = {}
    for file in files:
        source = _aligned_with_other_side(file, languages) or file_source(file, names)
        by_name[source.name] = source
    ordered = sorted(by_name, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
    return [by_name[name] for name in ordered]


def _aligned_with_other_side(file: File, languages: Sides | None) -> Source | None:
    for sides in (SOURCE_AND_TARGET, languages):
        if sides and sides.stem(file.name):
            source, target = sides.files(file)
            if not (missing := [side.path.name for side in (source, target) if not side.path.exists()]):
                return aligned(source, target, sides)
            if sides is SOURCE_AND_TARGET or not file.opening.lstrip().startswith(("{", "[")):
                raise UserError(f"{file.name} has no {missing[0]} beside it. Add it, with the same number of lines.")
    return None
