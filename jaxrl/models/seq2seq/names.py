"""The names of an encoder-decoder's weights in transformers' files."""

from jaxrl.models.naming import Naming
from jaxrl.models.seq2seq.spec import EncoderDecoderSpec

_HEAD = "lm_head.weight"


def t5_naming(spec: EncoderDecoderSpec) -> Naming:
    """The names of T5's and mT5's tensors."""
    rules = (
        (r"\.layer_norm\.", ".final_layer_norm."),
        (r"\.relative_bias\.", ".block.0.layer.0.SelfAttention.relative_attention_bias."),
        (r"\.(q|k|v|o)(?:ut)?_proj\.", r".\1."),
        (r"\.self_attn\.", ".layer.0.SelfAttention."),
        (r"\.self_attn_layer_norm\.", ".layer.0.layer_norm."),
        (r"\.encoder_attn\.", ".layer.1.EncDecAttention."),
        (r"\.encoder_attn_layer_norm\.", ".layer.1.layer_norm."),
        (r"\.mlp\.fc1\.", ".DenseReluDense.wi_0." if spec.gated else ".DenseReluDense.wi."),
        (r"\.mlp\.gated\.", ".DenseReluDense.wi_1."),
        (r"\.mlp\.fc2\.", ".DenseReluDense.wo."),
        (r"^(encoder\.layers\.\d+)\.(?:final_)?(DenseReluDense|layer_norm)", r"\1.layer.1.\2"),
        (r"^(decoder\.layers\.\d+)\.(?:final_)?(DenseReluDense|layer_norm)", r"\1.layer.2.\2"),
        (r"\.layers\.", ".block."),
    )
    # The head even where it is not tied: a T5 1.1 that transformers built from a config is saved without one.
    copies = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", _HEAD]
    return Naming(
        rules,
        copies=dict.fromkeys(copies, "shared.weight"),
        ignored=r"EncDecAttention\.relative_attention_bias",
    )


def bart_naming() -> Naming:
    """The names of BART's and mBART's tensors."""
    prefix = (r"^(shared|encoder|decoder)\.", r"model.\1.")
    copies = ["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", _HEAD]
    return Naming(
        (prefix, (r"\.mlp\.", ".")),
        older=(prefix,),
        copies=dict.fromkeys(copies, "model.shared.weight"),
        ignored=r"(en|de)coder\.version$",
        zeros="^final_logits_bias$",
    )
