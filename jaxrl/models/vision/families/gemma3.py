"""Gemma 3 with images: SigLIP on one tile, whose pooled tokens see each other in both directions."""

import math
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, DTypeLike, Float

from jaxrl.collate.rows import ImageInputs
from jaxrl.errors import UserError
from jaxrl.models.decoder.families import decoder_inside
from jaxrl.models.decoder.families.base import Config
from jaxrl.models.decoder.norms import CentredRMSNorm
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import Naming
from jaxrl.models.vision.families.base import LLAVA_LAYOUT, TiledSpec
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import ImageTokens, MarkedTiler, Tiler
from jaxrl.models.vision.tower import Tower, TowerSpec
from jaxrl.ops.attention.attention import Kernel
from jaxrl.ops.remat import Remat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GAP = "\n\n"


@dataclass(frozen=True)
class Gemma3(TiledSpec):
    markers: tuple[int, int]
    side: int
    """Tokens along the edge of an image."""

    @property
    def tokens_per_tile(self) -> int:
        return self.side**2

    @property
    def features(self) -> tuple[int, int]:
        return self.tokens_per_tile, self.tower.width

    def build_tower(self) -> nnx.Module:
        return PooledTower(self)

    def build_connector(self, width: int) -> nnx.Module:
        return Projector(self.tower, width)

    def naming(self) -> Naming:
        return LLAVA_LAYOUT.then(Naming(unused=r"^model\.vision_tower\.head\."))

    def tiler(self, processor: Any, tokenizer: "PreTrainedTokenizerBase") -> Tiler:
        return Gemma3Tiler(processor, tokenizer, self)


class PooledTower(Tower):
    """It averages squares of patches itself, so that the features that GRPO keeps are small."""

    def __init__(self, spec: Gemma3) -> None:
        super().__init__(spec.tower)
        self.side, self.pooled = spec.side, spec.tower.side // spec.side

    def __call__(
        self, images: ImageInputs, dtype: DTypeLike, remat: Remat, kernel: Kernel
    ) -> Float[Array, "rows tiles tokens width"]:
        x = super().__call__(images, dtype, remat, kernel)
        squares = x.reshape(*x.shape[:2], self.side, self.pooled, self.side, self.pooled, -1)
        return squares.mean((3, 5)).reshape(*x.shape[:2], self.side**2, -1)


class Projector(nnx.Module):
    """A norm and one matrix."""

    def __init__(self, tower: TowerSpec, width: int) -> None:
        self.mm_soft_emb_norm = CentredRMSNorm(tower.width, tower.norm_epsilon)
        self.mm_input_projection_weight = nnx.Param(jnp.zeros((tower.width, width)), axes=("mlp", "embed"))

    def __call__(self, x: Float[Array, "rows tiles tokens width"]) -> Float[Array, "rows tiles tokens embed"]:
        return self.mm_soft_emb_norm(x) @ self.mm_input_projection_weight[...]


class Gemma3Tiler(MarkedTiler):
    """The template writes the opening marker for an image, and the processor sets its block off by blank lines."""

    def __init__(self, processor: Any, tokenizer: "PreTrainedTokenizerBase", spec: Gemma3) -> None:
        super().__init__(processor, tokenizer, spec.image_token, spec.tile_size, spec.markers)
        self._require_settings(do_pan_and_scan=False)
        self._tokens = spec.tokens_per_tile

    @property
    def placeholder_id(self) -> int:
        return self.markers[0]

    def collapse_blocks(self, text: str) -> str:
        # The image token is not the placeholder here, but a user who writes it means an image, with or without markers.
        opening, closing, token = self._patterns
        block = f"(?:{_GAP})?(?:{opening})?(?:{token})+(?:{closing})?(?:{_GAP})?"
        return re.sub(block, lambda _: self.placeholder, text)

    def for_tokenizer(self, text: str) -> str:
        return text.replace(self.placeholder, _GAP + self.placeholder + _GAP)

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        return self._marked(1, np.arange(self._tokens))


def read(config: Config) -> tuple[DecoderSpec, VisionSpec]:
    tower = TowerSpec.read(config.vision_config, config.vision_config.num_hidden_layers, is_clip=False, final_norm=True)
    side = math.isqrt(config.mm_tokens_per_image)
    if not side or side**2 != config.mm_tokens_per_image or tower.side % side:
        raise UserError(
            f"In the model's config.json, mm_tokens_per_image must be a square that divides {tower.positions}."
        )
    vision = Gemma3(config.image_token_id, tower, (config.boi_token_id, config.eoi_token_id), side)
    return replace(decoder_inside(config), two_way_images="all"), vision


FAMILIES = {"gemma3": read}
