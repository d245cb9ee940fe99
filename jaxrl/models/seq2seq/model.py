"""An encoder-decoder as pure functions of a plain dict of weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, Shaped

from jaxrl.devices.sharding import constrain, shard_count
from jaxrl.models.base import Model, Params
from jaxrl.models.layers import dropout_keys
from jaxrl.models.naming import Naming
from jaxrl.models.seq2seq.names import bart_naming, t5_naming
from jaxrl.models.seq2seq.spec import EncoderDecoderSpec, StackSpec, read_spec
from jaxrl.models.seq2seq.transformer import AttentionMask, Encoded, Hidden, Transformer
from jaxrl.ops.masking import IGNORE
from jaxrl.ops.output_head import TokenScores, token_scores


@dataclass(frozen=True)
class EncoderDecoder(Model[EncoderDecoderSpec]):
    """T5, BART or mBART."""

    peft_task = "SEQ_2_SEQ_LM"

    @classmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> EncoderDecoderSpec:
        return read_spec(settings)

    def build(self) -> Transformer:
        return Transformer(self.spec)

    @property
    def naming(self) -> Naming:
        return t5_naming(self.spec) if self.spec.relative_attention else bart_naming()

    @property
    def length_multiple(self) -> int:
        return 1

    def unembedding(self, params: Params) -> Float[Array, "vocab embed"]:
        """The output head's matrix."""
        return self.bind(params).unembedding

    def encode(
        self,
        params: Params,
        input_ids: Int[Array, "rows source"],
        mask: Shaped[Array, "rows source"],
        key: Key[Array, ""] | None = None,
    ) -> Encoded:
        """Runs the encoder. A `key` turns dropout on."""
        module = self.bind(params)
        visible = mask[:, None, None, :] != 0
        embedded = module.embed(input_ids[:, None], self.dtype)
        return Encoded(module.encoder(embedded, visible, None, self.remat, key), AttentionMask(visible))

    def forward(self, params: Params, batch: Mapping[str, Array], key: Key[Array, ""] | None = None) -> Hidden:
        """Computes the output head's input. `decoder_input_ids` is `[rows, answers, length]`; a `key` gives dropout."""
        module = self.bind(params)
        keys = dropout_keys(key)
        ids = batch["decoder_input_ids"]
        source = self.encode(params, batch["input_ids"], batch["attention_mask"], next(keys))
        # Targets are padded on the right, so this alone hides their padding.
        earlier = jnp.tri(ids.shape[-1], dtype=bool)[None, None]
        hidden = module.decoder(module.embed(ids, self.dtype), earlier, source, self.remat, next(keys))
        return hidden * self.spec.output_scale

    def score(self, params: Params, hidden: Hidden, labels: Int[Array, "rows answers length"]) -> TokenScores:
        """Computes the log-probability of each label, and statistics of its logits."""
        # As one long row on each device, whose labels are then moved together, so that padding costs no logits.
        mesh = jax.sharding.get_abstract_mesh()
        shards = 1 if mesh.empty or len(labels) % shard_count(mesh, "batch") else shard_count(mesh, "batch")
        hidden = constrain(hidden.reshape(shards, -1, hidden.shape[-1]), "batch", None, None)
        scores = token_scores(hidden, self.unembedding(params), labels.reshape(shards, -1))
        return TokenScores(*(values.reshape(labels.shape) for values in scores))

    def lead_over_mean(
        self, params: Params, hidden: Hidden, labels: Int[Array, "rows answers length"]
    ) -> Float[Array, "rows answers length"]:
        """A label's log-probability less the vocabulary's mean. The normaliser cancels, so this takes no logits."""
        module = self.bind(params)
        ids = jnp.where(labels == IGNORE, 0, labels).reshape(len(labels), -1)
        own = (module.lm_head or module.shared)(ids, jnp.float32).reshape(hidden.shape)
        return (hidden * (own - module.unembedding.mean(0, dtype=jnp.float32))).sum(-1)

    def forward_flops(self, source: int, targets: list[int]) -> int:
        """The FLOPs that a forward pass over one source and its targets cannot do without."""
        spec, written = self.spec, sum(targets)

        def layers(stack: StackSpec, tokens: int, projected: int, attended: int) -> int:
            inner = stack.heads * stack.head_dim
            mlp = (3 if spec.gated else 2) * stack.mlp_width
            return stack.layers * (spec.width * (tokens * mlp + projected * inner) + 2 * attended * inner)

        encoder = layers(spec.encoder, source, 4 * source, source**2)
        attended = source * written + sum(length**2 // 2 for length in targets)
        decoder = layers(spec.decoder, written, 6 * written + 2 * source, attended)
        return 2 * (encoder + decoder + written * spec.width * spec.vocabulary)
