"""What is asked of the sampler, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt16

from jaxrl.data.records.record import ImageInfo

NON_FINITE = (
    "The model's probabilities are non-finite. Check its weights, lower optimizer.learning_rate, "
    "or set model.dtype=float32."
)


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. A temperature of 0 takes the most likely one."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Completions(NamedTuple):
    """What followed each prompt. Past its length, a completion's tokens and log-probabilities are 0."""

    tokens: Int[np.ndarray, "prompts group time"]
    logps: Float[np.ndarray, "prompts group time"]
    """At the sampling temperature, before top-k, top-p and min-p. 0 where a token was not sampled."""
    lengths: Int[np.ndarray, "prompts group"]
    """The stop token and any replies included."""
    finished: Bool[np.ndarray, "prompts group"]
    """Whether it ended before the length limit cut it."""
    sampled: Bool[np.ndarray, "prompts group time"]
    """Whether the model drew the token, which it did not for a reply's."""
    routes: UInt16[np.ndarray, "prompts group time layers"]
    """For each layer with experts, the `Routing.fingerprints` of the pass that drew the token."""
    images: Shaped[np.ndarray, "prompts group"]
    """For each, a tuple of the `ImageInfo` in its replies."""


def no_images(shape: tuple[int, ...]) -> Shaped[np.ndarray, "prompts group"]:
    """`Completions.images` for completions that have none."""
    images = np.empty(shape, object)
    images.fill(())
    return images


class PlacedImage(NamedTuple):
    """An image whose block stands among some tokens."""

    start: int
    info: ImageInfo
    position_shift: int
    """What it adds to the positions of later tokens."""


class Reply(NamedTuple):
    """What the model reads between two of its turns. The last token is never an image's own."""

    tokens: Sequence[int]
    images: Sequence[PlacedImage] = ()


class Turns(Protocol):
    """Whoever replies when the model has had its turn. Every host makes the same calls, and gets the same replies."""

    def turn_ended(self, prompt: int, member: int, tokens: Sequence[int]) -> None:
        """Takes a whole completion so far, which ends in a stop token. It must not block, and owes one reply."""

    def replies(self, wait: bool) -> Mapping[tuple[int, int], Reply]:
        """What to append, for each prompt and member whose reply is ready. No tokens end the completion.

        A reply leaves room for one more token at least. With `wait` nothing else can run, so it may block briefly.
        """
