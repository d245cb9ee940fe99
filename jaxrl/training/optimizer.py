"""The optimiser and its learning-rate schedule, with the conventions of transformers' `Trainer`."""

import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from pydantic import Field, PositiveInt, model_validator

from jaxrl.errors import UserError
from jaxrl.models.base import Params
from jaxrl.settings import Section

MOST_STEPS = 2**31 - 1
"""Compiled programs count in int32."""


class OptimizerConfig(Section):
    name: Literal["adamw", "adafactor"] = "adamw"
    """`adafactor` keeps almost no state, where `adamw` keeps two copies of the model."""
    learning_rate: float | None = Field(None, ge=0)
    """The peak rate. By default 1e-6 for DPO, KTO, GRPO and distill, 2e-5 for SFT, 5e-5 for seq2seq, and 1e-4 for
    reward and plm."""
    schedule: Literal["constant", "linear", "cosine", "warmup_stable_decay"] = "constant"
    """What follows the warm-up. `warmup_stable_decay` holds the peak, and falls as a cosine at the end of the run."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises from 0."""
    warmup_ratio: float = Field(0.0, ge=0, lt=1)
    """The same as a share of the run's steps, rounded up."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The share of the peak to which the rate falls. `warmup_stable_decay` also starts from there."""
    decay_steps: PositiveInt | None = None
    """Steps over which `warmup_stable_decay` falls; by default a tenth of the run, rounded up."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled decay. It spares biases and norms."""
    max_grad_norm: float | None = Field(1.0, ge=0)
    """The gradient is clipped to this global norm; 0 or `null` turns that off."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of AdamW's first moment."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of AdamW's second moment."""
    adam_epsilon: float = Field(1e-8, ge=1e-37)
    """Added to AdamW's denominator."""

    def warmup_in(self, steps: int) -> int:
        """The steps of the warm-up in a run of that many."""
        return self.warmup_steps or math.ceil(steps * self.warmup_ratio)

    def decay_in(self, steps: int) -> int:
        """The steps over which the rate falls, at the end of a run of that many."""
        remaining = max(steps - self.warmup_in(steps), 1)
        if self.schedule != "warmup_stable_decay":
            return 0 if self.schedule == "constant" else remaining
        return self.decay_steps or min(math.ceil(steps / 10), remaining)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set. Set one of them to 0.")
        is_read = {"min_lr_ratio": self.schedule != "constant", "decay_steps": self.schedule == "warmup_stable_decay"}
        self.refuse_unread(is_read, f"the schedule {self.schedule}")
        self.refuse_unread(dict.fromkeys(["adam_beta1", "adam_beta2", "adam_epsilon"], self.name == "adamw"), self.name)
        return self


def make_schedule(config: OptimizerConfig, peak: float, steps: int) -> optax.Schedule:
    """The rate as a function of the number of finished steps."""
    if steps > MOST_STEPS:
        raise UserError(f"train.epochs makes {steps:,} steps, but a run can have {MOST_STEPS:,} at most. Lower it.")
    warmup, decay, lowest = config.warmup_in(steps), config.decay_in(steps), peak * config.min_lr_ratio
    first = 0.0
    if config.schedule == "constant":
        after = optax.constant_schedule(peak)
    elif config.schedule == "linear":
        after = optax.linear_schedule(peak, lowest, decay)
    else:
        after = optax.cosine_decay_schedule(peak, decay, config.min_lr_ratio)
    if config.schedule == "warmup_stable_decay":
        first = lowest
        after = optax.join_schedules([optax.constant_schedule(peak), after], [max(steps - warmup - decay, 0)])
    return optax.join_schedules([optax.linear_schedule(first, peak, warmup), after], [warmup]) if warmup else after


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """Gives the direction of a step. The caller scales it by the rate, so the schedule has no state to save."""
    if config.name == "adamw":
        scale = optax.scale_by_adam(config.adam_beta1, config.adam_beta2, config.adam_epsilon)
    else:
        scale = optax.chain(optax.scale_by_factored_rms(), optax.stateless(lambda updates, _: _clip_rms(updates)))
    clip = _clip_by_norm(config.max_grad_norm) if config.max_grad_norm else optax.identity()
    decay = optax.add_decayed_weights(config.weight_decay, mask=_are_matrices)
    return optax.chain(clip, scale, decay if config.weight_decay else optax.identity())


def _clip_by_norm(limit: float) -> optax.GradientTransformation:
    """Optax's own divides each gradient, and XLA then stores the quotients. A product it fuses into the update."""
    return optax.stateless(lambda grads, _: optax.tree.scale(limit / jnp.maximum(optax.tree.norm(grads), limit), grads))


def _own_axes(path: jax.tree_util.KeyPath, weight: Array) -> tuple[int, ...]:
    """A weight's axes without the one along which layers are stacked."""
    return tuple(range(jax.tree_util.DictKey("layers") in path, weight.ndim))


def _are_matrices(params: Params) -> Params:
    def is_matrix(path: jax.tree_util.KeyPath, weight: Array) -> bool:
        return len(_own_axes(path, weight)) > 1 and "bias" not in jax.tree_util.keystr(path)

    return jax.tree.map_with_path(is_matrix, params)


def _clip_rms(updates: Params) -> Params:
    """Adafactor's update clipping (Shazeer and Stern 2018), for each layer's weight on its own."""

    def clip(path: jax.tree_util.KeyPath, update: Array) -> Array:
        return update / jnp.maximum(1.0, jnp.sqrt(jnp.square(update).mean(_own_axes(path, update), keepdims=True)))

    return jax.tree.map_with_path(clip, updates)
