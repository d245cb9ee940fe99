"""The keys of the `data` section that say where records come from."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from jaxrl.settings import Section, listed


def _each_column_once(columns: dict[str, str | None]) -> dict[str, str | None]:
    taken = [column for column in columns.values() if column is not None]
    if repeated := next((column for column in taken if taken.count(column) > 1), None):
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


class SourceKeys(Section):
    train: Sources | None = None
    """A path or a dataset's name, a [source](data.md#sources) with keys of its own, or a list of these."""
    eval: Sources | None = None
    """Held-out data in the same form."""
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
        if any(source.weight for source in self.eval or ()):
            raise ValueError("weight has no effect in eval, where each record is scored once. Leave it out.")
        if self.eval and self.eval_fraction:
            raise ValueError("eval and eval_fraction are both set. Set one of them to null.")
        return self

    def columns_of(self, source: SourceConfig | None) -> Mapping[str, str | None]:
        own = source.columns if source else {}
        return {field: name for field, name in self.columns.items() if name is None or name not in own.values()} | own
