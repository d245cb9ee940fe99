"""Ending a completion at the token that completes a stop string, as transformers does."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT = 4
"""Tokens to spare, since a text's start may decode otherwise: without its space, or within a character."""


class StopStrings:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._reach = max(len(string.encode(errors="replace")) for string in strings) + _CONTEXT

    def __call__(self, tokens: Sequence[int], seen: int) -> int | None:
        """The fewest `tokens` whose text holds a stop string, given that the first `seen` hold none."""
        start = max(seen - self._reach, 0)

        def holds_one(length: int) -> bool:
            text = self._tokenizer.decode(list(tokens[start:length]), clean_up_tokenization_spaces=False)
            return any(string in text for string in self._strings)

        if not holds_one(len(tokens)):
            return None
        return bisect_left(range(len(tokens)), True, lo=seen + 1, key=holds_one)


def read_stop_strings(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """The argument `stop_strings`, which may be a single one."""
    strings = (value,) if isinstance(value, str) else () if value is None else value
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise UserError(f"stop_strings is {value!r:.60}. Give a text or a list of texts, none of them empty.")
    return tuple(strings)
