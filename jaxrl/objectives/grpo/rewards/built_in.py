"""The built-in rewards."""

import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from jaxrl.data.records.columns import column_names, look_up
from jaxrl.data.records.record import Dropped, Record
from jaxrl.errors import suggest
from jaxrl.objectives.grpo.rewards.answers import expected_number, final_number
from jaxrl.objectives.grpo.rewards.math_verifier import MathVerifier

_TIMED_OUT = "rewards/math/timed_out"
_FLOAT = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")


def as_text(value: Any) -> str:
    """A completion, or the answer that it is compared with."""
    if isinstance(value, list):
        return value[-1]["content"]
    return np.format_float_positional(value, trim="-") if isinstance(value, float | np.floating) else str(value)


class Match(ABC):
    """A reward of 1 for a completion that gives the answer in its record's `column`, and otherwise of 0."""

    name: str
    metrics: tuple[str, ...] = ()
    """The names that it logs."""

    def __init__(self, column: str) -> None:
        self.column = column

    def check(self, record: Record) -> None:
        """Refuses or drops a record that could not be scored."""
        try:
            answer = look_up(record.fields, self.column)
        except KeyError:
            hint = suggest(self.column, column_names(record.fields))
            problem = f"{self.name} needs it. Add it, or set that reward's column. {hint}"
            raise record.error(self.column, problem) from None
        if answer is None:
            record.notes.add(f"{self.column} is null, so {self.name} does not apply")
            return
        if not isinstance(answer, str | numbers.Real | Decimal):
            problem = (
                f"{self.name} needs text or a number, not {answer!r:.60}. To name a part, write {self.column}.KEY."
            )
            raise record.error(self.column, problem)
        # pandas reads an empty cell as NaN.
        if answer != answer or not as_text(answer).strip():
            raise Dropped(f"{self.column} is empty")
        self._check_answer(as_text(answer), record)

    def __call__(self, /, completions: list[Any], **columns: Any) -> list[float | None]:
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        rows = range(len(completions))
        answers = [look_up({name: values[row] for name, values in lists.items()}, self.column) for row in rows]
        scored = [row for row in rows if answers[row] is not None]
        texts = [as_text(completions[row]) for row in scored]
        matches = self._match(texts, [answers[row] for row in scored], columns["log_metric"])
        rewards = dict(zip(scored, map(float, matches), strict=True))
        return [rewards.get(row) for row in rows]

    def _check_answer(self, answer: str, record: Record) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _match(self, completions: list[str], answers: list[Any], log: Callable[[str, float], None]) -> list[bool]: ...


class ExactMatch(Match):
    """White space at either end does not count, nor how a float is spelt."""

    name = "exact_match"

    def _match(self, completions: list[str], answers: list[Any], log: Callable[[str, float], None]) -> list[bool]:
        return [self._equals(text.strip(), answer) for text, answer in zip(completions, answers, strict=True)]

    def _equals(self, text: str, answer: Any) -> bool:
        if isinstance(answer, float | np.floating | Decimal) and _FLOAT.fullmatch(text):
            return float(text) == float(as_text(answer))
        return text == as_text(answer).strip()


class FinalNumber(Match):
    name = "final_number"

    def _check_answer(self, answer: str, record: Record) -> None:
        if expected_number(answer) is None:
            raise record.error(
                self.column,
                f"final_number finds no number that is the whole answer in {answer[-60:]!r}. "
                "Use the reward math for formulas, or exact_match for words.",
            )

    def _match(self, completions: list[str], answers: list[Any], log: Callable[[str, float], None]) -> list[bool]:
        pairs = zip(map(final_number, completions), (expected_number(as_text(x)) for x in answers), strict=True)
        return [given is not None and given == expected for given, expected in pairs]


class Math(Match):
    name = "math"
    metrics = (_TIMED_OUT,)

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self._verifier = MathVerifier()

    def _check_answer(self, answer: str, record: Record) -> None:
        if not self._verifier.can_read(answer):
            raise Dropped(f"math finds no answer in {self.column}")

    def _match(self, completions: list[str], answers: list[Any], log: Callable[[str, float], None]) -> list[bool]:
        verdicts = self._verifier.compare([as_text(answer) for answer in answers], completions)
        if verdicts:
            log(_TIMED_OUT, verdicts.count(None) / len(verdicts))
        return [bool(verdict) for verdict in verdicts]


MATCHES: dict[str, Callable[[str], Match]] = {match.name: match for match in (ExactMatch, FinalNumber, Math)}


def closeness_of_length(tokens: int, target: int, limit: int) -> float:
    """1 at the target, and 0 a whole limit away from it."""
    return 1 - abs(tokens - target) / limit


def overlong_punishment(tokens: int, cache: int, limit: int) -> float:
    """0 until `cache` tokens before the limit, and from there down to -1 (Yu et al. 2025, equation 13)."""
    return min(max((limit - cache - tokens) / cache, -1.0), 0.0)
