"""The `data` section of a config. An objective reads the keys of the sources, and some of the others."""

from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from jaxrl.data.sources.config import SourceKeys
from jaxrl.settings import Section, listed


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
    """What happens to a record that is over a [length limit](conversations.md#length-limits). For `reward`, the
    default is `drop`."""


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
    """The greatest width of a row; by default twice `max_length`. Up to four widths are chosen to suit the data."""
    packing: bool = True
    """Whether several examples may share a row."""


class ImageKeys(Section):
    image_root: str | None = Field(None, min_length=1)
    """The folder, local or `gs://`, in which images' relative paths start; by default that of each data file."""
    image_length_mode: Literal["total", "text_only"] = "total"
    """Whether the limits count an image's tokens too. With `text_only`, rows are sized for the largest image."""
    if_images_too_long: Literal["refuse", "drop"] = "refuse"
    """What happens to a record whose images and answer cannot fit."""
    processor_kwargs: _Keywords = Field({})
    """Settings of transformers' image processor, such as `{do_image_splitting: false}`."""
    max_image_pixels: int = Field(50_000_000, ge=1)
    """A larger image is refused before it is decoded."""


class Widths(NamedTuple):
    source: int
    target: int


class Seq2SeqKeys(Section):
    max_source_length: PositiveInt = 512
    """The most tokens in an encoder-decoder's source, its prefix and special tokens included."""
    max_target_length: PositiveInt = 128
    """The most tokens in its target."""
    length_buckets: Annotated[tuple[PositiveInt | tuple[PositiveInt, PositiveInt], ...], BeforeValidator(listed)] = ()
    """Shorter widths to pad to, each a number or `[source, target]`. Each is compiled once."""
    prefix: str = ""
    """Text that goes before every source, such as T5's `summarize: `."""
    src_lang: str | None = Field(None, min_length=1)
    """The source's language: mBART's code, such as `en_XX`, and its key in a `translation` dict."""
    tgt_lang: str | None = Field(None, min_length=1)
    """The target's language."""
    add_prefix_space: bool = False
    """Whether a space goes before each text, so that BART reads its first word like any other."""

    @property
    def widths(self) -> list[Widths]:
        """Every shape of a microbatch, narrowest first. The last is that of the two limits."""
        limits = Widths(self.max_source_length, self.max_target_length)
        buckets = {
            Widths(*(min(bucket, limit) for limit in limits)) if isinstance(bucket, int) else Widths(*bucket)
            for bucket in self.length_buckets
        }
        return sorted({*buckets, limits}, key=lambda widths: (sum(widths), widths))

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        source, target = self.max_source_length, self.max_target_length
        for bucket in self.length_buckets:
            if isinstance(bucket, int):
                is_too_wide = bucket > max(source, target)
            else:
                is_too_wide = bucket[0] > source or bucket[1] > target
            if is_too_wide:
                raise ValueError(
                    f"length_buckets has {bucket}, but max_source_length is {source} and max_target_length is "
                    f"{target}. Remove that bucket, or raise the limits."
                )
        return self


class DataConfig(Seq2SeqKeys, ImageKeys, TemplateKeys, SplittingKeys, CuttingKeys, RowKeys, SourceKeys):
    @property
    def image_settings(self) -> list[str]:
        """The keys that are set, here or in a source, and that only a model with a vision tower reads."""
        entries = self.sources_of("train") | self.sources_of("eval")
        own = [key.replace("/", ".") for key, sources in entries.items() if any(x.image_root for x in sources)]
        return [*self.changed(*ImageKeys.model_fields), *(f"{key}.image_root" for key in own)]
