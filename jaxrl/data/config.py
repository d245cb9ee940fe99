"""The `data` section of a config. An objective reads the keys of the sources, and some of the others."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from jaxrl.data.seq2seq.config import Seq2SeqKeys
from jaxrl.data.sources.config import SourceKeys
from jaxrl.settings import Section


def _read_numbers(value: Any) -> Any:
    """A config file leaves numbers as text, and these keys have no types of their own to read them."""
    if isinstance(value, dict):
        return {key: _read_numbers(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_read_numbers(x) for x in value]
    for number in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return number(value)
    return value


_Keywords = Annotated[dict[str, Any], AfterValidator(_read_numbers)]


class CuttingKeys(Section):
    if_too_long: Literal["cut", "drop", "refuse"] = "cut"
    """What happens to a record that is over a [length limit](conversations.md#length-limits)."""


class SplittingKeys(Section):
    split_long_text: bool = False
    """Whether SFT makes several examples of a `text` that is over `max_length`."""


class TemplateKeys(Section):
    chat_template_kwargs: _Keywords = Field({})
    """Variables for the chat template, such as `{enable_thinking: false}`. A record's own override them."""


class RowKeys(Section):
    max_length: int = Field(1024, ge=2)
    """The most tokens in a prompt plus one answer. For GRPO, the default is the sum of their two limits."""
    max_prompt_length: int | None = Field(None, ge=1)
    """The most tokens in a prompt. For GRPO, the default is 512, or what `max_length` leaves."""
    row_length: int | None = Field(None, ge=2)
    """The width of a packed row. By default it is chosen to suit the data."""
    packing: bool = True
    """Whether several examples may share a row."""


class ImageKeys(Section):
    image_length_mode: Literal["total", "text_only"] = "total"
    """Whether the limits count an image's tokens too. With `text_only`, rows are sized for the largest image."""
    if_images_too_long: Literal["refuse", "drop"] = "refuse"
    """What happens to a record whose images and answer cannot fit."""
    processor_kwargs: _Keywords = Field({})
    """Settings of transformers' image processor, such as `{do_image_splitting: false}`."""
    max_image_pixels: int = Field(50_000_000, ge=1)
    """A larger image is refused before it is decoded."""


class DataConfig(Seq2SeqKeys, ImageKeys, TemplateKeys, SplittingKeys, CuttingKeys, RowKeys, SourceKeys):
    pass
