"""The special tokens around a source and a target, which no cut removes."""

from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrl.errors import UserError, suggest
from jaxrl.hub.tokenizer import language_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Frame(NamedTuple):
    """The special tokens before and after a text.

    T5 has `X eos`, BART `bos X eos`, mBART-25 `X eos language` and mBART-50 `language X eos`.
    """

    opening: list[int]
    closing: list[int]

    @property
    def tokens(self) -> list[int]:
        """All of them."""
        return self.opening + self.closing


def read_frames(
    tokenizer: "PreTrainedTokenizerBase", src_lang: str | None, tgt_lang: str | None
) -> tuple[Frame, Frame]:
    """The frames of a source and of a target. The tokenizer is left in the languages that it was in."""
    source, languages = _probe(tokenizer, "text"), language_ids(tokenizer)
    if not languages:
        target, eos = _probe(tokenizer, "text_target"), tokenizer.eos_token_id
        # A model that is never shown the end of a target never stops.
        return source, target if target.closing or eos is None else Frame(target.opening, [eos])

    def in_language(key: str, code: str | None) -> Frame:
        # A tokenizer always has a src_lang, but someone chose it only if there is a tgt_lang too.
        code = code or (getattr(tokenizer, key) if tokenizer.tgt_lang else None)
        if code is None:
            raise UserError(f"This tokenizer marks each text with its language. Set {key}. {suggest('', languages)}")
        if code not in languages:
            alike = [known for known in languages if known.lower().startswith(code.lower()[:2])]
            remedy = f"Did you mean {alike[0]!r}?" if alike else f"Choose from: {', '.join(languages)}."
            raise UserError(f"{key} is {code!r}, which the tokenizer does not know. {remedy}")
        return Frame(*([languages[code] if id in languages.values() else id for id in part] for part in source))

    return in_language("src_lang", src_lang), in_language("tgt_lang", tgt_lang)


def _probe(tokenizer: "PreTrainedTokenizerBase", side: str) -> Frame:
    text: dict[str, Any] = {side: "a"}
    bare, whole = (tokenizer(**text, add_special_tokens=adds)["input_ids"] for adds in (False, True))
    start = next(position for position in range(len(whole) + 1) if whole[position : position + len(bare)] == bare)
    return Frame(whole[:start], whole[start + len(bare) :])
