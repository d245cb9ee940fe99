"""The sizes and variations of a decoder. `families` reads them from a `config.json`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from jaxtyping import Array, Float

from jaxrl.models.decoder.rope import Rope
from jaxrl.models.naming import Naming


@dataclass(frozen=True)
class AttentionSpec:
    kv_heads: int
    head_dim: int
    keys_are_values: bool = False
    """One projection gives both."""
    source: int | None = None
    """The layer whose keys and values it reads, if it has none of its own. Such layers come last."""


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int

    @property
    def channels(self) -> int:
        """Queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    active: int
    width: int
    renormalised: bool = True
    """Whether the gates of a token's active experts sum to 1."""
    bias: bool = False
    inputs_first: bool = False
    """The matrices are stored as `[experts, inputs, outputs]`."""
    activation: Callable[[Float[Array, "rows two_widths"]], Float[Array, "rows width"]] | None = None
    """By default the decoder's, on the first half, times the second."""


@dataclass(frozen=True)
class Block:
    """A layer's mixer and feed-forward. Layers with equal blocks have weights of the same shapes, and are stacked."""

    mixer: AttentionSpec | DeltaNetSpec
    mlp_width: int | None
    """Of the dense MLP, which beside `experts` is shared by all tokens."""
    experts: ExpertsSpec | None = None

    @property
    def source(self) -> int | None:
        return self.mixer.source if isinstance(self.mixer, AttentionSpec) else None


class LayerKind(NamedTuple):
    """What may differ between a decoder's layers, besides the values of their weights."""

    block: Block
    rope: Rope | None = None
    window: int | None = None
    """How many positions a query sees, its own included."""


class Stack(NamedTuple):
    """The layers that have the same block."""

    name: str
    """Its key under `layers`. Empty if it is the only one, and so is `layers` itself."""
    block: Block
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class DecoderSpec:
    """The sizes and variations of one decoder."""

    vocabulary: int
    width: int
    heads: int
    layer_kinds: tuple[LayerKind, ...]
    max_positions: int
    norm_epsilon: float
    activation: str
    tied: bool
    has_score_head: bool = False
    """Whether it gives one score for each token in place of logits, as a reward model does."""
    dropouts: tuple[str, ...] = ()
    """The keys with which `config.json` asks for dropout or noise. The decoder runs without, and says so."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused_projections: bool = False
    """Queries, keys and values come from one matrix, and so do the MLP's gate and input."""
    qk_norm: Literal["head", "all_heads"] | None = None
    """Over what queries and keys are normalised before they are rotated."""
    value_norm: bool = False
    gated_attention: bool = False
    """The queries' projection also gives a gate for attention's output."""
    sinks: bool = False
    """Each head has a learnt score that joins the softmax and has no value."""
    branch_norms: Literal["before", "after", "both"] = "before"
    """Whether what the mixer and the feed-forward are given is normalised, or what they return."""
    centred_norms: bool = False
    """A norm's scale is one plus its weight."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    output_scale: float = 1.0
    """Of the final hidden states, and so of the logits."""
    query_scale: float | None = None
    """By default, one over the root of `head_dim`."""
    attention_cap: float | None = None
    logit_cap: float | None = None
    layer_embedding_width: int = 0
    """Of a token's further embedding for each layer."""
    router_aux_loss_coef: float = 0.0
    two_way_images: Literal["all", "windowed"] | None = None
    """The layers in which an image's tokens see each other in both directions."""

    modules: Callable[[Any], Any] | None = None
    """A family's own subclass of `Decoder`."""
    prefix: str = "model."
    """Of the names of all tensors but the output head."""
    naming: Naming = field(default_factory=Naming)
    """Where the family's names differ from our paths."""
    never_sampled: tuple[int, ...] = ()

    def with_score_head(self) -> Self:
        """The same decoder as a reward model. Like a tied one, it has no `lm_head`."""
        return replace(self, has_score_head=True, tied=True, output_scale=1.0, logit_cap=None)

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def kv_heads(self) -> int:
        """The most devices over which every attention layer's key heads can be split."""
        mixers = [kind.block.mixer for kind in self.layer_kinds]
        return math.gcd(*(mixer.kv_heads for mixer in mixers if isinstance(mixer, AttentionSpec))) or 1

    @property
    def is_in_multimodal_model(self) -> bool:
        """Whether its files are those of a model with towers, which may not be loaded."""
        return self.prefix != DecoderSpec.prefix

    @property
    def has_position_axes(self) -> bool:
        """Whether an image's tokens have positions in its height and width."""
        return any(kind.rope and kind.rope.axes for kind in self.layer_kinds)

    @property
    def experts(self) -> ExpertsSpec | None:
        """Those of each layer that has any."""
        return next((kind.block.experts for kind in self.layer_kinds if kind.block.experts), None)

    @property
    def expert_layers(self) -> int:
        return sum(kind.block.experts is not None for kind in self.layer_kinds)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        numbers: dict[Block, list[int]] = {}
        for number, kind in enumerate(self.layer_kinds):
            numbers.setdefault(kind.block, []).append(number)
        return tuple(
            Stack(f"like_{own[0]}" if len(numbers) > 1 else "", block, tuple(own)) for block, own in numbers.items()
        )

    def place_of(self, layer: int) -> tuple[Stack, int]:
        """A layer's stack, and its index there."""
        stack = next(stack for stack in self.stacks if layer in stack.numbers)
        return stack, stack.numbers.index(layer)

    @property
    def layer_naming(self) -> Naming:
        """`naming`, after each index in a stack has become the layer's number."""
        rules = [
            (rf"layers\.{index}\.{stack.name}\.", f"layers.{number}.")
            for stack in self.stacks
            for index, number in enumerate(stack.numbers)
            if stack.name
        ]
        return Naming(tuple(rules)).then(self.naming)
