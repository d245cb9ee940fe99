"""The prompts that a caller gives `generate` or `sample`, as tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxrl.data.batching.packing import round_up
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example, check_vocabulary
from jaxrl.data.images.encoding import VisionEncoder
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.record import Content, Dropped, Record
from jaxrl.data.records.turns import as_messages, turn
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.models.base import Spec
from jaxrl.models.decoder.model import LanguageModel

Images = Sequence[Sequence[Any]]
"""Each prompt's images, in any form that a record's `images` may have."""

# Each width compiles anew.
_WIDTH_MULTIPLE = 64
_NO_TEMPLATE = "chat_template_kwargs has no effect on a prompt that is read as plain text. Leave it out."
_HOW_TO_LOAD_TOWER = "Give load_model vision=True, or start the run with model.vision=true."


class Prompts(NamedTuple):
    """A decoder's prompts, which rows of `width` hold."""

    examples: list[Example]
    width: int
    images: ImageReader | None


def check_prompts(prompts: Sequence[Content], images: Images | None = None) -> None:
    """Refuses a lone prompt, and `images` that do not match the prompts in number."""
    if isinstance(prompts, Iterator):
        raise UserError("prompts is an iterator. Put its prompts in a list.")
    if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
        raise UserError("prompts is a list of prompts. Put a single one in a list.")
    if images is not None and len(images) != len(prompts):
        raise UserError(f"There are {len(prompts)} prompts, but images has {len(images)} entries. Give each a list.")


def encode_prompts(
    pretrained: Pretrained,
    model: LanguageModel,
    prompts: Sequence[Content],
    *,
    images: Images | None,
    raw: bool,
    chat_template_kwargs: Mapping[str, Any] | None,
    new_tokens: int,
) -> Prompts:
    """A decoder's prompts, whole, if the model has positions for `new_tokens` more."""
    if chat_template_kwargs and raw and all(isinstance(prompt, str) for prompt in prompts):
        raise UserError(_NO_TEMPLATE)
    # Not validated, since a config would read text that looks like a number as one.
    data = DataConfig().model_copy(update={"chat_template_kwargs": dict(chat_template_kwargs or {})})
    reader = ImageReader(pretrained, data, model.dtype) if pretrained.has_vision else None
    remedy = _HOW_TO_LOAD_TOWER if pretrained.has_optional_tower else None
    encoder = VisionEncoder(reader) if reader else Encoder(pretrained.tokenizer, data, how_to_load_tower=remedy)

    def draft(record: Record) -> Draft:
        return encoder.prompt(record, record.content("prompt"))

    text_is_a_turn = pretrained.tokenizer.chat_template and not raw
    rows = []
    for number, prompt in enumerate(prompts):
        content = [turn("user", prompt)] if isinstance(prompt, str) and text_is_a_turn else as_messages(prompt)
        rows.append({"prompt": content, "images": images[number] if images else None})
    examples = _encode(rows, encoder, draft, model.spec, new_tokens)
    longest = max(len(example.prompt) for example in examples)
    return Prompts(examples, round_up(longest, max(model.length_multiple, _WIDTH_MULTIPLE)), reader)


def check_sources(
    prompts: Sequence[Content], images: Images | None, chat_template_kwargs: Mapping[str, Any] | None
) -> None:
    """Refuses whatever an encoder-decoder cannot read."""
    if chat_template_kwargs:
        raise UserError(_NO_TEMPLATE)
    if images or not all(isinstance(prompt, str) for prompt in prompts):
        raise UserError("An encoder-decoder reads plain text only. Give each prompt as a string, with no images.")


def encode_sources(encoder: Seq2SeqEncoder, spec: Spec, sources: Sequence[Content]) -> list[Example]:
    """An encoder-decoder's sources, whole."""
    rows = [{"source": source} for source in sources]
    return _encode(rows, encoder, partial(encoder.pair, needs_target=False), spec, new_tokens=0)


def _encode(
    rows: Sequence[dict[str, Any]], encoder: Encoder, draft: Callable[[Record], Draft], spec: Spec, new_tokens: int
) -> list[Example]:
    """Each row's prompt, whole, if the model can read it and has positions left for `new_tokens`."""
    examples = []
    for number, fields in enumerate(rows):
        record = Record(fields, number, "The prompt" if len(rows) == 1 else f"Prompt {number}")
        try:
            example = encoder.finish(draft(record))
        except Dropped as reason:
            raise UserError(f"Cannot generate, because {reason}. Give it some text.") from None
        check_vocabulary(example, record, spec.vocabulary)
        length = len(example) + sum(len(cut.tokens) for cut in example.cuts)
        if length + new_tokens > spec.max_positions:
            following = f" and up to {new_tokens} are to follow" if new_tokens else ""
            fewer = ", or ask for fewer new tokens" if new_tokens else ""
            raise UserError(
                f"{record.place} has {length} tokens{following}, but the model has {spec.max_positions} positions. "
                f"Shorten it{fewer}."
            )
        examples.append(example)
    return examples
