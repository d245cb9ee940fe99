"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: images at their own resolution, and positions with three axes."""

import functools
import math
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
from jaxrl.models.decoder.families import read_text_config
from jaxrl.models.decoder.families.base import Config, positive
from jaxrl.models.decoder.rope import Rotation, rotate
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.layers import ACTIVATIONS, Heads, LayerNorm, Linear, RMSNorm, gathered, project
from jaxrl.models.naming import Naming
from jaxrl.models.vision.packed import PackedPatches, Patches, Spans
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import ImageTokens, MarkedTiler, Tiler, Tiles, UnfitImage
from jaxrl.ops.attention.attention import Kernel
from jaxrl.ops.remat import Remat, save_for_backward

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EPSILON = 1e-6
_SHRINKING = 0.9
"""Each tiling has at most this share of the last one's pixels."""
_LONGEST_RATIO = 200


@dataclass(frozen=True)
class QwenVision(VisionSpec):
    markers: tuple[int, int]
    width: int
    mlp_width: int
    layers: int
    heads: int
    activation: str
    patch_size: int
    frames: int
    """A patch spans this many frames of a video, and an image fills them all."""
    merged: int
    rope_theta: float
    position_side: int = 0
    """Of Qwen3's grid of learnt positions, which is stretched over each image."""
    taps: tuple[int, ...] = ()
    """Qwen3's layers whose outputs are also added to the decoder's first layers."""
    window: int = 0
    """Qwen2.5's, in tiles."""
    full_layers: tuple[int, ...] = ()
    """Those that have no window."""

    @property
    def is_older(self) -> bool:
        """Qwen2.5 has RMS norms and a gated MLP."""
        return bool(self.window)

    @property
    def tile_size(self) -> int:
        return self.merged * self.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return 1

    @property
    def features(self) -> tuple[int, int]:
        return (1 + len(self.taps)) * self.merged**2, self.width

    def norm(self, width: int) -> RMSNorm | LayerNorm:
        return (RMSNorm if self.is_older else LayerNorm)(width, _EPSILON)

    def build_tower(self) -> nnx.Module:
        return QwenTower(self)

    def build_connector(self, width: int) -> nnx.Module:
        return Mergers(self, width)

    def naming(self) -> Naming:
        rules = (
            (r"^vision\.embeddings\.positions$", "vision.pos_embed.weight"),
            (r"^vision\.embeddings\.", "vision.patch_embed.proj."),
            (r"^(vision\.layers\.\d+)\.(qkv|proj)\.", r"\1.attn.\2."),
            (r"^(vision\.layers\.\d+)\.(\w+_proj|linear_fc\d)\.", r"\1.mlp.\2."),
            (r"^vision\.layers\.", "vision.blocks."),
            (r"^connector\.layers\.", "connector.deepstack_merger_list."),
            (r"^(vision|connector)\.", "model.visual."),
        )
        if not self.is_older:
            # An adapter that was trained on the decoder alone has its names.
            older = ((r"^model\.(?=layers|embed_tokens|norm)", "model.language_model."),)
            return Naming(rules, older, exports_fused=True, transposed=r"\.experts\.(gate_up|down)_proj$")
        merger = {"norm": "ln_q", "linear_fc1": "mlp.0", "linear_fc2": "mlp.2"}
        return Naming(
            rules + tuple((rf"\.merger\.{ours}\.", f".merger.{theirs}.") for ours, theirs in merger.items()),
            older=((r"^model\.(?!language_model|visual)", "model.language_model."), (r"^visual\.", "model.visual.")),
            exported=((r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model.")),
        )

    def tiler(self, processor: Any, tokenizer: "PreTrainedTokenizerBase") -> Tiler:
        return QwenTiler(processor, tokenizer, self)

    def flops(self, tiles: int, pairs: int) -> int:
        patches, full = self.merged**2, len(self.full_layers) if self.window else self.layers
        per_patch = self.layers * (4 * self.width + (2 + self.is_older) * self.mlp_width) + 3 * self.patch_size**2
        attended = full * pairs + (self.layers - full) * min(pairs, tiles * self.window**2)
        return 2 * self.width * patches * (tiles * per_patch + 2 * patches * attended)


class PatchEmbedding(nnx.Module):
    """Projects each patch, and adds the learnt position where it lies in its image."""

    def __init__(self, spec: QwenVision) -> None:
        shape = spec.width, 3, spec.frames, spec.patch_size, spec.patch_size
        self.weight = nnx.Param(jnp.zeros(shape), axes=("embed", None, None, None, None))
        if spec.position_side:
            self.bias = nnx.Param(jnp.zeros(spec.width), axes=(None,), start="zeros")
            self.positions = nnx.Param(jnp.zeros((spec.position_side**2, spec.width)), axes=(None, "embed"))
        self.side = spec.position_side

    def __call__(
        self,
        pixels: Float[Array, "rows patches 3 size size"],
        places: Int[Array, "rows patches 2"],
        sizes: Int[Array, "rows patches 2"],
    ) -> Patches:
        weight = jax.lax.collapse(self.weight[...].sum(2), 1)
        x = project(pixels.reshape(-1, weight.shape[1]), weight).reshape(*places.shape[:2], -1)
        if not self.side:
            return x
        # Bilinear interpolation as a product, since the gradient of a gather is a scatter.
        at = places * (self.side - 1) / jnp.maximum(sizes - 1, 1)
        along_rows, along_columns = jnp.unstack(
            jnp.maximum(1 - jnp.abs(at[..., None] - jnp.arange(self.side)), 0), axis=2
        )
        shares = jax.lax.collapse(along_rows[..., None] * along_columns[..., None, :], 2)
        return x + self.bias[...] + shares.astype(x.dtype) @ self.positions[...]


class TowerLayer(nnx.Module):
    """A `PackedLayer`."""

    def __init__(self, spec: QwenVision) -> None:
        self.norm1, self.norm2 = spec.norm(spec.width), spec.norm(spec.width)
        self.qkv = Linear(spec.width, 3 * spec.width, ("heads", "embed"), bias=True)
        self.proj = Linear(spec.width, spec.width, ("embed", "heads"), bias=True)
        up = functools.partial(Linear, spec.width, spec.mlp_width, ("mlp", "embed"), bias=True)
        down = Linear(spec.mlp_width, spec.width, ("embed", "mlp"), bias=True)
        if spec.is_older:
            self.gate_proj, self.up_proj, self.down_proj = up(), up(), down
        else:
            self.linear_fc1, self.linear_fc2 = up(), down
        self.spec = spec

    def project(self, x: Patches, rope: Rotation) -> tuple[Heads, KeyValues]:
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.spec.heads, -1)
        q, k, v = (
            save_for_backward(constrain(each, "batch", None, "heads", None)) for each in jnp.unstack(qkv, axis=2)
        )
        return rotate(q, rope, q.shape[-1] ** -0.5), KeyValues(rotate(k, rope), v)

    def finish(self, x: Patches, mixed: Heads) -> Patches:
        x = save_for_backward(constrain(x + self.proj(mixed.reshape(x.shape)), "batch", None, None))
        normed, activation = self.norm2(x), ACTIVATIONS[self.spec.activation]

        def widened(linear: Linear) -> Array:
            return save_for_backward(constrain(linear(normed), "batch", None, "mlp"))

        if self.spec.is_older:
            return x + self.down_proj(activation(widened(self.gate_proj)) * widened(self.up_proj))
        return x + self.linear_fc2(activation(widened(self.linear_fc1)))


class QwenTower(nnx.Module):
    """A vision transformer with rotary positions along rows and columns."""

    def __init__(self, spec: QwenVision) -> None:
        self.embeddings = PatchEmbedding(spec)
        self.layers = jax.vmap(lambda: TowerLayer(spec), axis_size=spec.layers)()
        self.spec = spec

    def __call__(
        self, images: ImageInputs, dtype: DTypeLike, remat: Remat, kernel: Kernel
    ) -> Float[Array, "rows tiles patches width"]:
        spec, patches = self.spec, PackedPatches(images, self.spec.merged, kernel)
        inputs = patches.pixels.astype(dtype), patches.places, patches.sizes
        x = patches.map(PatchEmbedding.__call__, gathered(self.embeddings, dtype), *inputs)
        whole, windows = patches.spans(), patches.spans(spec.window)

        def spans_at(layer: Int[Array, ""]) -> Spans:
            is_full = jnp.isin(layer, jnp.array(spec.full_layers, int))
            return jax.tree.map(functools.partial(jnp.where, is_full), whole, windows)

        rope = patches.rotation(spec.width // spec.heads, spec.rope_theta)
        return patches.through_layers(self.layers, x, rope, spans_at, dtype, remat, spec.taps)


class Merger(nnx.Module):
    """A tile's patches side by side, through an MLP. Its norm is over each patch, or over all of them."""

    def __init__(self, spec: QwenVision, width: int, normed: int) -> None:
        joined = spec.merged**2 * spec.width
        self.norm = spec.norm(normed)
        self.linear_fc1 = Linear(joined, joined, ("mlp", "embed"), bias=True)
        self.linear_fc2 = Linear(joined, width, ("embed", "mlp"), bias=True)

    def __call__(self, x: Float[Array, "rows tiles joined"]) -> Float[Array, "rows tiles embed"]:
        normed = self.norm(x.reshape(*x.shape[:2], -1, len(self.norm.weight))).reshape(x.shape)
        return self.linear_fc2(ACTIVATIONS["gelu"](self.linear_fc1(normed)))


class Mergers(nnx.Module):
    """One for the tower's output, and one for each tap."""

    def __init__(self, spec: QwenVision, width: int) -> None:
        self.merger, self.taps = Merger(spec, width, spec.width), len(spec.taps)
        if self.taps:
            self.layers = jax.vmap(lambda: Merger(spec, width, spec.merged**2 * spec.width), axis_size=self.taps)()

    def __call__(self, x: Float[Array, "rows tiles patches width"]) -> Float[Array, "rows tiles 1 embeds"]:
        x = jnp.moveaxis(x.reshape(*x.shape[:2], 1 + self.taps, -1), 2, 0)
        later = jax.lax.map(lambda each: each[0](each[1]), (self.layers, x[1:])) if self.taps else ()
        return jnp.concatenate([self.merger(x[0]), *later], axis=-1)[:, :, None]


class QwenTiler(MarkedTiler):
    """The image keeps its shape, and is scaled to whole tiles within the processor's bounds on its pixels."""

    def __init__(self, processor: Any, tokenizer: "PreTrainedTokenizerBase", spec: QwenVision) -> None:
        super().__init__(processor, tokenizer, spec.image_token, spec.tile_size, spec.markers)
        sizes = {"patch_size": spec.patch_size, "merge_size": spec.merged, "temporal_patch_size": spec.frames}
        self._require_settings(do_resize=True, **sizes)
        for name, key in [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")]:
            if not isinstance(bound := processor.size.get(key), int | float) or not 1 <= bound < math.inf:
                raise UserError(
                    f"The image processor has {name}={bound!r} (its size.{key}), but needs a positive number. "
                    f"Set data.processor_kwargs.{name} to one, such as 262144 for 512 x 512."
                )
        self.spec = spec

    @functools.cached_property
    def tilings(self) -> list[dict[str, Any]]:
        most = self.processor.size["longest_edge"]
        least, bounds = min(self.processor.size["shortest_edge"], most), [most]
        while bounds[-1] > least:
            bounds.append(max(int(_SHRINKING * bounds[-1]), least))
        return [{}, *({"size": {"shortest_edge": least, "longest_edge": bound}} for bound in bounds[1:])]

    @property
    def most_tokens(self) -> int:
        return int(self.processor.size["longest_edge"]) // self.tile_size**2 + len(self.markers)

    def for_tokenizer(self, text: str) -> str:
        # The markers become part of the block, so that a placeholder in a user's own text gets them too.
        return self.collapse_blocks(text)

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if max(width, height) > _LONGEST_RATIO * min(width, height):
            raise UnfitImage(
                f"it is {width} x {height} pixels, but this model takes no side over {_LONGEST_RATIO} times the other. "
                "Pad or crop it."
            )
        size = self.tilings[tiling].get("size", self.processor.size)
        high, wide = smart_resize(height, width, self.tile_size, size["shortest_edge"], size["longest_edge"])
        return self._grid(high // self.tile_size, wide // self.tile_size, self.spec.window)

    def _tiles(self, pixels: Float[np.ndarray, "..."], block: ImageTokens) -> Tiles:
        merged, size = self.spec.merged, self.spec.patch_size
        patches = pixels.reshape(-1, merged, merged, 3, self.spec.frames, size, size)[:, :, :, :, 0]
        tiles = patches.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3, self.tile_size, self.tile_size)
        return tiles[np.argsort(block.sources)]


def read(config: Config) -> tuple[DecoderSpec, VisionSpec]:
    own, decoder = config.vision_config, _decoder(config)
    implemented("vision_config.in_channels", own.in_channels, [3])
    implemented("vision_config.out_hidden_size", own.out_hidden_size, [decoder.width])
    vision = QwenVision(
        image_token=config.image_token_id,
        markers=(config.vision_start_token_id, config.vision_end_token_id),
        width=own.hidden_size,
        mlp_width=own.intermediate_size,
        layers=positive(own, "depth"),
        heads=positive(own, "num_heads"),
        activation=implemented("vision_config.hidden_act", own.hidden_act, ACTIVATIONS),
        patch_size=positive(own, "patch_size"),
        frames=positive(own, "temporal_patch_size"),
        merged=positive(own, "spatial_merge_size"),
        rope_theta=own.rope_parameters["rope_theta"],
    )
    if config.model_type == "qwen2_5_vl":
        if own.window_size < vision.tile_size:
            raise UserError(f"The model's config.json needs a window_size of {vision.tile_size} or more. Correct it.")
        window = own.window_size // vision.tile_size
        return decoder, replace(vision, window=window, full_layers=tuple(own.fullatt_block_indexes))
    taps = tuple(own.deepstack_visual_indexes) if config.model_type.startswith("qwen3_vl") else ()
    implemented("deepstack_visual_indexes", taps, [tuple(layer for layer in range(own.depth) if layer in taps)])
    return decoder, replace(vision, position_side=math.isqrt(positive(own, "num_position_embeddings")), taps=taps)


def _decoder(config: Config) -> DecoderSpec:
    """The text model that it is, with each wave of its rope given to the axis of time, height or width."""
    text_type, usual_sections = _DECODERS[config.model_type]
    settings = config.text_config.to_dict() | {"model_type": text_type, "norm_topk_prob": True}
    rope = settings["rope_parameters"]
    sections = rope.pop("mrope_section", usual_sections)
    rope.pop("mrope_interleaved", None)
    decoder = read_text_config(config, settings, ("image_token_id", "video_token_id"))

    def axes_of(waves: int) -> tuple[int, ...]:
        if config.model_type != "qwen2_5_vl":
            return tuple(wave % 3 if wave < 3 * sections[wave % 3] else 0 for wave in range(waves))
        if sum(sections) != waves:
            raise UserError(f"In the model's config.json, mrope_section must add up to {waves}. Correct it.")
        return tuple(part % 3 for part, count in enumerate(sections) for _ in range(count))

    kinds = tuple(
        kind._replace(rope=kind.rope and kind.rope._replace(axes=axes_of(len(kind.rope.frequencies))))
        for kind in decoder.layer_kinds
    )
    return replace(decoder, layer_kinds=kinds)


# Each family's kind of decoder, and the sections of its rope if the config has none.
_DECODERS = {
    "qwen2_5_vl": ("qwen2", (16, 24, 24)),
    "qwen3_vl": ("qwen3", (24, 20, 20)),
    "qwen3_vl_moe": ("qwen3_moe", (24, 20, 20)),
    "qwen3_5": ("qwen3_5_text", (11, 11, 10)),
    "qwen3_5_moe": ("qwen3_5_moe_text", (11, 11, 10)),
}
FAMILIES = dict.fromkeys(_DECODERS, read)
