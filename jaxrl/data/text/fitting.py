"""Token ids cut to the length limits. Whatever is cut is noted on its record."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.data.config import DataConfig
from jaxrl.data.example import Cut, Example
from jaxrl.data.records.record import NoRoom, Record

LOST_LAST_TURNS = "the conversation lost its last turns to data.max_length"


class Passage(NamedTuple):
    """The tokens of one message's own text. BOS and the template's tokens are in none."""

    positions: Int[np.ndarray, " positions"]
    is_system: bool = False


class Prompt(NamedTuple):
    """A prompt's tokens, and which of them may be cut."""

    ids: list[int]
    passages: Callable[[], list[Passage]]
    """Oldest first, and none empty. Finding them is slow, and most prompts fit."""

    def fixed(self, passages: Sequence[Passage]) -> int:
        """A length that leaves too little: the template's own tokens, and one for every passage but one."""
        return len(self.ids) - sum(len(passage.positions) for passage in passages) + max(len(passages) - 1, 0)


class Answer(NamedTuple):
    """An answer's tokens, and which of them are scored."""

    ids: list[int]
    trained: Bool[np.ndarray, " tokens"]

    @classmethod
    def all_trained(cls, ids: list[int]) -> "Answer":
        """An answer of which every token is scored."""
        return cls(ids, np.ones(len(ids), bool))

    @property
    def turn_ends(self) -> list[int]:
        """The lengths to which it may be cut without parting a scored turn, shortest first."""
        return (np.flatnonzero(np.diff(self.trained, append=False) & self.trained) + 1).tolist()


class Fitter:
    """Truncates examples to `data.max_length` and `data.max_prompt_length`."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config

    def excess(self, prompt: int, answer: int) -> int:
        """By how many tokens these lengths are over the limits. A prompt to sample from has an `answer` of 0."""
        over_its_own = prompt - (self.config.max_prompt_length or prompt)
        return max(over_its_own, prompt + answer - self.config.max_length if answer else 0, 0)

    def fit(self, record: Record, prompt: Prompt, answers: Sequence[Answer] = ()) -> Example:
        """Truncates the prompt first, and the answers too only if the prompt would keep under a quarter of the limit.

        Args:
            record: The record, on which findings are noted.
            prompt: The prompt.
            answers: Its answers. A prompt to sample from has none.

        Returns:
            The example, with what was removed as its `cuts`.
        """
        if not answers:
            most = self.config.max_prompt_length or len(prompt.ids)
            return shorten(record, prompt, most, most)
        limit, longest = self.config.max_length, max(len(answer.ids) for answer in answers)
        most = self.config.max_prompt_length or limit - 1
        if len(prompt.ids) <= min(most, limit - longest):
            whole = tuple(np.array(answer.ids, np.int32) for answer in answers)
            return Example(np.array(prompt.ids, np.int32), whole, np.concatenate([x.trained for x in answers]))
        if longest > (room := limit - min(len(prompt.ids), most)):
            # Rounds of tool use go from the end, so that each turn that stays has all that it follows from.
            ends = [answer.turn_ends for answer in answers]
            whole_turns = max(max((end for end in own if end <= room), default=own[0]) for own in ends)
            if whole_turns < longest:
                record.notes.add(LOST_LAST_TURNS)
            longest = whole_turns
        target = limit - longest
        if target < min(len(prompt.ids), max(limit // 4, 1)):
            target = limit // 2
        kept = shorten(record, prompt, min(target, most), most)
        if len(kept.prompt) + longest > limit:
            record.notes.add("an answer lost its end to data.max_length")
        return with_answers(kept, answers, min(longest, limit - len(kept.prompt)))

    def fit_text(self, record: Record, ids: list[int]) -> Example:
        """Plain text keeps its start, or all of it if it is to be split. Its first token is the prompt."""
        room = self.config.max_length - 1
        if len(ids) - 1 > room and self.config.split_long_text:
            record.notes.add("the text is split into several examples")
            room = len(ids)
        elif len(ids) - 1 > room:
            record.notes.add("the text lost its end to data.max_length")
        return with_answers(Example(np.array(ids[:1], np.int32)), [Answer.all_trained(ids[1:])], room)

    def split_text(self, example: Example, bos: list[int]) -> Iterator[Example]:
        """Pieces in which each token is scored once. They start with `bos`, or else with the token before them."""
        (ids,), room = example.answers, self.config.max_length - 1
        for start in range(0, len(ids), room):
            opening = np.array(bos or ids[start - 1 : start], np.int32) if start else example.prompt
            yield Example(opening, (ids[start : start + room],), example.trained[start : start + room])


def shorten(record: Record, prompt: Prompt, target: int, most: int) -> Example:
    """Removes the oldest text until `target` tokens remain, or if need be `most`. The system's text goes last."""
    ids = prompt.ids
    if len(ids) <= target:
        return Example(np.array(ids, np.int32))
    passages = prompt.passages()
    fixed = prompt.fixed(passages)
    # With all its text gone a prompt asks nothing, so the answer is truncated to keep some of it.
    if fixed >= target:
        target = (fixed + most + 1) // 2
    if fixed >= most and len(ids) > most:
        raise NoRoom("the chat template's own tokens leave no room for the prompt")
    if (excess := len(ids) - target) <= 0:
        return Example(np.array(ids, np.int32))
    record.notes.add("the prompt lost its oldest text to the length limit")
    # A quarter of the room is shared evenly, so that no turn is emptied for the sake of another.
    least = max((target - fixed) // (4 * len(passages)), 1)
    removed = []
    for passage in sorted(passages, key=lambda passage: passage.is_system):
        removed.append(passage.positions[:-least][:excess])
        excess -= len(removed[-1])
        if passage.is_system and len(removed[-1]):
            record.notes.add("the system message lost text to the length limit")
    gone = np.sort(np.concatenate(removed))
    runs = np.split(gone, np.flatnonzero(np.diff(gone) > 1) + 1)
    cuts = tuple(Cut(0, int(run[0] - (gone < run[0]).sum()), tuple(ids[run[0] : run[-1] + 1])) for run in runs)
    return Example(np.delete(np.array(ids, np.int32), gone), cuts=cuts)


def with_answers(prompt: Example, answers: Sequence[Answer], room: int) -> Example:
    """`prompt` with up to `room` tokens of each answer. One that is cut ends on a scored token."""
    kept, trained, cuts = [], [], list(prompt.cuts)
    for part, answer in enumerate(answers, 1):
        end = len(answer.ids)
        if end > room:
            if not answer.trained[:room].any():
                raise NoRoom("the turns before an answer's first scored one leave no room for it")
            end = int(np.flatnonzero(answer.trained[:room])[-1]) + 1
            cuts.append(Cut(part, end, tuple(answer.ids[end:])))
        kept.append(np.array(answer.ids[:end], np.int32))
        trained.append(answer.trained[:end])
    return Example(prompt.prompt, tuple(kept), np.concatenate(trained), cuts=tuple(cuts))
