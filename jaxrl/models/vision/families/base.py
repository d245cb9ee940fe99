"""What several vision-language families have in common."""

from dataclasses import dataclass

from flax import nnx

from jaxrl.errors import UserError
from jaxrl.models.decoder import families as decoders
from jaxrl.models.decoder.families.base import LLAVA_FILES, Config
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import Naming, respelt
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tower import Tower, TowerSpec, tower_naming

# The files keep the spelling of LLaVA's first release, which every reader knows.
LLAVA_LAYOUT = (
    tower_naming("model.vision_tower.")
    .then(LLAVA_FILES)
    .then(respelt(("^model.multi_modal_projector.", "^multi_modal_projector.")))
    .then(
        Naming(
            rules=((r"^connector\.", "model.multi_modal_projector."),),
            older=((r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),),
            exported=((r"^model\.vision_tower\.", "vision_tower.vision_model."),),
        )
    )
)


@dataclass(frozen=True)
class TiledSpec(VisionSpec):
    """For a family whose tower is CLIP or SigLIP."""

    tower: TowerSpec

    @property
    def tile_size(self) -> int:
        return self.tower.tile_size

    @property
    def features(self) -> tuple[int, int]:
        return self.tower.positions, self.tower.width

    @property
    def is_packed(self) -> bool:
        return False

    def build_tower(self) -> nnx.Module:
        return Tower(self.tower)

    def flops(self, tiles: int, pairs: int) -> int:
        return tiles * self.tower.tile_flops


def any_decoder(config: Config) -> DecoderSpec:
    """The decoder of a family that may have any, as long as its weights are named as Llama's are."""
    decoder = decoders.read_text_config(config, config.text_config.to_dict(), ("image_token_id",))
    if decoder.layer_naming != Naming():
        problem = f"{config.model_type} on a {config.text_config.model_type} decoder"
        raise UserError(f"jaxrl does not implement {problem}. Choose another model.")
    return decoder
