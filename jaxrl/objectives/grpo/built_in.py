"""The built-in rewards. Each scores one completion."""

import re
from fractions import Fraction

# A sign counts unless it follows a word or a number, as in "5-3". Commas must group digits in threes.
_NUMBER = re.compile(r"((?<![\w)])[-−][$€£]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(\d+))?")  # noqa: RUF001
_LONGEST_NUMBER = 1000


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` (GSM8K's mark), or else the last number in the text."""
    _, mark, tail = text.rpartition("####")
    marked = _NUMBER.findall(tail)[:1] if mark else []
    if not (found := marked or _NUMBER.findall(text)):
        return None
    sign, digits, denominator = found[-1]
    if len(digits + denominator) > _LONGEST_NUMBER or (denominator and not int(denominator)):
        return None
    return (-1 if sign else 1) * Fraction(digits.replace(",", "")) / int(denominator or 1)


def matches_final_number(completion: str, answer: str) -> float:
    return float(final_number(completion) == final_number(answer))


def matches_exactly(completion: str, answer: str) -> float:
    """White space at either end does not count."""
    return float(completion.strip() == answer.strip())


MATCHES = {"final_number": matches_final_number, "exact_match": matches_exactly}
"""The rewards that compare a completion with a field of its record."""


def closeness_of_length(tokens: int, target: int, limit: int) -> float:
    """1 at the target, and 0 a whole limit away from it."""
    return 1 - abs(tokens - target) / limit
