"""Preference records, with the prompt in its own field or at the start of both answers."""

import re
from collections.abc import Sequence

from jaxrl.data.records.columns import MATERIALS, QUESTIONS
from jaxrl.data.records.record import Content, Record

_TRANSCRIPT = re.compile(r"\s*Human:.*?\nAssistant:", re.DOTALL)
_PROMPT_LIKE = {*QUESTIONS, *MATERIALS, "system"}


def common_length(first: Sequence[object], *others: Sequence[object]) -> int:
    """How many leading items all the sequences share."""
    # Bisection compares whole slices, which is many times faster in Python than comparing items.
    low, high = 0, min(map(len, (first, *others)))
    middle = high
    while low < high:
        if all(first[low:middle] == other[low:middle] for other in others):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def is_transcript(value: object) -> bool:
    """Whether it is text with `Human:` and `Assistant:` turns."""
    return isinstance(value, str) and bool(_TRANSCRIPT.match(value))


def refuse_a_misnamed_prompt(record: Record, already_in: Content, remedy: str) -> None:
    """Refuses a record that would be trained on without its question.

    Args:
        record: The record.
        already_in: What is trained on. A field whose text stands in it is not lost.
        remedy: The last sentence of the error.
    """
    text = already_in if isinstance(already_in, str) else "\n".join(message["content"] for message in already_in)
    for name, value in record.fields.items():
        if str(name).strip().lower() in _PROMPT_LIKE and value and str(value).strip() not in text:
            raise record.error(name, f"it looks like part of the prompt, but would be ignored. {remedy}")


def read_pair(record: Record, *, needs_prompt: bool = True) -> tuple[Content, dict[str, Content]]:
    """Reads a preference record. With no `prompt`, the prompt is what both answers start with.

    Args:
        record: A record with TRL's fields.
        needs_prompt: Whether to refuse answers that have no common start. Otherwise their prompt is empty.

    Returns:
        The prompt, and the answers under the keys `chosen` and `rejected`.
    """
    chosen, rejected = record.content("chosen"), record.content("rejected")
    if type(chosen) is not type(rejected):
        raise record.error("rejected", "one answer is text and the other is messages. Give both the same form.")
    # A table gives a null prompt to the rows whose conversations hold their own.
    if record.has("prompt") or ("prompt" in record.fields and isinstance(chosen, str)):
        prompt = record.content("prompt")
        if isinstance(prompt, list) and prompt and prompt == chosen[: len(prompt)] == rejected[: len(prompt)]:
            raise record.error("prompt", "both answers repeat it. Remove it from them, or remove this field.")
        return prompt, {"chosen": chosen, "rejected": rejected}

    refuse_a_misnamed_prompt(record, chosen, "Rename it to 'prompt'.")
    if isinstance(chosen, str) and isinstance(rejected, str):
        split = _split_text(chosen, rejected)
    else:
        # Equal conversations still end in an answer.
        split = min(common_length(chosen, rejected), max(len(chosen), len(rejected)) - 1)
    if split <= 0 and needs_prompt:
        raise record.error("prompt", "it is missing, and chosen and rejected have no common start. Add it.")
    return chosen[:split], {"chosen": chosen[split:], "rejected": rejected[split:]}


def _split_text(chosen: str, rejected: str) -> int:
    """Where the prompt ends: after the last assistant marker that both share, or before the first word that differs."""
    split = common_length(chosen, rejected)
    # Where turns are set off by blank lines, a marker after a single line break is part of what someone said.
    marker = "\n\nAssistant:" if "\n\nAssistant:" in chosen else "\nAssistant:"
    if (start := chosen.rfind(marker, 0, split)) >= 0:
        return start + len(marker)
    if _in_word(chosen[split : split + 1]) or _in_word(rejected[split : split + 1]):
        while split and _in_word(chosen[split - 1]):
            split -= 1
    # A space belongs to the token of the word after it.
    return len(chosen[:split].rstrip(" "))


def _in_word(character: str) -> bool:
    # Chinese and Japanese are written without spaces, so any gap between characters will do there.
    return (character.isalnum() or character == "'") and not "\u3040" <= character <= "\u9fff"
