"""A decoder whose image tokens take their embeddings from a vision tower."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.collate.rows import NEWLINE, TEXT, ImageInputs, map_image_inputs
from jaxrl.devices.sharding import constrain
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.transformer import Decoder, Inserted, build_decoder
from jaxrl.models.layers import gathered
from jaxrl.models.naming import Naming
from jaxrl.models.vision.families import read_spec
from jaxrl.models.vision.positions import image_starts, position_offsets
from jaxrl.models.vision.spec import VisionLanguageSpec

Features = Float[Array, "rows tiles patches width"]
T = TypeVar("T")


class Modules(nnx.Module):
    """The vision tower, the connector and the decoder."""

    def __init__(self, spec: VisionLanguageSpec) -> None:
        self.vision = spec.vision.build_tower()
        self.connector = spec.vision.build_connector(spec.width)
        self.image_newline = nnx.Param(jnp.zeros(spec.width), axes=(None,)) if spec.vision.has_newline else None
        self.text = build_decoder(spec)


class VisionLanguageModel(LanguageModel):
    """Any family in `vision.families`."""

    spec: VisionLanguageSpec

    @classmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> VisionLanguageSpec:
        return read_spec(settings)

    def build(self) -> nnx.Module:
        return Modules(self.spec)

    @cached_property
    def naming(self) -> Naming:
        spec = self.spec
        text = Naming(
            rules=((r"^text\.(?=lm_head\.|score\.)", ""), (r"^text\.", spec.prefix)),
            copies={"lm_head.weight": f"{spec.prefix}embed_tokens.weight"} if spec.tied else {},
            ignored=r"rotary_emb\.inv_freq$|embeddings\.position_ids$",
        )
        return text.then(spec.layer_naming).then(spec.vision.naming())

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
        return image_inputs._replace(pixels=None, features=tower(image_inputs, self.dtype, self.remat, self.kernel))

    def precompute(self, frozen: Params, rows: T) -> T:
        return map_image_inputs(partial(self.encode_images, frozen), rows) if self.tower_is_frozen else rows

    def embed_images(self, params: Params, image_inputs: ImageInputs, until: Int[Array, "rows length"]) -> Inserted:
        modules, sources, spec = self.bind(params), image_inputs.sources, self.spec
        is_image = sources != TEXT

        def of_each_token(values: Array) -> Array:
            # In the concatenated layout, a pair's images serve two rows.
            values = jnp.tile(values, (len(sources) // len(values), 1, 1))
            return jnp.take_along_axis(values, jnp.maximum(sources, 0)[..., None], axis=1)

        connected = gathered(modules.connector, self.dtype)(self.encode_images(params, image_inputs).features)
        taken = of_each_token(
            constrain(connected.reshape(len(connected), -1, connected.shape[-1]), "batch", None, None)
        )
        embeddings, *later = jnp.split(taken, taken.shape[-1] // spec.width, axis=-1)
        if modules.image_newline is not None:
            newline = modules.image_newline[...].astype(self.dtype)
            embeddings = jnp.where((sources == NEWLINE)[..., None], newline, embeddings)
        places = image_inputs.places
        return Inserted(
            embeddings,
            is_image,
            spec.vision.stand_in_token,
            added=jnp.where(is_image[..., None], jnp.stack(later), 0) if later else None,
            offsets=position_offsets(of_each_token(places), is_image, until)
            if spec.has_position_axes and places is not None
            else None,
            since=image_starts(is_image) if spec.two_way_images else None,
        )
