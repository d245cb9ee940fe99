"""A record as token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, final

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxrl.data.records.record import ImageInfo, Record
from jaxrl.errors import UserError

Ids = Int[np.ndarray, " tokens"]


class Cut(NamedTuple):
    """Tokens that a length limit removed."""

    part: int
    """0 for the prompt, and from 1 the answers."""
    at: int
    """How many of the part's remaining tokens precede them."""
    tokens: tuple[int, ...]


@final
@dataclass(frozen=True)
class Example:
    """A prompt of at least one token, and its answers."""

    prompt: Ids
    answers: tuple[Ids, ...] = ()
    trained: Bool[np.ndarray, " answer_tokens"] = field(default_factory=lambda: np.zeros(0, bool))
    """Which tokens of the answers, laid end to end, are scored."""
    extras: Mapping[str, Shaped[np.ndarray, "..."]] = field(default_factory=dict)
    """Further arrays about the whole example or each answer, such as a label. Each has one shape in all examples."""
    token_extras: Mapping[str, Shaped[np.ndarray, "tokens ..."]] = field(default_factory=dict)
    """Further arrays about each token of the prompt and then of the answers, such as a teacher's scores."""
    record: Record | None = None
    """Kept by an objective that reads the other fields later."""
    images: tuple[ImageInfo, ...] = ()
    cuts: tuple[Cut, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.trained)

    @property
    def trained_by_answer(self) -> list[Bool[np.ndarray, " tokens"]]:
        """`trained`, split into each answer's part."""
        return np.split(self.trained, np.cumsum([len(answer) for answer in self.answers], dtype=int))[:-1]

    @property
    def tiles(self) -> int:
        """How many tiles its images have in all."""
        return sum(image.tiles for image in self.images)


def check_vocabulary(example: Example, record: Record, vocabulary: int) -> None:
    """Refuses an example with a token that the model has no embedding for.

    Args:
        example: The tokens.
        record: Their record, which the error names.
        vocabulary: The rows of the model's embedding.
    """
    # JAX would silently look up the last row of the embedding.
    if (largest := np.concatenate([example.prompt, *example.answers]).max(initial=0)) >= vocabulary:
        raise UserError(
            f"{record.place}: the tokenizer gives token {largest}, but the model has only {vocabulary}. "
            "Use the model's own tokenizer, or for a decoder set model.resize_token_embeddings=true."
        )
