"""A decoder whose image tokens take their embeddings from a vision tower."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.collate.rows import NEWLINE, TEXT, ImageInputs, map_image_inputs
from jaxrl.devices.sharding import constrain
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.transformer import Decoder, Inserted, build_decoder
from jaxrl.models.layers import Linear, gathered
from jaxrl.models.naming import Naming
from jaxrl.models.vision.names import naming_of
from jaxrl.models.vision.spec import ACTIVATIONS, VisionLanguageSpec, VisionSpec, read_spec
from jaxrl.models.vision.tower import Tower

Features = Float[Array, "rows tiles patches width"]
Embeddings = Float[Array, "rows tiles tokens embed"]
T = TypeVar("T")


class PixelShuffle(nnx.Module):
    """Idefics3's connector: a square of neighbouring patches becomes one token."""

    def __init__(self, spec: VisionSpec, width: int) -> None:
        self.proj = Linear(spec.tower.width * spec.merged**2, width, ("embed", "mlp"))
        self.merged, self.side = spec.merged, spec.tower.side // spec.merged

    def __call__(self, x: Features) -> Embeddings:
        squares = x.reshape(*x.shape[:2], self.side, self.merged, self.side, -1).swapaxes(3, 4)
        return self.proj(squares.reshape(*x.shape[:2], self.side**2, -1))


class Projector(nnx.Module):
    """LLaVA's connector."""

    def __init__(self, spec: VisionSpec, width: int) -> None:
        self.linear_1 = Linear(spec.tower.width, width, ("mlp", "embed"), bias=spec.bias)
        self.linear_2 = Linear(width, width, ("embed", "mlp"), bias=spec.bias)
        self.activation, self.skipped = spec.activation, spec.skipped

    def __call__(self, x: Features) -> Embeddings:
        return self.linear_2(ACTIVATIONS[self.activation](self.linear_1(x[:, :, self.skipped :])))


class Modules(nnx.Module):
    """The vision tower, the connector and the decoder."""

    def __init__(self, spec: VisionLanguageSpec) -> None:
        self.vision = Tower(spec.vision.tower)
        self.connector = (PixelShuffle if spec.vision.family == "idefics3" else Projector)(spec.vision, spec.width)
        self.image_newline = (
            nnx.Param(jnp.zeros(spec.width), axes=(None,)) if spec.vision.family == "llava_next" else None
        )
        self.text = build_decoder(spec)


class VisionLanguageModel(LanguageModel):
    """Idefics3, LLaVA or LLaVA-NeXT."""

    spec: VisionLanguageSpec

    @classmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> VisionLanguageSpec:
        return read_spec(settings)

    def build(self) -> nnx.Module:
        return Modules(self.spec)

    @property
    def naming(self) -> Naming:
        return naming_of(self.spec)

    @property
    def never_sampled(self) -> tuple[int, ...]:
        return (self.spec.vision.image_token,)

    @property
    def tower_is_frozen(self) -> bool:
        return "vision" not in self.split(self.shapes)[0]

    def decoder(self, params: Params) -> Decoder:
        return self.bind(params).text

    def encode_images(self, params: Params, image_inputs: ImageInputs) -> ImageInputs:
        """`image_inputs` with features in place of pixels. Only the tower's weights are read."""
        if image_inputs.pixels is None:
            return image_inputs
        tower = self.bind_part("vision", params)
        return image_inputs._replace(
            pixels=None, features=tower(image_inputs.pixels, image_inputs.filled, self.dtype, self.remat)
        )

    def precompute(self, frozen: Params, rows: T) -> T:
        return map_image_inputs(partial(self.encode_images, frozen), rows) if self.tower_is_frozen else rows

    def embed_images(self, params: Params, image_inputs: ImageInputs) -> Inserted:
        modules, sources = self.bind(params), image_inputs.sources
        embeddings = gathered(modules.connector, self.dtype)(self.encode_images(params, image_inputs).features)
        embeddings = constrain(embeddings.reshape(len(embeddings), -1, self.spec.width), "batch", None, None)
        # In the concatenated layout, a pair's images serve two rows.
        embeddings = jnp.tile(embeddings, (len(sources) // len(embeddings), 1, 1))
        inserted = jnp.take_along_axis(embeddings, jnp.maximum(sources, 0)[..., None], axis=1)
        if modules.image_newline is not None:
            inserted = jnp.where(
                (sources == NEWLINE)[..., None], modules.image_newline[...].astype(self.dtype), inserted
            )
        return Inserted(inserted, sources != TEXT)

    def tile_flops(self) -> int:
        """The FLOPs of one tile's forward pass through the tower."""
        tower = self.spec.vision.tower
        per_patch = tower.width * (4 * tower.width + 2 * tower.mlp_width + 2 * tower.positions)
        return 2 * tower.positions * (tower.layers * per_patch + 3 * tower.patch_size**2 * tower.width)
