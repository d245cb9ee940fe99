"""The keys of the `objective` section that give the model tools."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from jaxrl.settings import Section, listed
from jaxrl.user_code import UserCode, names_user_code

ENVIRONMENTS = "environments"
"""The argument in which a reward gets each completion's environment."""


def _naming_code(text: str) -> str:
    if not names_user_code(text):
        raise ValueError(f"{text!r} names no code. Write it as file.py:name or module:name.")
    return text


_Code = Annotated[str, AfterValidator(_naming_code)]


class ToolKeys(Section):
    tools: Annotated[tuple[_Code, ...], BeforeValidator(listed)] = ()
    """[Functions that the model may call](tools.md), as `file.py:function`. `tools`, from Python, takes their place."""
    environment: _Code | None = None
    """An [environment](tools.md#environments), as `file.py:Class`. `environment_factory` takes its place."""
    max_tool_calling_iterations: int | None = Field(None, ge=0)
    """The most turns of a completion whose calls are run; by default only `max_completion_length` bounds them."""
    tool_timeout: float = Field(120.0, gt=0, le=1e6)
    """The seconds after which a call of a tool, or an environment's `reset`, counts as failed."""
    max_tool_result_length: PositiveInt | None = None
    """A result is cut to this many tokens. By default one over `max_completion_length` is cut to half of that."""
    max_tool_image_length: PositiveInt | None = None
    """Lets tools and `reset` [return images](tools.md#images). One of more tokens than this is scaled down."""

    @property
    def brings_images(self) -> bool:
        return self.max_tool_image_length is not None

    @property
    def tool_code(self) -> list[UserCode]:
        return [UserCode.parse("objective.tools", name) for name in self.tools]

    @property
    def environment_code(self) -> UserCode | None:
        return UserCode.parse("objective.environment", self.environment, "class") if self.environment else None
