"""The score head of a reward model that starts as a language model."""

from dataclasses import dataclass

import numpy as np

from jaxrl.hub.weights.tensor_format import Readable


@dataclass(frozen=True)
class NewHead(Readable):
    """A tensor that no file holds. It is drawn from a normal distribution, as transformers draws it."""

    seed: int
    deviation: float

    def read_rows(self, rows: range) -> np.ndarray:
        # RandomState's stream is frozen, so every host and every version of NumPy draws the same.
        whole = np.random.RandomState(self.seed).normal(0.0, self.deviation, self.shape)
        return whole[rows.start : rows.stop].astype(np.float32)
