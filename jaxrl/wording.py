"""Text and numbers as the terminal and the pages write them."""

import re
from collections.abc import Sequence

# Controls, then what reorders text or cannot be seen, then halves of surrogate pairs, which cannot be written.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060\u2066-\u2069\ufeff\ud800-\udfff]"
)


def plain(text: str) -> str:
    """`text` with its control characters spelt out, so that a terminal or a browser shows and does not obey them."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode().replace("\\r", "\\x0d"), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def as_ranges(numbers: Sequence[int], most: int | None = None) -> str:
    """Rising numbers as `3, 7-9, 12`. After `most` ranges, it says how many numbers are left."""
    starts = [at for at, number in enumerate(numbers) if not at or number != numbers[at - 1] + 1]
    spans = list(zip(starts, [*starts[1:], len(numbers)], strict=True))[:most]
    ends = [(numbers[start], numbers[end - 1]) for start, end in spans]
    text = ", ".join(f"{first}" if first == last else f"{first}-{last}" for first, last in ends)
    return text + (f" and {left:,} more" if (left := len(numbers) - spans[-1][1]) else "")
