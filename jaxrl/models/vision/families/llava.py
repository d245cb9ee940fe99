"""LLaVA, with one tile of CLIP or SigLIP, and LLaVA-NeXT, with a grid of them."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.collate.rows import NEWLINE
from jaxrl.models.configs import implemented
from jaxrl.models.decoder.families.base import Config
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.layers import Linear
from jaxrl.models.naming import Naming, respelt
from jaxrl.models.vision.families.base import LLAVA_LAYOUT, TiledSpec, any_decoder
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tiling import ImageTokens, Tiler, Tiles
from jaxrl.models.vision.tower import ACTIVATIONS, TowerSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Llava(TiledSpec):
    stored_layers: int
    """The tower's layers in a checkpoint, used or not."""
    is_next: bool
    skipped: int
    """A tile's first position may be left out."""
    activation: str
    bias: bool

    @property
    def tokens_per_tile(self) -> int:
        return self.tower.positions - self.skipped

    @property
    def has_newline(self) -> bool:
        return self.is_next

    def build_connector(self, width: int) -> nnx.Module:
        return Projector(self, width)

    def naming(self) -> Naming:
        spare_layers = (rf"encoder\.layers\.{n}" for n in range(self.tower.layers, self.stored_layers))
        own = Naming(
            rules=((r"^image_newline", "model.image_newline"),),
            unused=rf"^model\.vision_tower\.({'|'.join(['post_layernorm', 'head', *spare_layers])})\.",
        )
        return LLAVA_LAYOUT.then(own).then(respelt(("^model.image_newline", "^image_newline")))

    def tiler(self, processor: Any, tokenizer: "PreTrainedTokenizerBase") -> Tiler:
        return (LlavaNextTiler if self.is_next else LlavaTiler)(processor, tokenizer, self)


class Projector(nnx.Module):
    """An MLP on each patch."""

    def __init__(self, spec: Llava, width: int) -> None:
        self.linear_1 = Linear(spec.tower.width, width, ("mlp", "embed"), bias=spec.bias)
        self.linear_2 = Linear(width, width, ("embed", "mlp"), bias=spec.bias)
        self.activation, self.skipped = spec.activation, spec.skipped

    def __call__(self, x: Float[Array, "rows tiles patches width"]) -> Float[Array, "rows tiles tokens embed"]:
        return self.linear_2(ACTIVATIONS[self.activation](self.linear_1(x[:, :, self.skipped :])))


class LlavaTiler(Tiler):
    """One tile, whatever the image."""

    def __init__(self, processor: Any, tokenizer: "PreTrainedTokenizerBase", spec: Llava) -> None:
        super().__init__(processor, tokenizer, spec.image_token, spec.tile_size)
        self.spec = spec

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        return self._plain(1, np.arange(self.spec.tokens_per_tile))


class LlavaNextTiler(LlavaTiler):
    """An overview, and then a grid of tiles that is read line by line, without its padding."""

    @functools.cached_property
    def tilings(self) -> list[dict[str, Any]]:
        grids = [list(grid) for grid in self.processor.image_grid_pinpoints]
        areas = sorted({math.prod(grid) for grid in grids}, reverse=True)
        fewer = [{"image_grid_pinpoints": [grid for grid in grids if math.prod(grid) <= area]} for area in areas]
        # Last of all, the overview alone. The processor always makes a grid, which is then left unused.
        return [*fewer, fewer[-1]]

    @property
    def most_tokens(self) -> int:
        return max(
            len(self.image_tokens(width, height, 0).ids) for height, width in self.processor.image_grid_pinpoints
        )

    def _tiles(self, pixels: Float[np.ndarray, "..."], block: ImageTokens) -> Tiles:
        return super()._tiles(pixels, block)[: 1 if block.tiles == 1 else None]

    def _image_tokens(self, width: int, height: int, tiling: int) -> ImageTokens:
        from transformers.image_processing_utils import select_best_resolution

        side, overview = self.spec.tower.side, np.arange(self.spec.tokens_per_tile)
        if tiling == len(self.tilings) - 1:
            return self._plain(1, np.append(overview, NEWLINE))
        best = select_best_resolution((height, width), self.tilings[tiling]["image_grid_pinpoints"])
        rows, columns = (size // self.tile_size for size in best)
        tiles = side**2 + np.arange(rows * columns * side**2).reshape(rows, columns, side, side)
        grid = tiles.swapaxes(1, 2).reshape(rows * side, columns * side)
        high, wide = grid.shape
        if width / height > wide / high:
            margin = (high - int(round(height * (wide / width), 7))) // 2
            grid = grid[margin : high - margin]
        else:
            margin = (wide - int(round(width * (high / height), 7))) // 2
            grid = grid[:, margin : wide - margin]
        lines = np.pad(grid, ((0, 0), (0, 1)), constant_values=NEWLINE)
        return self._plain(1 + rows * columns, np.append(overview, lines))


def read(config: Config) -> tuple[DecoderSpec, VisionSpec]:
    kind = implemented(
        "vision_config.model_type", config.vision_config.model_type, ["clip_vision_model", "siglip_vision_model"]
    )
    stored = config.vision_config.num_hidden_layers
    # The layer counts hidden states, of which the first is the embedding.
    layer = implemented(
        "vision_feature_layer", config.vision_feature_layer, [*range(1, stored + 1), *range(-stored, 0)]
    )
    strategy = implemented("vision_feature_select_strategy", config.vision_feature_select_strategy, ["default", "full"])
    tower = TowerSpec.read(
        config.vision_config, layer % (stored + 1), is_clip=kind == "clip_vision_model", final_norm=False
    )
    if config.model_type == "llava_next":
        # Its tiles are laid side by side, so each must be a square of patches.
        implemented("vision_feature_select_strategy", strategy, ["default" if tower.is_clip else "full"])
    return any_decoder(config), Llava(
        config.image_token_id,
        tower,
        stored,
        is_next=config.model_type == "llava_next",
        skipped=int(strategy == "default"),
        activation=implemented("projector_hidden_act", config.projector_hidden_act, ACTIVATIONS),
        bias=config.multimodal_projector_bias,
    )


FAMILIES = {"llava": read, "llava_next": read}
