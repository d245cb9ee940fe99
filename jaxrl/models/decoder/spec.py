"""What `config.json` says about a decoder. Whatever we would compute differently is refused by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrl.errors import UserError
from jaxrl.models.configs import implemented, parse_config
from jaxrl.models.decoder.rope import UNSTRETCHED, Rope, read_rope
from jaxrl.models.layers import ACTIVATIONS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class LayerKind(NamedTuple):
    """What may differ between a decoder's layers, besides their weights."""

    rope: Rope
    window: int | None
    """How many positions a query sees, its own included."""


@dataclass(frozen=True)
class DecoderSpec:
    """The sizes and variations of one decoder."""

    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    layer_kinds: tuple[LayerKind, ...]
    max_positions: int
    norm_epsilon: float
    activation: str
    tied: bool
    dropout: float
    """Asked for by `config.json`, and reported to the user: the decoder runs without dropout."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    """Normalises each head's queries and keys before they are rotated."""
    branch_norms: bool = False
    """Normalises what attention and the MLP return, as well as what they are given."""
    centred_norms: bool = False
    """A norm's scale is one plus its weight."""
    embedding_scale: float = 1.0
    query_scale: float | None = None
    """By default, one over the root of `head_dim`."""
    attention_cap: float | None = None
    logit_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)


class Family(NamedTuple):
    """How a `model_type` differs from the plain decoder."""

    variations: Callable[["PreTrainedConfig"], dict[str, Any]] = lambda _: {}
    """Fields of `DecoderSpec`, from transformers' config."""
    unset: tuple[str, ...] = ()
    """Settings that transformers applies in part or not at all, so that their meaning is in doubt."""
    activation_key: str = "hidden_act"


def _biases(config: "PreTrainedConfig") -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _gemma(config: "PreTrainedConfig") -> dict[str, Any]:
    return _biases(config) | {
        "branch_norms": True,
        "centred_norms": True,
        "embedding_scale": config.hidden_size**0.5,
        "query_scale": _positive("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5,
        "attention_cap": _cap("attn_logit_softcapping", config.attn_logit_softcapping),
        "logit_cap": _cap("final_logit_softcapping", config.final_logit_softcapping),
    }


FAMILIES = {
    "llama": Family(lambda config: _biases(config) | {"mlp_bias": config.mlp_bias}, unset=("sliding_window",)),
    "mistral": Family(),
    "ministral": Family(),
    "qwen2": Family(lambda _: {"qkv_bias": True}),
    "qwen3": Family(lambda config: _biases(config) | {"qk_norm": True}),
    "gemma2": Family(_gemma, activation_key="hidden_activation"),
    "gemma3_text": Family(
        lambda config: _gemma(config) | {"qk_norm": True},
        unset=("attn_logit_softcapping",),
        activation_key="hidden_activation",
    ),
}

# Settings that change the result, with the only values that we implement.
_FIXED: dict[str, list[Any]] = {
    "per_layer_config": [None],
    "rope_interleaved": [None, False],
    "partial_rotary_factor": [None, 1],
    "is_causal": [None, True],
    "use_bidirectional_attention": [None, False],
}


def read_spec(settings: Mapping[str, Any]) -> DecoderSpec:
    """The decoder that the contents of a `config.json` describe."""
    family = FAMILIES[implemented("model_type", settings.get("model_type"), FAMILIES)]
    for key, values in (_FIXED | {key: [None] for key in family.unset}).items():
        implemented(key, settings.get(key), values)
    if settings["model_type"] == "mistral" and "layer_types" in settings:
        # As transformers does when it loads such a file.
        settings = {**settings, "model_type": "ministral"}
    return _describe(parse_config(settings), family)


def _describe(config: "PreTrainedConfig", family: Family) -> DecoderSpec:
    heads, kv_heads = (_positive(key, getattr(config, key)) for key in ("num_attention_heads", "num_key_value_heads"))
    if heads % kv_heads:
        raise UserError("In the model's config.json, num_key_value_heads must divide num_attention_heads.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    usual = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    layer_types = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    return DecoderSpec(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layer_kinds=tuple(_layer_kind(config, layer_type, head_dim) for layer_type in layer_types),
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        activation=implemented(family.activation_key, getattr(config, family.activation_key), ACTIVATIONS),
        tied=config.tie_word_embeddings,
        dropout=config.attention_dropout or 0.0,
        **family.variations(config),
    )


def _layer_kind(config: "PreTrainedConfig", layer_type: str, head_dim: int) -> LayerKind:
    slides = implemented("layer_types", layer_type, ["full_attention", "sliding_attention"]) == "sliding_attention"
    window = _positive("sliding_window", getattr(config, "sliding_window", None)) if slides else None
    # Gemma 3 has settings for each type of layer.
    rope = config.rope_parameters.get(layer_type) or config.rope_parameters
    implemented("partial_rotary_factor", rope.get("partial_rotary_factor"), _FIXED["partial_rotary_factor"])
    if implemented("rope_type", rope.get("rope_type"), UNSTRETCHED) != "default":
        _positive("a RoPE factor", rope.get("factor"))
    _positive("rope_theta", rope.get("rope_theta"))
    return LayerKind(read_rope(rope, head_dim), window)


def _positive(key: str, value: Any) -> Any:
    if not isinstance(value, int | float) or not value > 0:
        raise UserError(f"The model's config.json needs {key} above 0, but has {value!r}. Correct it.")
    return value


def _cap(key: str, value: float | None) -> float | None:
    return None if value is None else _positive(key, value)
