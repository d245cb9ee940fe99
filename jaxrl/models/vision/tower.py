"""The vision transformer of SigLIP and CLIP, which takes each tile alone."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float

from jaxrl.collate.rows import ImageInputs
from jaxrl.devices.sharding import constrain, shard_count
from jaxrl.models import layers
from jaxrl.models.configs import implemented
from jaxrl.models.decoder.attention import attend_rows
from jaxrl.models.decoder.context import KeyValues
from jaxrl.models.decoder.families.base import Config
from jaxrl.models.layers import LayerNorm, Linear, gathered, project
from jaxrl.models.naming import Naming
from jaxrl.ops.attention.attention import LENGTH_MULTIPLES, Kernel
from jaxrl.ops.remat import Remat, rematerialised, save_attention, save_for_backward

Patches = Float[Array, "rows patches width"]

ACTIVATIONS = layers.ACTIVATIONS | {"quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x)}
_MANY_PATCHES = 2048
"""From this many on, a head's scores no longer fit a TPU's fast memory."""


@dataclass(frozen=True)
class TowerSpec:
    """A vision transformer, up to the layer whose output is used."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    tile_size: int
    patch_size: int
    norm_epsilon: float
    activation: str
    is_clip: bool
    """CLIP has a class token and a norm before the layers. SigLIP has neither."""
    final_norm: bool

    @classmethod
    def read(cls, config: Config, layers: int, *, is_clip: bool, final_norm: bool) -> Self:
        """The first `layers` of the tower that a `vision_config` describes."""
        implemented("vision_config.num_channels", config.num_channels, [3])
        return cls(
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            layers=layers,
            heads=config.num_attention_heads,
            tile_size=config.image_size,
            patch_size=config.patch_size,
            norm_epsilon=config.layer_norm_eps,
            activation=implemented("vision_config.hidden_act", config.hidden_act, ACTIVATIONS),
            is_clip=is_clip,
            final_norm=final_norm,
        )

    @property
    def side(self) -> int:
        """Patches along the edge of a tile."""
        return self.tile_size // self.patch_size

    @property
    def positions(self) -> int:
        return self.side**2 + self.is_clip

    @property
    def tile_flops(self) -> int:
        per_patch = self.width * (4 * self.width + 2 * self.mlp_width + 2 * self.positions)
        return 2 * self.positions * (self.layers * per_patch + 3 * self.patch_size**2 * self.width)


def tower_naming(prefix: str) -> Naming:
    """The names of a `Tower`'s weights, which start with `prefix`."""
    return Naming(
        rules=(
            (r"^vision\.layers\.", "vision.encoder.layers."),
            (r"\.patch_(weight|bias)$", r".patch_embedding.\1"),
            (r"\.positions$", ".position_embedding.weight"),
            (r"\.pre_layernorm\.", ".pre_layrnorm."),
            (r"^vision\.", prefix),
        )
    )


class PatchEmbedding(nnx.Module):
    """Projects each patch of a tile, and adds its position's embedding."""

    def __init__(self, spec: TowerSpec) -> None:
        shape = spec.width, 3, spec.patch_size, spec.patch_size
        self.patch_weight = nnx.Param(jnp.zeros(shape), axes=("embed", None, None, None))
        self.patch_bias = None if spec.is_clip else nnx.Param(jnp.zeros(spec.width), axes=(None,), start="zeros")
        self.class_embedding = nnx.Param(jnp.zeros(spec.width), axes=(None,)) if spec.is_clip else None
        self.positions = nnx.Param(jnp.zeros((spec.positions, spec.width)), axes=(None, "embed"))
        self.side, self.size = spec.side, spec.patch_size

    def __call__(self, pixels: Float[Array, "rows tiles 3 side side"]) -> Float[Array, "rows tiles patches width"]:
        # A convolution whose stride is its size is one matrix product over the patches.
        side, size, batch = self.side, self.size, pixels.shape[:2]
        patches = pixels[..., : side * size, : side * size].reshape(*batch, 3, side, size, side, size)
        patches = patches.transpose(0, 1, 3, 5, 2, 4, 6).reshape(-1, 3 * size**2)
        x = project(patches, self.patch_weight[...].reshape(-1, 3 * size**2)).reshape(*batch, side**2, -1)
        if self.patch_bias is not None:
            x += self.patch_bias[...]
        if self.class_embedding is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_embedding[...], x[:, :, :1].shape), x], axis=2)
        return x + self.positions[...]


class Attention(nnx.Module):
    """Multi-head attention among the patches of one tile."""

    def __init__(self, spec: TowerSpec) -> None:
        self.q_proj = Linear(spec.width, spec.width, ("heads", "embed"), bias=True)
        self.k_proj = Linear(spec.width, spec.width, ("heads", "embed"), bias=True)
        self.v_proj = Linear(spec.width, spec.width, ("heads", "embed"), bias=True)
        self.out_proj = Linear(spec.width, spec.width, ("embed", "heads"), bias=True)
        self.heads = spec.heads

    def __call__(self, x: Patches, kernel: Kernel) -> Patches:
        if kernel != "xla" and x.shape[1] >= _MANY_PATCHES and x.shape[1] % LENGTH_MULTIPLES[kernel] == 0:
            return self.out_proj(self._blockwise(x, kernel).reshape(x.shape))
        # One head at a time on each device: its scores stay in the cache, which halves the time on a CPU.
        mesh = jax.sharding.get_abstract_mesh()
        together = 1 if mesh.empty else math.gcd(self.heads, shard_count(mesh, "heads"))

        def by_head(linear: Linear) -> Float[Array, "turns rows together patches dim"]:
            heads = linear(x).reshape(*x.shape[:2], together, self.heads // together, -1).transpose(3, 0, 2, 1, 4)
            return save_for_backward(constrain(heads, None, "batch", "heads", None, None))

        mixed = lax.map(
            jax.checkpoint(_attend, prevent_cse=False), tuple(map(by_head, (self.q_proj, self.k_proj, self.v_proj)))
        )
        return self.out_proj(save_attention(mixed.transpose(1, 3, 2, 0, 4).reshape(x.shape)))

    def _blockwise(self, x: Patches, kernel: Kernel) -> layers.Heads:
        q, k, v = (
            linear(x).reshape(*x.shape[:2], self.heads, -1) for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        zeros = jnp.zeros(x.shape[:2], int)
        return attend_rows(q * q.shape[-1] ** -0.5, KeyValues(k, v), zeros + x.shape[1], zeros, kernel, since=zeros)


def _attend(heads: tuple[Array, ...]) -> Float[Array, "rows heads patches dim"]:
    q, k, v = heads
    scores = jnp.einsum("rhqd,rhkd->rhqk", q * q.shape[-1] ** -0.5, k, preferred_element_type=jnp.float32)
    return jnp.einsum("rhqk,rhkd->rhqd", jax.nn.softmax(scores).astype(v.dtype), v)


class MLP(nnx.Module):
    """The feed-forward block."""

    def __init__(self, spec: TowerSpec) -> None:
        self.fc1 = Linear(spec.width, spec.mlp_width, ("mlp", "embed"), bias=True)
        self.fc2 = Linear(spec.mlp_width, spec.width, ("embed", "mlp"), bias=True)
        self.activation = spec.activation

    def __call__(self, x: Patches) -> Patches:
        return self.fc2(ACTIVATIONS[self.activation](save_for_backward(constrain(self.fc1(x), "batch", None, "mlp"))))


class TowerLayer(nnx.Module):
    """Attention and then an MLP, each behind a norm."""

    def __init__(self, spec: TowerSpec) -> None:
        self.layer_norm1 = LayerNorm(spec.width, spec.norm_epsilon)
        self.self_attn = Attention(spec)
        self.layer_norm2 = LayerNorm(spec.width, spec.norm_epsilon)
        self.mlp = MLP(spec)

    def __call__(self, x: Patches, kernel: Kernel) -> Patches:
        x = save_for_backward(constrain(x + self.self_attn(self.layer_norm1(x), kernel), "batch", None, None))
        return constrain(x + self.mlp(self.layer_norm2(x)), "batch", None, None)


class Tower(nnx.Module):
    """CLIP's or SigLIP's vision transformer."""

    def __init__(self, spec: TowerSpec) -> None:
        self.embeddings = PatchEmbedding(spec)
        self.pre_layernorm = LayerNorm(spec.width, spec.norm_epsilon) if spec.is_clip else None
        self.layers = jax.vmap(lambda: TowerLayer(spec), axis_size=spec.layers)()
        self.post_layernorm = LayerNorm(spec.width, spec.norm_epsilon) if spec.final_norm else None

    def __call__(
        self, images: ImageInputs, dtype: DTypeLike, remat: Remat, kernel: Kernel
    ) -> Float[Array, "rows tiles patches width"]:
        """Tiles go through each layer one after another, and a place that no row has filled is skipped."""
        assert images.pixels is not None
        live = jnp.arange(images.pixels.shape[1]) < images.filled.max()

        def apply_to_tile(layer: TowerLayer, tile: Patches, is_live: Bool[Array, ""]) -> Patches:
            return lax.cond(is_live, lambda layer, tile: layer(tile, kernel), lambda _, tile: tile, layer, tile)

        def apply_layer(x: Float[Array, "tiles rows patches width"], layer: TowerLayer) -> tuple[Array, None]:
            layer = gathered(layer, dtype)
            return lax.map(lambda pair: rematerialised(apply_to_tile, remat)(layer, *pair), (x, live)), None

        x = gathered(self.embeddings, dtype)(images.pixels.astype(dtype))
        x = gathered(self.pre_layernorm, dtype)(x) if self.pre_layernorm else x
        x, _ = lax.scan(apply_layer, constrain(x.swapaxes(0, 1), None, "batch", None, None), self.layers)
        x = gathered(self.post_layernorm, dtype)(x) if self.post_layernorm else x
        return constrain(x.swapaxes(0, 1), "batch", None, None, None)
