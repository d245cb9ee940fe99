"""Idefics3 and SmolVLM: SigLIP on a grid of tiles and an overview."""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.decoder.families.base import Config
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.layers import Linear
from jaxrl.models.naming import Naming
from jaxrl.models.vision.families.base import TiledSpec, any_decoder
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import ImageTokens, Tiler
from jaxrl.models.vision.tower import TowerSpec, tower_naming

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Idefics3(TiledSpec):
    merged: int
    """One token is made of this many patches squared."""

    @property
    def tokens_per_tile(self) -> int:
        return self.tower.positions // self.merged**2

    def build_connector(self, width: int) -> nnx.Module:
        return PixelShuffle(self, width)

    def naming(self) -> Naming:
        connector = Naming(rules=((r"^connector\.", "model.connector.modality_projection."),))
        return tower_naming("model.vision_model.").then(connector)

    def tiler(self, processor: Any, tokenizer: "PreTrainedTokenizerBase") -> Tiler:
        return Idefics3Tiler(processor, tokenizer, self)


class PixelShuffle(nnx.Module):
    """A square of neighbouring patches becomes one token."""

    def __init__(self, spec: Idefics3, width: int) -> None:
        self.proj = Linear(spec.tower.width * spec.merged**2, width, ("embed", "mlp"))
        self.merged, self.side = spec.merged, spec.tower.side // spec.merged

    def __call__(self, x: Float[Array, "rows tiles patches width"]) -> Float[Array, "rows tiles tokens embed"]:
        squares = x.reshape(*x.shape[:2], self.side, self.merged, self.side, -1).swapaxes(3, 4)
        return self.proj(squares.reshape(*x.shape[:2], self.side**2, -1))


class Idefics3Tiler(Tiler):
    """A grid of tiles and then an overview, each between markers."""

    _EDGE, _OVERVIEW = "<fake_token_around_image>", "<global-img>"

    def __init__(self, processor: Any, tokenizer: "PreTrainedTokenizerBase", spec: Idefics3) -> None:
        super().__init__(processor, tokenizer, spec.image_token, spec.tile_size)
        self.spec = spec

    @functools.cached_property
    def tilings(self) -> list[dict[str, Any]]:
        side = self.tile_size
        if not self.processor.do_image_splitting:
            return [{}]
        edges = range((self.processor.size["longest_edge"] - 1) // side * side, side, -side)
        return [{}, *({"do_resize": True, "size": {"longest_edge": x}} for x in edges), {"do_image_splitting": False}]

    @property
    def most_tokens(self) -> int:
        edge = self.processor.size["longest_edge"]
        return len(self.image_tokens(edge, edge, 0).ids)

    def collapse_blocks(self, text: str) -> str:
        run = f"(?:{re.escape(self.placeholder)})+"
        block = rf"(?:{self._EDGE}<row_\d+_col_\d+>{run}\n*)*{self._EDGE}{self._OVERVIEW}{run}{self._EDGE}"
        return re.sub(block, lambda _: self.placeholder, text)

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        changes, side = self.tilings[tiling], self.tile_size
        if self.processor.do_resize or not self.processor.do_image_splitting or changes:
            _, rows, columns = self.processor.get_number_of_image_patches(height, width, changes)
        else:
            rows, columns = (math.ceil(height / side), math.ceil(width / side)) if max(width, height) > side else (0, 0)
        run = self.placeholder * self.spec.tokens_per_tile
        lines = [
            "".join(f"{self._EDGE}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + ("\n" if lines else "") + f"{self._EDGE}{self._OVERVIEW}{run}{self._EDGE}"
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tiles = 1 + rows * columns
        return ImageTokens(tiles, np.array(ids, np.int32), np.arange(tiles * self.spec.tokens_per_tile))


def read(config: Config) -> tuple[DecoderSpec, VisionSpec]:
    tower = TowerSpec.read(config.vision_config, config.vision_config.num_hidden_layers, is_clip=False, final_norm=True)
    decoder = replace(any_decoder(config), prefix="model.text_model.")
    return decoder, Idefics3(config.image_token_id, tower, config.scale_factor)


FAMILIES = {"idefics3": read, "smolvlm": read}
