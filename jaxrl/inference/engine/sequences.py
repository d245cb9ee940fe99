"""What the host knows of a prompt and of each of its completions, and how a pass's slots are laid out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import UInt16, UInt32

from jaxrl.inference.completions import PlacedImage, Reply
from jaxrl.inference.engine.cache import NO_PAGE, Slots
from jaxrl.inference.engine.pages import PageTable
from jaxrl.inference.engine.shape import EngineShape


@dataclass(eq=False)
class CachedPrompt:
    replica: int
    length: int
    table: PageTable
    next_position: int
    """That of the token after it: its length, unless its images take fewer positions than tokens."""
    readers: int = 0
    """Its sequences that have not been released."""


@dataclass(eq=False)
class TokenSequence:
    """A completion in the making. Its last token is never cached, since decoding starts from it."""

    prompt: CachedPrompt
    key: UInt32[np.ndarray, " key"]
    table: PageTable
    routes: UInt16[np.ndarray, "new_tokens layers"]
    """As in `Completions`, at the places of its sampled tokens."""
    tokens: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    written: int = 0
    """How many of its tokens the cache holds."""
    images: list[PlacedImage] = field(default_factory=list)

    @property
    def position_shift(self) -> int:
        """What the images in the cache add to the positions of later tokens."""
        return sum(image.position_shift for image in self.images if image.start < self.written)

    @property
    def next_image(self) -> PlacedImage | None:
        """The first that the cache lacks."""
        return next((image for image in self.images if image.start >= self.written), None)

    def unread_text(self, most: int) -> list[int]:
        """The next tokens to append, up to the next image."""
        stop = image.start if (image := self.next_image) else len(self.tokens) - 1
        return self.tokens[self.written : min(stop, self.written + most)]

    def unread_image(self) -> list[int]:
        """The block of the next image, if that is what to append next."""
        if (image := self.next_image) is None or image.start > self.written:
            return []
        return self.tokens[self.written : -1][: image.info.tokens]

    def add_reply(self, reply: Reply) -> None:
        self.images += [image._replace(start=len(self.tokens) + image.start) for image in reply.images]
        self.extend(reply.tokens)

    def extend(self, tokens: Sequence[int], logps: Sequence[float] | None = None) -> None:
        """Adds tokens, which were sampled if they have `logps`."""
        self.tokens += tokens
        self.logps += logps or [0.0] * len(tokens)
        self.sampled += [logps is not None] * len(tokens)

    def cut(self, length: int) -> None:
        del self.tokens[length:], self.logps[length:], self.sampled[length:]
        self.images = [image for image in self.images if image.start < length]


Seating = Sequence[Sequence[TokenSequence | None]]
"""Each replica's slots, with the sequence in each."""


def slots_of(shape: EngineShape, seating: Seating, prompts: int, group: int) -> Slots:
    """The arrays for a pass with room for that many `prompts` on a replica, each with a `group` of readers."""
    return jax.tree.map(lambda *x: np.concatenate(x), *(_replica_slots(shape, own, prompts, group) for own in seating))


def _replica_slots(shape: EngineShape, sequences: Sequence[TokenSequence | None], prompts: int, group: int) -> Slots:
    count, kinds = len(sequences), len(shape.windows)
    written, first_positions, seats = np.zeros((3, count), np.int32)
    pages = np.full((count, kinds, shape.pages_of(shape.new_tokens)), NO_PAGE, np.int32)
    readers, prompt_lengths = np.full((prompts, group), -1, np.int32), np.zeros(prompts, np.int32)
    prompt_pages = np.full((prompts, kinds, shape.pages_of(shape.prompt_width)), NO_PAGE, np.int32)

    by_prompt: dict[CachedPrompt, list[int]] = {}
    for slot, sequence in enumerate(sequences):
        if sequence:
            written[slot], pages[slot] = sequence.written, sequence.table.pages
            first_positions[slot] = sequence.prompt.next_position + sequence.position_shift
            by_prompt.setdefault(sequence.prompt, []).append(slot)
    # Attention takes neighbours together, for as long as the longest needs.
    for row, prompt in enumerate(sorted(by_prompt, key=lambda prompt: -prompt.length)):
        members = by_prompt[prompt]
        readers[row, : len(members)], seats[members] = members, row * group + np.arange(len(members))
        prompt_lengths[row], prompt_pages[row] = prompt.length, prompt.table.pages
    return Slots._make([written, first_positions, pages, seats, readers, prompt_lengths, prompt_pages])
