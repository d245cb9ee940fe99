"""Token ids cut to the length limits. Whatever is cut is noted on its record."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.data.config import DataConfig
from jaxrl.data.example import Cut, Example
from jaxrl.data.records import Dropped, Record


class Prompt(NamedTuple):
    ids: list[int]
    removable: Callable[[], Int[np.ndarray, " places"]]
    """The places of its own text, oldest first. Finding them is slow, and most prompts fit."""


class Answer(NamedTuple):
    ids: list[int]
    trained: Bool[np.ndarray, " tokens"]

    @classmethod
    def all_trained(cls, ids: list[int]) -> "Answer":
        return cls(ids, np.ones(len(ids), bool))


class Fitter:
    def __init__(self, config: DataConfig) -> None:
        self.config = config

    def fit(self, record: Record, prompt: Prompt, answers: Sequence[Answer] = ()) -> Example:
        """The prompt gives way first. Only if less than a quarter of the limit would be left of it are both cut."""
        if not answers:
            most = self.config.max_prompt_length or len(prompt.ids)
            return shorten(record, prompt, most, most)
        limit, longest = self.config.max_length, max(len(answer.ids) for answer in answers)
        target = limit - longest
        if target < min(len(prompt.ids), max(limit // 4, 1)):
            target = limit // 2
        most = self.config.max_prompt_length or limit - 1
        kept = shorten(record, prompt, min(target, most), most)
        if len(kept.prompt) + longest > limit:
            record.notes.add("an answer lost its end to data.max_length")
        return with_answers(kept, answers, limit - len(kept.prompt))

    def fit_text(self, record: Record, ids: list[int]) -> Example:
        """Plain text keeps its start. Its first token is the prompt."""
        if len(ids) > self.config.max_length:
            record.notes.add("the text lost its end to data.max_length")
        first = Example(np.array(ids[:1], np.int32))
        return with_answers(first, [Answer.all_trained(ids[1:])], self.config.max_length - 1)


def shorten(record: Record, prompt: Prompt, target: int, most: int) -> Example:
    """Removes the oldest text until `target` tokens remain, or if need be `most`."""
    ids = prompt.ids
    if len(ids) <= target:
        return Example(np.array(ids, np.int32))
    places = prompt.removable()
    fixed = len(ids) - len(places)
    # With all its text gone a prompt asks nothing, so the answer gives way to some of it.
    if fixed >= target:
        target = (fixed + most + 1) // 2
    if fixed >= most and len(ids) > most:
        raise Dropped("the chat template's own tokens leave no room for the prompt")
    if len(ids) > target:
        record.notes.add("the prompt lost its oldest text to the length limit")
    gone = places[: max(len(ids) - target, 0)]
    runs = np.split(gone, np.flatnonzero(np.diff(gone) > 1) + 1) if len(gone) else []
    cuts = tuple(Cut(0, int(run[0] - (gone < run[0]).sum()), tuple(ids[run[0] : run[-1] + 1])) for run in runs)
    return Example(np.delete(np.array(ids, np.int32), gone), cuts=cuts)


def with_answers(prompt: Example, answers: Sequence[Answer], room: int) -> Example:
    """`prompt` with the first `room` tokens of each answer."""
    cuts = [Cut(part, room, tuple(ids[room:])) for part, (ids, _) in enumerate(answers, 1) if len(ids) > room]
    kept = tuple(np.array(answer.ids[:room], np.int32) for answer in answers)
    trained = np.concatenate([answer.trained[:room] for answer in answers])
    return Example(prompt.prompt, kept, trained, cuts=(*prompt.cuts, *cuts))
