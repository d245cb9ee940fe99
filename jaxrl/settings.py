"""The base of every config section."""

import inspect
import os
import types
import typing
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from jaxrl.errors import UserError


class Section(BaseModel):
    """Frozen and closed: an unknown key is an error, never ignored."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_loosely_typed_values(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        if isinstance(value, bool) and bool not in (typing.get_args(annotation) if is_union else [annotation]):
            raise ValueError(f"it is not a switch, so {str(value).lower()} has no meaning here. Give it a value.")
        if inspect.isroutine(value):
            raise ValueError("a config cannot hold a function. Put it in a file, and write file.py:function.")
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @classmethod
    def of(cls, **values: Any) -> Self:
        """The section that a function's arguments describe. A mistake raises `UserError` with the argument's name."""
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = f"{problem['loc'][0]}={problem['input']!r}: " if problem["loc"] else ""
            raise UserError(name + problem["msg"].removeprefix("Value error, ")) from None

    def changed(self, *keys: str) -> list[str]:
        """Those of `keys` that are not at their default."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def refuse_unread(self, is_read: dict[str, bool], because_of: str) -> None:
        """Raises `ValueError` for a key that was set but that the other settings leave unread."""
        if unread := self.changed(*(key for key, read in is_read.items() if not read)):
            raise ValueError(f"{unread[0]} has no effect with {because_of}. Leave it out.")


def listed(value: Any) -> Any:
    """Lets a config give one value where a list is expected."""
    return value if value is None or isinstance(value, list | tuple) else [value]
