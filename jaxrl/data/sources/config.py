"""The keys of the `data` section that say where records come from."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from jaxrl.data.records.columns import first_repeated
from jaxrl.settings import Section, listed


def _each_column_once(columns: dict[str, str | None]) -> dict[str, str | None]:
    if repeated := first_repeated(column for column in columns.values() if column is not None):
        raise ValueError(f"the column {repeated!r} is given to two fields. Give it to one.")
    return columns


Columns = Annotated[dict[str, str | None], AfterValidator(_each_column_once)]
"""The column that each of our fields is read from. None leaves the field out."""


class SourceConfig(Section):
    path: str = Field(min_length=1)
    """A file, a glob or a folder, local or `gs://`; `tfds:NAME`; or `hf:NAME`."""
    split: str | None = Field(None, min_length=1)
    """The part of a folder or a named dataset, such as `test`. Named datasets take slices too: `train[:10%]`."""
    config: str | None = None
    """The configuration of a named dataset."""
    data_dir: str | None = None
    """For `tfds:`, where datasets are prepared. For `hf:`, a folder inside the dataset."""
    columns: Columns = Field({})
    """Adds to `data.columns`, for this source alone."""
    image_root: str | None = Field(None, min_length=1)
    """Takes the place of `data.image_root`, for this source alone."""
    weight: float | None = Field(None, gt=0)
    """This source's share of the training examples, relative to the others'."""

    @model_validator(mode="before")
    @classmethod
    def _read_a_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_named = self.path.startswith(("tfds:", "hf:"))
        self.refuse_unread({"config": is_named, "data_dir": is_named}, "a path that is not tfds:NAME or hf:NAME")
        return self


def _briefly(sources: tuple[SourceConfig, ...]) -> Any:
    """Sources as a person would write them."""
    written = [x.model_dump(exclude_defaults=True) for x in sources]
    written = [x["path"] if list(x) == ["path"] else x for x in written]
    return written[0] if len(written) == 1 else written


Sources = Annotated[tuple[SourceConfig, ...], BeforeValidator(listed), PlainSerializer(_briefly)]
NamedSources = dict[str, Sources]

_SOURCES, _NAMED_SOURCES = TypeAdapter(Sources), TypeAdapter(NamedSources)


def check_set_name(name: object) -> None:
    """Raises `ValueError` unless this can name an evaluation set.

    A slash would blur where the name ends in `eval/NAME/metric`, and a dot where it ends in `data.eval.NAME.split`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"{name!r:.60} cannot name a set. Use text made of letters, digits, _ and -.")


def _names_sets(value: object) -> bool:
    """Whether this value of `data.eval` is a mapping of named sets, and not the keys of one source."""
    return isinstance(value, Mapping) and bool(value) and not any(key in SourceConfig.model_fields for key in value)


def _read_held_out(value: Any) -> Sources | NamedSources | None:
    """Chooses the form itself, since a union would report each mistake once for each form."""
    if not _names_sets(value):
        _refuse_sets_beside_a_source(value)
        return _SOURCES.validate_python(value)
    # A null takes a set out, as the override `data.eval.NAME=null` does.
    sets = {name: sources for name, sources in value.items() if sources is not None}
    for name, sources in sets.items():
        check_set_name(name)
        if isinstance(sources, list | tuple) and not sources:
            raise ValueError(f"the set {name} has no source. Give it a path, or leave it out.")
    return _NAMED_SOURCES.validate_python(sets) or None


def _refuse_sets_beside_a_source(value: Any) -> None:
    """Leaves a key that looks like a misspelt one of the source to be reported as that."""
    keys = SourceConfig.model_fields
    for name in value if isinstance(value, Mapping) else ():
        if name not in keys and not difflib.get_close_matches(str(name), keys):
            own = next(key for key in value if key in keys)
            raise ValueError(
                f"it has both {own}, which is a key of a source, and {name}, which is not. To have named sets, give "
                f"each a name that is none of {', '.join(keys)}. On the command line, data.eval=null first clears it."
            )


def _held_out_briefly(value: Sources | NamedSources) -> Any:
    return {name: _briefly(sources) for name, sources in value.items()} if isinstance(value, dict) else _briefly(value)


HeldOut = Annotated[Sources | NamedSources, PlainValidator(_read_held_out), PlainSerializer(_held_out_briefly)]


class SourceKeys(Section):
    train: Sources | None = None
    """A path or a dataset's name, a [source](data.md#sources) with keys of its own, or a list of these."""
    eval: HeldOut | None = None
    """Held-out data in the same form, or [named sets](evaluation.md#named-sets) of it, as in `{gsm: a.jsonl}`."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """The share of `train` that is held out in place of `eval`. Records with the same prompt stay together."""
    columns: Columns = Field({})
    """The column to read each field from, such as `{question: query}`. A null leaves the field out."""
    skip_bad_rows: bool = False
    """Whether a malformed record is skipped and counted. Otherwise it stops the run."""
    shuffle: bool = True
    """Whether each epoch has a new order, from `train.seed`. `plm` reorders its documents once, and only if asked."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        weighted = [source.weight is not None for source in self.train or ()]
        if any(weighted) and not all(weighted):
            raise ValueError("some sources of train have a weight and some have none. Give all of them one, or none.")
        if weighted == [True]:
            raise ValueError("weight has no effect on a single source. Leave it out, or list several in train.")
        if any(source.weight for sources in self.sources_of("eval").values() for source in sources):
            raise ValueError("weight has no effect in eval, where each record is scored once. Leave it out.")
        if self.eval and self.eval_fraction:
            raise ValueError("eval and eval_fraction are both set. Set one of them to null.")
        return self

    def sources_of(self, role: str) -> dict[str, Sources]:
        """What `train` or `eval` names, by the key of each dataset: the role, or `eval/NAME`."""
        value = self.train if role == "train" else self.eval
        if isinstance(value, dict):
            return {f"{role}/{name}": sources for name, sources in value.items()}
        return {role: value} if value else {}

    def columns_of(self, source: SourceConfig | None) -> Mapping[str, str | None]:
        own = source.columns if source else {}
        return {field: name for field, name in self.columns.items() if name is None or name not in own.values()} | own
