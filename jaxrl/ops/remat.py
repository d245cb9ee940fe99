"""Rematerialisation: what a layer keeps for the backward pass."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

F = TypeVar("F", bound=Callable[..., Any])
Remat = Literal["none", "elementwise", "keep_attention", "full"]
"""From the most memory to the least."""

_KEPT: dict[Remat, tuple[str, ...]] = {
    "elementwise": ("projection", "attention"),
    "keep_attention": ("attention",),
    "full": (),
}


def save_for_backward(x: Array) -> Array:
    """Marks what `remat="elementwise"` keeps for the backward pass: the results of projections."""
    return checkpoint_name(x, "projection")


def save_attention(x: Array) -> Array:
    """Marks a result of attention, which `remat="keep_attention"` keeps too, so that it is not computed again."""
    return checkpoint_name(x, "attention")


def save_routing(experts: Array) -> Array:
    """Marks a router's choices, which are always kept: computed again, a near tie could fall the other way."""
    return checkpoint_name(experts, "routing")


def rematerialised(apply_layer: F, remat: Remat) -> F:
    """`apply_layer`, the body of a scan, keeping only what `remat` allows for the backward pass."""
    if remat == "none":
        return apply_layer
    kept = jax.checkpoint_policies.save_only_these_names("routing", *_KEPT[remat])
    return jax.checkpoint(apply_layer, policy=kept, prevent_cse=False)  # type: ignore[return-value]
