"""Which examples are held out, and how they are drawn. All of it follows from the seed, the same on every host."""

import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxrl.errors import UserError

_MOST_REPEATS = 1000


def key_of(contents: bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(contents, digest_size=8).digest(), "little")


def _ranks(keys: UInt64[np.ndarray, " keys"], seed: int) -> UInt64[np.ndarray, " keys"]:
    """A random number for each key that depends on no other key, nor on NumPy's generators, which may change."""
    salt = seed.to_bytes(8, "little")
    return np.fromiter((key_of(salt + int(key).to_bytes(8, "little")) for key in keys), np.uint64, len(keys))


def shuffle_groups(groups: Int[np.ndarray, " examples"], seed: int) -> Int[np.ndarray, " examples"]:
    """Shuffles groups of examples, each as a whole.

    Args:
        groups: Each example's group, numbered from 0.
        seed: What the order follows from.

    Returns:
        The indices of the examples in their new order.
    """
    return np.argsort(_ranks(np.arange(groups.max() + 1, dtype=np.uint64), seed)[groups], kind="stable")


def hold_out(prompts: UInt64[np.ndarray, " examples"], fraction: float, seed: int) -> Bool[np.ndarray, " examples"]:
    """Whole groups of examples with equal prompts, as near to `fraction` of all as they come. Neither side is empty."""
    keys, groups, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    if len(keys) < 2:
        raise UserError("data.eval_fraction cannot divide records that all have one prompt. Set data.eval instead.")
    order = np.argsort(_ranks(keys, seed), kind="stable")
    count = 1 + np.abs(np.cumsum(sizes[order])[:-1] - fraction * len(prompts)).argmin()
    return np.isin(groups, order[:count])


def hold_out_end(sizes: Int[np.ndarray, " examples"], fraction: float) -> Bool[np.ndarray, " examples"]:
    """The last examples, with about `fraction` of the tokens, so that running text stays in one piece."""
    if len(sizes) < 2:
        raise UserError(
            "data.eval_fraction cannot divide a single record. Break the text into lines, or set data.eval."
        )
    start = 1 + np.abs(np.cumsum(sizes)[:-1] - (1 - fraction) * sizes.sum()).argmin()
    return np.arange(len(sizes)) >= start


def mix(
    parts: Sequence[Int[np.ndarray, " examples"]], weights: Sequence[float], seed: int | None
) -> tuple[Int[np.ndarray, " drawn"], list[int]]:
    """An epoch in which each part has its share and no example is left out, and how many each part gives to it.

    Parts that are too small for their share are repeated, and are spread evenly over the epoch. With no seed,
    as for running text, they follow each other, and each keeps its order.
    """
    scale = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
    counts = [round(scale * weight) for weight in weights]
    drawn = []
    for part, count in zip(parts, counts, strict=True):
        repeats, rest = divmod(count, len(part))
        if repeats > _MOST_REPEATS:
            raise UserError(
                f"data.train: these weights would repeat a source of {len(part)} examples {repeats} times in an "
                "epoch. Lower its weight, or take less of the larger sources."
            )
        once_more = np.arange(rest) if seed is None else np.argsort(_ranks(part.astype(np.uint64), seed))[:rest]
        drawn += [np.tile(part, repeats), part[np.sort(once_more)]]
    if seed is None:
        return np.concatenate(drawn), counts
    progress = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.concatenate(drawn)[np.argsort(progress, kind="stable")], counts
