"""Running prompts to their completions: who gets a slot and pages, and when the next prompts are read.

Every choice follows from the tokens and the replies, which all hosts share, so they run the same programs.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrl.devices import stopping
from jaxrl.inference.completions import Completions, Reply, Turns, no_images
from jaxrl.inference.engine.engine import ImageRows, Request, SamplingEngine
from jaxrl.inference.engine.programs import PromptRows
from jaxrl.inference.engine.sequences import CachedPrompt, Seating, TokenSequence
from jaxrl.inference.engine.shape import MAX_STEPS

_VACANT_SHARE = 1 / 16
"""Decoding pauses to refill the slots when this share of them has fallen vacant."""


class Hooks(NamedTuple):
    """What a caller may add to a run. The functions are called on every host."""

    turns: Turns | None = None
    find_stop: Callable[[Sequence[int], int], int | None] | None = None
    """Takes a turn's tokens, and how many it has seen. Gives how many to keep, if the completion is to end."""
    on_group: Callable[[int, Completions], None] | None = None
    """Gets each prompt's number and completions, when the last of them has ended."""
    on_tokens: Callable[[Sequence[int]], None] | None = None
    """Gets a completion so far, after each token."""
    image_rows: ImageRows | None = None
    """Needed if replies may hold images."""


@dataclass(eq=False)
class _Progress:
    """A sequence that has not ended."""

    sequence: TokenSequence
    prompt: int
    member: int
    number: int
    """Its place in its replica's queue."""
    seen: int = 0
    """Its tokens that have been looked at for a stop."""
    turn_start: int = 0
    turns: int = 0
    """How many have ended."""
    asked: int = 0
    replies: list[Reply] = field(default_factory=list)
    """All that it was given, since an evicted sequence comes by its turns again."""
    is_paused: bool = False

    @property
    def unread(self) -> int:
        """The tokens to append before decoding can go on."""
        return len(self.sequence.tokens) - 1 - self.sequence.written


class Scheduler:
    """One run. The oldest sequence comes first, for slots and for pages, so it always ends.

    When pages run out, the youngest is evicted. It starts over, and draws the same tokens again.
    """

    def __init__(
        self,
        engine: SamplingEngine,
        requests: Sequence[Request],
        rows_of: Callable[[int], PromptRows],
        hooks: Hooks,
    ) -> None:
        """`rows_of(n)` gives the `n`-th `prefill_rows` of `requests`."""
        self._engine, self._shape = engine, engine.shape
        self._requests, self._rows_of, self._hooks = requests, rows_of, hooks
        self._prefilled = 0
        self.evicted_tokens = 0
        """Those that had to be computed again."""
        self._queues: list[dict[tuple[int, int], _Progress]] = [{} for _ in range(self._shape.replicas)]
        self._queued: Counter[int] = Counter()
        self._unfinished = Counter(request.prompt for request in requests for _ in request.members)
        size = len(self._unfinished), self._shape.group, self._shape.new_tokens
        self._done = Completions(
            np.zeros(size, np.int32),
            np.zeros(size, np.float32),
            np.zeros(size[:2], np.int32),
            np.zeros(size[:2], bool),
            np.zeros(size, bool),
            np.zeros((*size, engine.expert_layers), np.uint16),
            no_images(size[:2]),
        )

    def run(self) -> Completions:
        while self._prefilled < len(self._requests) or any(self._queues):
            while self._has_vacancies() and self._prefill():
                pass
            while self._append():
                pass
            has_decoded = self._decode()
            if self._hooks.turns and any(each.asked > len(each.replies) for each in self._all()):
                self._take_replies(self._hooks.turns, wait=not has_decoded)
        return self._done

    def _all(self) -> list[_Progress]:
        return [each for queue in self._queues for each in queue.values()]

    def _has_vacancies(self) -> bool:
        ready = (sum(not each.is_paused for each in queue.values()) for queue in self._queues)
        return self._prefilled < len(self._requests) and min(ready) < self._shape.slots

    def _prefill(self) -> bool:
        rows = self._shape.prefill_rows
        requests = self._requests[self._prefilled : self._prefilled + rows]
        if (groups := self._engine.prefill(lambda: self._rows_of(self._prefilled // rows), requests)) is None:
            return False
        self._prefilled += len(requests)
        for request, sequences in zip(requests, groups, strict=True):
            for member, sequence in zip(request.members, sequences, strict=True):
                replica = sequence.prompt.replica
                progress = _Progress(sequence, request.prompt, member, self._queued[replica])
                self._queues[replica][request.prompt, member] = progress
                self._queued[replica] += 1
                self._look_at(progress)
        return True

    def _append(self) -> bool:
        """Runs one pass over replies, if any is unread. Text comes first, so that images share their passes."""
        tiling, image_rows = self._shape.tiling, self._hooks.image_rows
        if seating := self._seat_readers(tiling.append_rows, lambda each: each.unread_text(tiling.append_tokens)):
            self._engine.append(seating)
        elif image_rows and (seating := self._seat_readers(self._shape.image_rows, TokenSequence.unread_image)):
            self._engine.append_images(seating, image_rows)
        return bool(seating)

    def _seat_readers(self, width: int, unread: Callable[[TokenSequence], Sequence[int]]) -> Seating | None:
        """The oldest sequences with tokens `unread`, each always in the same of `width` rows. None if none has any."""
        seating = []
        for queue in self._queues:
            rows: list[TokenSequence | None] = [None] * width
            prompts: set[CachedPrompt] = set()
            for each in queue.values():
                row, count = each.number % width, len(unread(each.sequence)) if each.unread else 0
                is_free = rows[row] is None and each.sequence.prompt not in prompts
                if count and is_free and self._reserve(each, count):
                    rows[row] = each.sequence
                    prompts.add(each.sequence.prompt)
            seating.append(rows)
        return seating if any(map(any, seating)) else None

    def _decode(self) -> bool:
        shape, steps = self._shape, 1 if self._hooks.on_tokens else MAX_STEPS
        seated = [self._seat(queue, steps) for queue in self._queues]
        if not (live := [each for own in seated for each in own.values()]):
            return False
        width = self._width(seated)
        seating: list[list[TokenSequence | None]] = []
        for own in seated:
            if not shape.has_turns:
                # Attention takes neighbours together, for as long as the longest needs.
                own = dict(enumerate(sorted(own.values(), key=lambda each: -each.sequence.written)))
            seating.append([own[slot].sequence if slot in own else None for slot in range(width)])
        others_wait = self._prefilled < len(self._requests) or len(live) < sum(map(len, self._queues))
        vacancies = max(int(_VACANT_SHARE * width * shape.replicas), 1)
        may_return_early = others_wait or shape.has_turns
        self._engine.decode(seating, steps, least_live=len(live) - vacancies + 1 if may_return_early else 1)
        for each in live:
            self._look_at(each)
        return True

    def _seat(self, queue: dict[tuple[int, int], _Progress], steps: int) -> dict[int, _Progress]:
        """The oldest sequences that can decode, by slot.

        Replies come when they come. So with turns a sequence always has the same slot, and so the same rounding.
        """
        shape = self._shape
        seated: dict[int, _Progress] = {}
        prompts: set[CachedPrompt] = set()
        for each in queue.values():
            slot, prompt = each.number % shape.slots if shape.has_turns else len(seated), each.sequence.prompt
            if each.is_paused or each.unread or slot in seated:
                continue
            if (prompt in prompts or len(prompts) < shape.groups(shape.slots)) and self._reserve(each, steps):
                seated[slot] = each
                prompts.add(prompt)
            if len(seated) == shape.slots:
                break
        return seated

    def _width(self, seated: Sequence[dict[int, _Progress]]) -> int:
        """The fewest slots that hold them, unless they are about to end, which is not worth another program."""
        shape = self._shape
        if shape.new_tokens <= MAX_STEPS:
            return shape.slots
        slots = max(map(len, seated))
        prompts = max(len({each.sequence.prompt for each in own.values()}) for own in seated)
        return min(width for width in shape.widths if width >= slots and shape.groups(width) >= prompts)

    def _reserve(self, progress: _Progress, tokens: int) -> bool:
        """Reserves pages for that many more tokens. It may evict younger sequences for them."""
        sequence = progress.sequence
        stop = min(sequence.written + tokens, self._shape.new_tokens - 1)
        younger = reversed(self._queues[sequence.prompt.replica].values())
        while not self._engine.reserve(sequence.table, sequence.written, stop):
            victim = next(each for each in younger if each is progress or each.sequence.table.counts.any())
            if victim is progress:
                return False
            self._evict(victim)
        return True

    def _evict(self, progress: _Progress) -> None:
        sequence = progress.sequence
        self.evicted_tokens += sequence.written
        sequence.table.release()
        sequence.cut(1)
        sequence.written = progress.seen = progress.turn_start = progress.turns = 0
        progress.is_paused = False
        self._look_at(progress)

    def _look_at(self, progress: _Progress) -> None:
        """Ends the turn or the completion, if the new tokens do."""
        sequence, hooks, start = progress.sequence, self._hooks, progress.turn_start
        kept = hooks.find_stop(sequence.tokens[start:], progress.seen - start) if hooks.find_stop else None
        if kept is not None:
            sequence.cut(start + kept)
        progress.seen = len(sequence.tokens)
        if hooks.on_tokens:
            hooks.on_tokens(sequence.tokens)
        has_stopped = sequence.tokens[-1] in self._engine.stop_ids
        if has_stopped and hooks.turns and kept is None:
            self._end_turn(progress, hooks.turns)
        elif has_stopped or kept is not None or progress.seen == self._shape.new_tokens:
            self._end(progress, finished=has_stopped or kept is not None)

    def _end_turn(self, progress: _Progress, turns: Turns) -> None:
        progress.turns, progress.is_paused = progress.turns + 1, True
        if progress.turns > progress.asked:
            progress.asked += 1
            turns.turn_ended(progress.prompt, progress.member, list(progress.sequence.tokens))
        elif progress.turns <= len(progress.replies):
            self._resume(progress)

    def _take_replies(self, turns: Turns, *, wait: bool) -> None:
        stopping.check()
        for name, reply in sorted(turns.replies(wait).items()):
            progress = next(queue[name] for queue in self._queues if name in queue)
            progress.replies.append(reply)
            if progress.is_paused:
                self._resume(progress)

    def _resume(self, progress: _Progress) -> None:
        if not (reply := progress.replies[progress.turns - 1]).tokens:
            self._end(progress, finished=True)
            return
        progress.sequence.add_reply(reply)
        assert len(progress.sequence.tokens) < self._shape.new_tokens, "A reply must leave room for a token."
        progress.seen = progress.turn_start = len(progress.sequence.tokens)
        progress.is_paused = False

    def _end(self, progress: _Progress, *, finished: bool) -> None:
        sequence, done, place = progress.sequence, self._done, (progress.prompt, progress.member)
        self._engine.release(sequence)
        del self._queues[sequence.prompt.replica][place]
        length = done.lengths[place] = len(sequence.tokens)
        done.tokens[place][:length], done.logps[place][:length] = sequence.tokens, sequence.logps
        done.sampled[place][:length], done.finished[place] = sequence.sampled, finished
        done.routes[place] = sequence.routes * done.sampled[place][:, None]
        done.images[place] = tuple(image.info for image in sequence.images)
        self._unfinished[progress.prompt] -= 1
        if self._hooks.on_group and not self._unfinished[progress.prompt]:
            self._hooks.on_group(progress.prompt, Completions(*(array[progress.prompt] for array in done)))
