"""Gemma 4 with images: each is scaled to a budget of tokens, and keeps its shape."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, DTypeLike, Float, Int

from jaxrl.collate.rows import ImageInputs
from jaxrl.devices.sharding import constrain
from jaxrl.errors import UserError
from jaxrl.models.configs import implemented
from jaxrl.models.decoder.context import KeyValues
from jaxrl.models.decoder.families import decoder_inside
from jaxrl.models.decoder.families.base import Config, positive
from jaxrl.models.decoder.rope import Rotation, rotate
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.layers import ACTIVATIONS, Heads, Linear, RMSNorm, gathered, unit_rms
from jaxrl.models.naming import Naming
from jaxrl.models.vision.packed import PackedPatches, Patches
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import ImageTokens, MarkedTiler, Tiler, Tiles, UnfitImage
from jaxrl.ops.attention.attention import Kernel
from jaxrl.ops.remat import Remat, save_for_backward

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BUDGETS = (1120, 560, 280, 140, 70)
"""The numbers of tokens for which it was trained."""
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class Gemma4Vision(VisionSpec):
    markers: tuple[int, int]
    pad_token: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    norm_epsilon: float
    rope_theta: float
    patch_size: int
    pooled: int
    """Patches along the edge of a tile."""
    positions: int
    clips: bool
    standardises: bool

    @property
    def tile_size(self) -> int:
        return self.pooled * self.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return 1

    @property
    def features(self) -> tuple[int, int]:
        return 1, self.width

    @property
    def stand_in_token(self) -> int:
        return self.pad_token

    def build_tower(self) -> nnx.Module:
        return Gemma4Tower(self)

    def build_connector(self, width: int) -> nnx.Module:
        return Embedder(self, width)

    def naming(self) -> Naming:
        rules = (
            (r"^(vision\.layers\.\d+)\.([qkvo]_(proj|norm))\.", r"\1.self_attn.\2."),
            (r"^(vision\.layers\.\d+)\.(\w+_proj)\.", r"\1.mlp.\2."),
            (r"^vision\.layers\.", "vision.encoder.layers."),
            (r"^vision\.", "model.vision_tower."),
            (r"^connector\.", "model.embed_vision."),
        )
        return Naming(rules, unused=r"^model\.(audio_tower|embed_audio)\.")

    def tiler(self, processor: Any, tokenizer: "PreTrainedTokenizerBase") -> Tiler:
        return Gemma4Tiler(processor, tokenizer, self)

    def flops(self, tiles: int, pairs: int) -> int:
        patches = self.pooled**2
        per_layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_width
        per_patch = self.width * (self.layers * per_layer + 3 * self.patch_size**2)
        return 2 * patches * (tiles * per_patch + 2 * patches * pairs * self.layers * self.heads * self.head_dim)


def _buffer(shape: tuple[int, ...], start: str) -> nnx.Param:
    """What transformers holds as a buffer. `_fixed` reads it, so that it is never trained."""
    return nnx.Param(jnp.zeros(shape), axes=(None,) * len(shape), start=start)


def _fixed(buffer: nnx.Param) -> Array:
    return jax.lax.stop_gradient(buffer[...])


class ClippedLinear(nnx.Module):
    """A linear layer whose inputs and outputs may have bounds."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str, str], clips: bool) -> None:
        self.linear, self.clips = Linear(inputs, outputs, axes), clips
        for bound in _BOUNDS if clips else ():
            setattr(self, bound, _buffer((), "lowest" if bound.endswith("min") else "highest"))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        if not self.clips:
            return save_for_backward(self.linear(x))
        bounds = [_fixed(getattr(self, bound)) for bound in _BOUNDS]
        return jnp.clip(save_for_backward(self.linear(jnp.clip(x, *bounds[:2]))), *bounds[2:])


class PatchEmbedder(nnx.Module):
    """Projects each patch, and adds the embeddings of its column and its row."""

    def __init__(self, spec: Gemma4Vision) -> None:
        self.input_proj = Linear(3 * spec.patch_size**2, spec.width, ("embed", None))
        self.position_embedding_table = nnx.Param(
            jnp.zeros((2, spec.positions, spec.width)), axes=(None, None, "embed")
        )

    def __call__(
        self, pixels: Float[Array, "rows patches 3 size size"], places: Int[Array, "rows patches 2"]
    ) -> Patches:
        x = self.input_proj(2 * jax.lax.collapse(jnp.moveaxis(pixels, 2, 4), 2) - 1)
        table = self.position_embedding_table[...]
        return x + table[0, places[..., 1]] + table[1, places[..., 0]]


class TowerLayer(nnx.Module):
    """A `PackedLayer`, with a norm on either side of each branch."""

    def __init__(self, spec: Gemma4Vision) -> None:
        linear = functools.partial(ClippedLinear, clips=spec.clips)
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            linear(spec.width, n, ("heads", "embed")) for n in (queries, keys, keys)
        )
        self.o_proj = linear(queries, spec.width, ("embed", "heads"))
        self.gate_proj, self.up_proj = (linear(spec.width, spec.mlp_width, ("mlp", "embed")) for _ in range(2))
        self.down_proj = linear(spec.mlp_width, spec.width, ("embed", "mlp"))
        norm = functools.partial(RMSNorm, epsilon=spec.norm_epsilon)
        self.q_norm, self.k_norm = norm(spec.head_dim), norm(spec.head_dim)
        self.input_layernorm, self.post_attention_layernorm = norm(spec.width), norm(spec.width)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(spec.width), norm(spec.width)
        self.spec = spec

    def project(self, x: Patches, rope: Rotation) -> tuple[Heads, KeyValues]:
        x = self.input_layernorm(x)
        q, k, v = (
            constrain(linear(x).reshape(*x.shape[:2], -1, self.spec.head_dim), "batch", None, "heads", None)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )

        def rotated(x: Heads) -> Heads:
            # Its first half is a rope of the column, and its second of the row. Scores do not depend on the order.
            column_first, column_second, row_first, row_second = jnp.split(x, 4, axis=-1)
            return rotate(jnp.concatenate([row_first, column_first, row_second, column_second], axis=-1), rope)

        values = unit_rms(v, self.spec.norm_epsilon).astype(v.dtype)
        return rotated(self.q_norm(q)), KeyValues(rotated(self.k_norm(k)), values)

    def finish(self, x: Patches, mixed: Heads) -> Patches:
        x += self.post_attention_layernorm(self.o_proj(jax.lax.collapse(mixed, 2)))
        normed = self.pre_feedforward_layernorm(x)
        gate, up = (constrain(linear(normed), "batch", None, "mlp") for linear in (self.gate_proj, self.up_proj))
        return x + self.post_feedforward_layernorm(self.down_proj(ACTIVATIONS[self.spec.activation](gate) * up))


class Gemma4Tower(nnx.Module):
    """A vision transformer whose output is averaged over each tile."""

    def __init__(self, spec: Gemma4Vision) -> None:
        self.patch_embedder = PatchEmbedder(spec)
        self.layers = jax.vmap(lambda: TowerLayer(spec), axis_size=spec.layers)()
        if spec.standardises:
            self.std_bias, self.std_scale = _buffer((spec.width,), "zeros"), _buffer((spec.width,), "ones")
        self.spec = spec

    def __call__(
        self, images: ImageInputs, dtype: DTypeLike, remat: Remat, kernel: Kernel
    ) -> Float[Array, "rows tiles 1 width"]:
        spec, patches = self.spec, PackedPatches(images, self.spec.pooled, kernel)
        x = gathered(self.patch_embedder, dtype)(patches.pixels.astype(dtype), patches.places)
        spans, rope = patches.spans(), patches.rotation(spec.head_dim, spec.rope_theta)
        x = patches.through_layers(self.layers, x, rope, lambda _: spans, dtype, remat)
        pooled = x.mean(2, keepdims=True, dtype=jnp.float32) * spec.width**0.5
        if spec.standardises:
            bias, scale = (_fixed(buffer).astype(dtype) for buffer in (self.std_bias, self.std_scale))
            pooled = (pooled - bias) * scale
        return pooled.astype(dtype)


class Embedder(nnx.Module):
    """A norm without weights, and one matrix."""

    def __init__(self, spec: Gemma4Vision, width: int) -> None:
        self.embedding_projection = Linear(spec.width, width, ("embed", "mlp"))
        self.epsilon = spec.norm_epsilon

    def __call__(self, x: Float[Array, "rows tiles 1 width"]) -> Float[Array, "rows tiles 1 embed"]:
        return self.embedding_projection(unit_rms(x, self.epsilon).astype(x.dtype))


class Gemma4Tiler(MarkedTiler):
    """Each tiling is the next smaller budget."""

    def __init__(self, processor: Any, tokenizer: "PreTrainedTokenizerBase", spec: Gemma4Vision) -> None:
        super().__init__(processor, tokenizer, spec.image_token, spec.tile_size, spec.markers)
        self._require_settings(do_resize=True, patch_size=spec.patch_size, pooling_kernel_size=spec.pooled)
        self.spec = spec

    @property
    def tilings(self) -> list[dict[str, Any]]:
        return [{"max_soft_tokens": budget} for budget in _BUDGETS if budget <= self.processor.max_soft_tokens]

    @property
    def most_tokens(self) -> int:
        return self.processor.max_soft_tokens + len(self.markers)

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        size, pooled = self.spec.patch_size, self.spec.pooled
        patches = self.tilings[tiling]["max_soft_tokens"] * pooled**2
        high, wide = get_aspect_ratio_preserving_size(height, width, size, patches, pooled)
        if max(high, wide) > size * self.spec.positions:
            raise UnfitImage(
                f"at {width} x {height} pixels it is {max(high, wide) // size} patches long, but this model has "
                f"positions for {self.spec.positions}. Pad or crop it."
            )
        return self._grid(high // self.tile_size, wide // self.tile_size)

    def _tiles(self, pixels: Float[np.ndarray, "..."], block: ImageTokens) -> Tiles:
        assert block.places is not None
        size, pooled, (rows, columns) = self.spec.patch_size, self.spec.pooled, block.places[0, 2:]
        patches = pixels[0, : block.tiles * pooled**2].reshape(rows, pooled, columns, pooled, size, size, 3)
        return patches.transpose(0, 2, 6, 1, 4, 3, 5).reshape(-1, 3, self.tile_size, self.tile_size)


def read(config: Config) -> tuple[DecoderSpec, VisionSpec]:
    if (own := config.vision_config) is None:
        raise UserError("The model's config.json has no vision_config, so it cannot take images. Choose another model.")
    vision = Gemma4Vision(
        image_token=config.image_token_id,
        markers=(config.boi_token_id, config.eoi_token_id),
        pad_token=config.text_config.pad_token_id or 0,
        width=own.hidden_size,
        mlp_width=own.intermediate_size,
        layers=positive(own, "num_hidden_layers"),
        heads=positive(own, "num_attention_heads"),
        kv_heads=positive(own, "num_key_value_heads"),
        head_dim=positive(own, "head_dim"),
        activation=implemented("vision_config.hidden_activation", own.hidden_activation, ACTIVATIONS),
        norm_epsilon=own.rms_norm_eps,
        rope_theta=own.rope_parameters["rope_theta"],
        patch_size=positive(own, "patch_size"),
        pooled=positive(own, "pooling_kernel_size"),
        positions=own.position_embedding_size,
        clips=own.use_clipped_linears,
        standardises=own.standardize,
    )
    sees_ahead = config.text_config.use_bidirectional_attention == "vision"
    return replace(decoder_inside(config), two_way_images="windowed" if sees_ahead else None), vision


FAMILIES = {"gemma4": read}
