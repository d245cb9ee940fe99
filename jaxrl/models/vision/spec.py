"""What `config.json` says about a vision-language model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import jax
from jaxtyping import Array

from jaxrl.errors import UserError
from jaxrl.models import layers
from jaxrl.models.configs import implemented, parse_config
from jaxrl.models.decoder import families
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import Naming

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Family = Literal["idefics3", "llava", "llava_next"]

FAMILIES: dict[str, Family] = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "llava": "llava",
    "llava_next": "llava_next",
}
ACTIVATIONS: dict[str, Callable[[Array], Array]] = layers.ACTIVATIONS | {
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x)
}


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

    @property
    def side(self) -> int:
        """Patches along the edge of a tile."""
        return self.tile_size // self.patch_size

    @property
    def positions(self) -> int:
        return self.side**2 + self.is_clip


@dataclass(frozen=True)
class VisionSpec:
    """The vision tower, and the connector that turns its features into embeddings."""

    family: Family
    tower: TowerSpec
    image_token: int
    stored_layers: int
    """The tower's layers in a checkpoint, used or not."""
    merged: int = 1
    """Idefics3 makes one token of this many patches squared."""
    skipped: int = 0
    """LLaVA may leave out a tile's first position."""
    activation: str = "gelu"
    bias: bool = True

    @property
    def tokens_per_tile(self) -> int:
        return (self.tower.positions - self.skipped) // self.merged**2


@dataclass(frozen=True)
class VisionLanguageSpec(DecoderSpec):
    """A decoder with a vision tower."""

    vision: VisionSpec = field(kw_only=True)


def read_spec(settings: Mapping[str, Any]) -> VisionLanguageSpec:
    """The architecture that the contents of a `config.json` describe."""
    config = parse_config(settings)
    family = FAMILIES[config.model_type]
    decoder = replace(families.read_spec(config.text_config.to_dict()), tied=bool(config.tie_word_embeddings))
    if decoder.layer_naming != Naming():
        raise UserError(
            f"jaxrl does not implement {family} on a {config.text_config.model_type} decoder. Choose another model."
        )
    return VisionLanguageSpec(**vars(decoder), vision=(_idefics3 if family == "idefics3" else _llava)(config))


def _idefics3(config: "PreTrainedConfig") -> VisionSpec:
    layers = config.vision_config.num_hidden_layers
    tower = _tower(config.vision_config, layers, is_clip=False, final_norm=True)
    return VisionSpec("idefics3", tower, config.image_token_id, layers, merged=config.scale_factor)


def _llava(config: "PreTrainedConfig") -> VisionSpec:
    kind = implemented(
        "vision_config.model_type", config.vision_config.model_type, ["clip_vision_model", "siglip_vision_model"]
    )
    stored = config.vision_config.num_hidden_layers
    # The layer counts hidden states, of which the first is the embedding.
    layer = implemented(
        "vision_feature_layer", config.vision_feature_layer, [*range(1, stored + 1), *range(-stored, 0)]
    )
    strategy = implemented("vision_feature_select_strategy", config.vision_feature_select_strategy, ["default", "full"])
    tower = _tower(config.vision_config, layer % (stored + 1), is_clip=kind == "clip_vision_model", final_norm=False)
    if config.model_type == "llava_next":
        # Its tiles are laid side by side, so each must be a square of patches.
        implemented("vision_feature_select_strategy", strategy, ["default" if tower.is_clip else "full"])
    return VisionSpec(
        FAMILIES[config.model_type],
        tower,
        config.image_token_id,
        stored,
        skipped=int(strategy == "default"),
        activation=implemented("projector_hidden_act", config.projector_hidden_act, ACTIVATIONS),
        bias=config.multimodal_projector_bias,
    )


def _tower(config: "PreTrainedConfig", layers: int, *, is_clip: bool, final_norm: bool) -> TowerSpec:
    implemented("vision_config.num_channels", config.num_channels, [3])
    return TowerSpec(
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
