"""Reading what the families' configs have in common. Whatever we would compute differently is refused by name."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from jaxrl.errors import UserError
from jaxrl.models.configs import implemented
from jaxrl.models.decoder.rope import ROPE_TYPES, Rope, read_rope
from jaxrl.models.decoder.spec import AttentionSpec, Block, DecoderSpec, ExpertsSpec, LayerKind
from jaxrl.models.layers import ACTIVATIONS
from jaxrl.models.naming import Naming, respelt

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Config: TypeAlias = "PreTrainedConfig"

EXPERT_NAMES = Naming(rules=((r"(experts\.\w+_proj)\.weight$", r"\1"), (r"(experts\.\w+_proj)\.bias$", r"\1_bias")))
"""In transformers, the experts' matrices are plain parameters."""
GATE_NAMES = Naming(rules=((r"\.mlp\.router\.", ".mlp.gate."),))
"""For the families that call their router a gate."""
LLAVA_FILES = respelt(("^model.language_model.", "^language_model.model."), ("^lm_head.", "^language_model.lm_head."))
"""For multimodal checkpoints that are laid out as LLaVA's."""
LLAVA_NAMES = LLAVA_FILES.then(Naming(unused=r"^(model\.)?(vision_tower|multi_modal_projector)\."))
"""The same, if only their decoder is run."""

_DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")


class Family(NamedTuple):
    """One `model_type` of decoder."""

    describe: Callable[[Config], DecoderSpec]
    unset: tuple[str, ...] = ()
    """Settings that transformers applies in part or not at all, so that their meaning is in doubt."""
    has_one_layer_type: bool = False
    """Whether transformers gives any `sliding_window` to all its layers, whatever `layer_types` says."""
    reads: tuple[str, ...] = ()
    """Settings that it implements, and other families refuse."""


class Multimodal(NamedTuple):
    """A `model_type` whose decoder can be tuned on text alone. An export then copies its towers."""

    naming: Naming
    placeholders: tuple[str, ...]
    """The keys of the tokens that stand for an image, a video or a sound."""
    unset: tuple[str, ...] = ()
    """As in `Family`, for its `text_config`."""


def describe(
    config: Config, kinds: Sequence[LayerKind] | None = None, activation_key: str = "hidden_act", **variations: Any
) -> DecoderSpec:
    """A decoder with these layers, by default Llama's, and these other fields."""
    return DecoderSpec(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        layer_kinds=tuple(kinds or layer_kinds(config)),
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        activation=implemented(activation_key, getattr(config, activation_key), ACTIVATIONS),
        tied=config.tie_word_embeddings,
        dropouts=tuple(key for key in _DROPOUTS if getattr(config, key, None)),
        router_aux_loss_coef=getattr(config, "router_aux_loss_coef", 0.0),
        **variations,
    )


def biases(config: Config) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def layer_kinds(config: Config, experts: ExpertsSpec | None = None, *, partial_rope: bool = False) -> list[LayerKind]:
    """Layers of attention, each followed by an MLP or by `experts`."""
    block = Block(attention_spec(config), None if experts else config.intermediate_size, experts)
    layer_types = getattr(config, "layer_types", None) or [usual_layer_type(config)] * positive(
        config, "num_hidden_layers"
    )
    return [attention_kind(config, layer_type, block, partial_rope=partial_rope) for layer_type in layer_types]


def usual_layer_type(config: Config) -> str:
    """That of every layer, if the config lists no `layer_types`."""
    return "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"


def attention_spec(config: Config) -> AttentionSpec:
    heads, kv_heads = positive(config, "num_attention_heads"), positive(config, "num_key_value_heads")
    if heads % kv_heads:
        raise UserError("In the model's config.json, num_key_value_heads must divide num_attention_heads.")
    return AttentionSpec(kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads)


def attention_kind(config: Config, layer_type: str, block: Block, *, partial_rope: bool = False) -> LayerKind:
    """A layer of that type. `partial_rope` says whether the family can rotate only part of a head."""
    assert isinstance(block.mixer, AttentionSpec)
    slides = implemented("layer_types", layer_type, ["full_attention", "sliding_attention"]) == "sliding_attention"
    rope = _rope(config, layer_type, block.mixer.head_dim, partial_rope)
    return LayerKind(block, rope, positive(config, "sliding_window") if slides else None)


def _rope(config: Config, layer_type: str, head_dim: int, may_be_partial: bool) -> Rope:
    # Some families have settings for each type of layer.
    rope = config.rope_parameters.get(layer_type) or config.rope_parameters
    kind = implemented("rope_type", rope.get("rope_type"), ROPE_TYPES)
    share = rope.get("partial_rotary_factor")
    if not may_be_partial and kind != "proportional":
        implemented("partial_rotary_factor", share, [None, 1])
    elif share is not None and not (0 < share <= 1 and (kind == "proportional" or int(head_dim * share) % 2 == 0)):
        raise UserError(f"The model's config.json has partial_rotary_factor={share}, which gives no whole pairs.")
    if kind in ("linear", "llama3", "yarn"):
        _above_zero("a RoPE factor", rope.get("factor"))
    _above_zero("rope_theta", rope.get("rope_theta"))
    try:
        return read_rope(rope, head_dim, config.max_position_embeddings)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The model's config.json has a {kind} RoPE that is not valid ({error}). Correct it."
        ) from error


def experts_spec(config: Config, count_key: str, active_key: str, width_key: str, **variations: Any) -> ExpertsSpec:
    count, active, width = (positive(config, key) for key in (count_key, active_key, width_key))
    if active > count:
        raise UserError(f"The model's config.json has {active_key}={active}, but only {count} experts. Correct it.")
    return ExpertsSpec(count, active, width, **variations)


def positive(config: Config, key: str) -> Any:
    """The value of `key`, which must be a number above 0."""
    return _above_zero(key, getattr(config, key, None))


def soft_cap(config: Config, key: str) -> float | None:
    return None if getattr(config, key) is None else positive(config, key)


def _above_zero(key: str, value: Any) -> Any:
    if not isinstance(value, int | float) or not value > 0:
        raise UserError(f"The model's config.json needs {key} above 0, but has {value!r}. Correct it.")
    return value
