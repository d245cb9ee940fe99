"""What `config.json` says about an encoder-decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxrl.errors import UserError
from jaxrl.models.configs import implemented, parse_config
from jaxrl.models.layers import ACTIVATIONS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ANY_LENGTH = 2**31 - 1


@dataclass(frozen=True)
class StackSpec:
    """The sizes of the encoder or of the decoder."""

    layers: int
    heads: int
    head_dim: int
    mlp_width: int
    is_decoder: bool
    layerdrop: float = 0.0


@dataclass(frozen=True)
class EncoderDecoderSpec:
    """The sizes and variations of one encoder-decoder."""

    vocabulary: int
    width: int
    encoder: StackSpec
    decoder: StackSpec
    max_positions: int
    """Of the source, and of the target."""
    relative_attention: tuple[int, int] | None
    """The number of buckets and the distance that they span, or None for learned positions."""
    biases: bool
    """Whether projections have biases and norms are LayerNorm, or there are none and norms are RMSNorm."""
    norm_first: bool
    norm_epsilon: float
    activation: str
    gated: bool
    scales_queries: bool
    embedding_scale: float
    output_scale: float
    tied: bool
    dropout: float
    attention_dropout: float
    activation_dropout: float
    final_dropout: float
    pad_id: int
    start_id: int | None
    """The decoder's first input, or None where that is the target's own last token."""

    @property
    def kv_heads(self) -> int:
        return self.decoder.heads


def _t5(config: "PreTrainedConfig") -> EncoderDecoderSpec:
    # transformers calls every T5 tied. Only T5 1.0 is, and it alone scales its output.
    tied = getattr(config, "scale_decoder_outputs", False)
    start = getattr(config, "decoder_start_token_id", None)
    sizes = config.num_heads, config.d_kv, config.d_ff
    return EncoderDecoderSpec(
        vocabulary=config.vocab_size,
        width=config.d_model,
        encoder=StackSpec(config.num_layers, *sizes, is_decoder=False),
        decoder=StackSpec(config.num_decoder_layers, *sizes, is_decoder=True),
        max_positions=_ANY_LENGTH,
        relative_attention=(config.relative_attention_num_buckets, config.relative_attention_max_distance),
        biases=False,
        norm_first=True,
        norm_epsilon=config.layer_norm_epsilon,
        activation=implemented("dense_act_fn", config.dense_act_fn, ACTIVATIONS),
        gated=config.is_gated_act,
        scales_queries=False,
        embedding_scale=1.0,
        output_scale=config.d_model**-0.5 if tied else 1.0,
        tied=tied,
        dropout=config.dropout_rate,
        attention_dropout=config.dropout_rate,
        activation_dropout=config.dropout_rate,
        final_dropout=config.dropout_rate,
        pad_id=config.pad_token_id,
        start_id=config.pad_token_id if start is None else start,
    )


def _bart(config: "PreTrainedConfig") -> EncoderDecoderSpec:
    def stack(side: str) -> StackSpec:
        layers, heads, mlp_width, layerdrop = (
            getattr(config, f"{side}_{key}") for key in ("layers", "attention_heads", "ffn_dim", "layerdrop")
        )
        if config.d_model % heads:
            raise UserError(f"In the model's config.json, {side}_attention_heads must divide d_model.")
        return StackSpec(layers, heads, config.d_model // heads, mlp_width, side == "decoder", layerdrop or 0.0)

    is_mbart = config.model_type == "mbart"
    if not is_mbart and config.decoder_start_token_id is None:
        raise UserError("The model's config.json has no decoder_start_token_id. Add it; for BART it is eos_token_id.")
    return EncoderDecoderSpec(
        vocabulary=config.vocab_size,
        width=config.d_model,
        encoder=stack("encoder"),
        decoder=stack("decoder"),
        max_positions=config.max_position_embeddings,
        relative_attention=None,
        biases=True,
        norm_first=is_mbart,
        norm_epsilon=1e-5,
        activation=implemented("activation_function", config.activation_function, ACTIVATIONS),
        gated=False,
        scales_queries=True,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        output_scale=1.0,
        # Otherwise transformers gives the encoder and the decoder a table each.
        tied=implemented("tie_word_embeddings", config.tie_word_embeddings, [True]),
        dropout=config.dropout or 0.0,
        attention_dropout=config.attention_dropout or 0.0,
        activation_dropout=config.activation_dropout or 0.0,
        final_dropout=0.0,
        pad_id=config.pad_token_id,
        start_id=None if is_mbart else config.decoder_start_token_id,
    )


FAMILIES: dict[str, Callable[["PreTrainedConfig"], EncoderDecoderSpec]] = {
    "t5": _t5,
    "mt5": _t5,
    "bart": _bart,
    "mbart": _bart,
}


def read_spec(settings: Mapping[str, Any]) -> EncoderDecoderSpec:
    """The architecture that the contents of a `config.json` describe."""
    family = FAMILIES[implemented("model_type", settings.get("model_type"), FAMILIES)]
    config = parse_config(settings)
    if config.pad_token_id is None:
        raise UserError("The model's config.json has no pad_token_id. Add the id of the tokenizer's pad token.")
    return family(config)
