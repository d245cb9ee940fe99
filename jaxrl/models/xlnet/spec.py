"""What `config.json` says about an XLNet.

Its `mem_len`, `reuse_len` and `bi_data` say how transformers is to run the model. Here the caller says that.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import UserError
from jaxrl.models.configs import implemented, parse_config
from jaxrl.models.layers import ACTIVATIONS


@dataclass(frozen=True)
class XLNetSpec:
    """The sizes and variations of one XLNet."""

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    head_dim: int
    norm_epsilon: float
    activation: str
    dropout: float
    clamp_len: int
    """If positive, longer distances count as this one."""
    tied: bool

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def max_positions(self) -> int:
        """Positions are relative, so there is no limit."""
        return sys.maxsize


def read_xlnet_spec(settings: Mapping[str, Any]) -> XLNetSpec:
    """The architecture that the contents of a `config.json` describe."""
    config = parse_config(settings)
    implemented("attn_type", config.attn_type, ["bi"])
    if config.d_model % 2:
        raise UserError("In the model's config.json, d_model must be even: half of it holds sines, and half cosines.")
    if not 0 <= config.dropout < 1:
        raise UserError("In the model's config.json, dropout must be at least 0 and less than 1.")
    return XLNetSpec(
        vocabulary=config.vocab_size,
        width=config.d_model,
        mlp_width=config.d_inner,
        layers=config.n_layer,
        heads=config.n_head,
        head_dim=config.d_head,
        norm_epsilon=config.layer_norm_eps,
        activation=implemented("ff_activation", config.ff_activation, ACTIVATIONS),
        dropout=config.dropout,
        clamp_len=config.clamp_len,
        tied=config.tie_word_embeddings,
    )
