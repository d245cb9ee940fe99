"""The FLOPs that a layer's forward pass cannot do without."""

from jaxrl.models.decoder.spec import AttentionSpec, DecoderSpec, DeltaNetSpec, LayerKind


def layer_flops(spec: DecoderSpec, kind: LayerKind, tokens: int, attended: int) -> int:
    """For that many tokens, among which full attention would have `attended` visible query-key pairs."""
    block = kind.block
    # Per-layer embeddings are projected from the input, gated, and projected back.
    per_token = spec.width * 3 * ((block.mlp_width or 0) + spec.layer_embedding_width)
    if block.experts:
        per_token += spec.width * (block.experts.count + 3 * block.experts.active * block.experts.width)
    if isinstance(block.mixer, DeltaNetSpec):
        return 2 * tokens * (per_token + _delta_net(spec, block.mixer))
    pairs = min(attended, tokens * kind.window) if kind.window else attended
    return 2 * tokens * (per_token + _projections(spec, block.mixer)) + 4 * pairs * spec.heads * block.mixer.head_dim


def _projections(spec: DecoderSpec, own: AttentionSpec) -> int:
    of_queries = 3 if spec.gated_attention else 2
    of_keys = 0 if own.source is not None else 1 if own.keys_are_values else 2
    return spec.width * own.head_dim * (of_queries * spec.heads + of_keys * own.kv_heads)


def _delta_net(spec: DecoderSpec, own: DeltaNetSpec) -> int:
    """A state is read twice and written once."""
    values = own.value_heads * own.value_dim
    return spec.width * (own.channels + 2 * values + 2 * own.value_heads) + 3 * values * own.key_dim
