"""Chosen and rejected answers as one batch, for one forward pass."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxrl.collate.padding import pad_to_length
from jaxrl.losses.likelihood import sequence_logps
from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.masking import IGNORE

_SIDES = ("chosen_", "rejected_")


class PairLogps(NamedTuple):
    """Each answer's summed log-probability, and the number of tokens in that sum."""

    chosen_logps: Float[Array, " batch"]
    rejected_logps: Float[Array, " batch"]
    chosen_lengths: Int[Array, " batch"]
    rejected_lengths: Int[Array, " batch"]


@accepts_explicit_sharding
def concatenated_inputs(
    batch: Mapping[str, Array], *, max_length: int | None = None, pad_token_id: int = 0
) -> dict[str, Array]:
    """Stacks each `chosen_X` on its `rejected_X`, for one forward pass over both.

    Args:
        batch: Arrays with one row for each pair. Pairs of shape `[B, T]` are padded on the right: `*labels` with -100,
            `*input_ids` with `pad_token_id`, and all others with 0. Other pairs are stacked as they are.
        max_length: The length to pad to; by default the longest.
        pad_token_id: The token that pads `*input_ids`.

    Returns:
        Each pair as `concatenated_X`, with 2B rows, chosen first. An unpaired array, such as `pixel_values`, keeps its
        key and is repeated to match.

    >>> batch = {"chosen_labels": jnp.array([[5, 6]]), "rejected_labels": jnp.array([[7]]), "image": jnp.array([9])}
    >>> {key: value.tolist() for key, value in concatenated_inputs(batch).items()}
    {'image': [9, 9], 'concatenated_labels': [[5, 6], [7, -100]]}
    """
    pairs = _find_pairs(batch)
    widths = {key: batch[key].shape[1] for key in batch if key.startswith(_SIDES) and batch[key].ndim == 2}
    length = max(widths.values(), default=0) if max_length is None else max_length
    for key, width in widths.items():
        if width > length:
            raise ValueError(f"{key} has {width} tokens, but max_length is {length}. Raise it, or truncate first.")

    stacked = {key: jnp.concatenate([x, x]) for key, x in batch.items() if not key.startswith(_SIDES)}
    for name, pair in pairs.items():
        if pair[0].ndim == 2:
            pair = [pad_to_length(x, length, _pad_value(name, pad_token_id)) for x in pair]
        stacked[f"concatenated_{name}"] = jnp.concatenate(pair)
    return stacked


def concatenated_forward(
    apply_fn: Callable[..., Float[Array, "rows time vocab"]], params: object, batch: Mapping[str, Array]
) -> PairLogps:
    """Scores both answers of each pair with one call of any decoder.

    Args:
        apply_fn: Gives logits, as `apply_fn(params, input_ids, attention_mask, **other_arrays)`. The other arrays are
            the rest of `concatenated_inputs(batch)`, without their prefix.
        params: Passed to `apply_fn` as it is.
        batch: Holds `chosen_` and `rejected_` `input_ids`, `attention_mask` and `labels` (-100 on the prompt). Keys
            that start with `ref_` are left out.

    Returns:
        `chosen_logps`, `rejected_logps`, `chosen_lengths` and `rejected_lengths`: each answer's summed log-probability,
        and the number of tokens in that sum.
    """
    needed = [side + name for side in _SIDES for name in ("input_ids", "attention_mask", "labels")]
    if missing := [key for key in needed if key not in batch]:
        raise ValueError(f"The batch lacks {', '.join(missing)}. It has {', '.join(batch)}.")
    stacked = concatenated_inputs({key: x for key, x in batch.items() if not key.startswith("ref_")})
    inputs = {key.removeprefix("concatenated_"): x for key, x in stacked.items()}
    if len(inputs) < len(stacked):
        clash = next(key for key in stacked if f"concatenated_{key}" in stacked)
        raise ValueError(f"The batch has both {clash} and chosen_{clash}, and the model can take only one of them.")
    input_ids, attention_mask, labels = (inputs.pop(name) for name in ("input_ids", "attention_mask", "labels"))
    return _split_scores(apply_fn(params, input_ids, attention_mask, **inputs), labels, attention_mask)


@accepts_explicit_sharding
def _split_scores(
    logits: Float[Array, "rows time vocab"], labels: Int[Array, "rows time"], attention_mask: Shaped[Array, "rows time"]
) -> PairLogps:
    # Padding is never scored, and neither is a row's first real token, which only padding precedes.
    real = attention_mask != 0
    labels = jnp.where(real & (jnp.cumsum(real, axis=1) > 1), labels, IGNORE)
    return PairLogps(*jnp.split(sequence_logps(logits, labels), 2), *jnp.split((labels != IGNORE).sum(1), 2))


def _pad_value(name: str, pad_token_id: int) -> int:
    if name.endswith("labels"):
        return IGNORE
    return pad_token_id if name.endswith("input_ids") else 0


def _find_pairs(batch: Mapping[str, Array]) -> dict[str, list[Array]]:
    """`{X: [chosen_X, rejected_X]}`, after checking that everything can be stacked."""
    pairs = {}
    for name in dict.fromkeys(key.split("_", 1)[1] for key in batch if key.startswith(_SIDES)):
        if lacking := [side + name for side in _SIDES if side + name not in batch]:
            raise ValueError(f"The batch lacks {lacking[0]}: every chosen_ key needs a rejected_ one, and the reverse.")
        chosen, rejected = pairs[name] = [batch[side + name] for side in _SIDES]
        if chosen.shape != rejected.shape and not chosen.ndim == rejected.ndim == 2:
            raise ValueError(
                f"chosen_{name} {chosen.shape} and rejected_{name} {rejected.shape} differ in shape. "
                "Only [batch, time] arrays are padded, so give these one shape."
            )
    if not pairs:
        raise ValueError(f"The batch has no chosen_ and rejected_ keys. It has {', '.join(batch) or 'no keys'}.")
    rows = {key: jnp.shape(x)[:1] for key, x in batch.items()}
    if len(set(rows.values())) > 1:
        raise ValueError(f"Every array needs one row per pair, but the first axes are {rows}.")
    return pairs
