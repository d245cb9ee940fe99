"""A decoder, as the objectives and the sampler run it."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.collate.rows import DecoderInputs, ImageInputs
from jaxrl.models.base import Model, Params
from jaxrl.models.decoder.attention import attend_rows
from jaxrl.models.decoder.spec import DecoderSpec, read_spec
from jaxrl.models.decoder.transformer import Decoder, Hidden, Inserted, KeyValues, Window
from jaxrl.models.layers import Heads, all_logits
from jaxrl.models.naming import Naming
from jaxrl.ops.output_head import TokenScores, at_temperature, token_scores
from jaxrl.ops.soft_cap import soft_capped

OutputHead = Callable[[Float[Array, "rows length embed"]], Float[Array, "rows length vocab"]]


class LanguageModel(Model[DecoderSpec]):
    """A decoder-only language model."""

    peft_task = "CAUSAL_LM"

    @classmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> DecoderSpec:
        return read_spec(settings)

    def build(self) -> nnx.Module:
        return Decoder(self.spec)

    @property
    def naming(self) -> Naming:
        return Naming(
            rules=((r"^(?!lm_head\.)", "model."),),
            copies={"lm_head.weight": "model.embed_tokens.weight"} if self.spec.tied else {},
            ignored=r"rotary_emb\.inv_freq$",
        )

    @property
    def warnings(self) -> list[str]:
        dropout = "The model's config.json asks for attention dropout. jaxrl trains decoders without it."
        return [dropout] if self.spec.dropout else []

    @property
    def never_sampled(self) -> tuple[int, ...]:
        """The tokens that the sampler rules out, such as an image's."""
        return ()

    def decoder(self, params: Params) -> Decoder:
        return self.bind(params)

    def unembedding(self, params: Params) -> Float[Array, "vocab embed"]:
        """The output head's matrix. The logits may then be capped, by `spec.logit_cap`."""
        return self.decoder(params).unembedding

    def embed_images(self, params: Params, image_inputs: ImageInputs) -> Inserted:
        """The embeddings of the image tokens, for a model that has a vision tower."""
        raise NotImplementedError

    def forward(
        self,
        params: Params,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        until: Int[Array, "rows length"],
        image_inputs: ImageInputs | None = None,
    ) -> tuple[Hidden, KeyValues]:
        """One pass over whole rows: the final hidden states, and each layer's keys and values."""

        def attend(q: Heads, key_values: KeyValues, window: Window, _cache: None) -> Heads:
            return attend_rows(q, key_values, until, positions, self.kernel, window, self.spec.attention_cap)

        inserted = None if image_inputs is None else self.embed_images(params, image_inputs)
        return self.decoder(params)(input_ids, positions, attend, dtype=self.dtype, remat=self.remat, inserted=inserted)

    def score(self, params: Params, rows: DecoderInputs, temperature: float = 1.0) -> TokenScores:
        """Computes the log-probability of each target of `rows`, and statistics of its logits."""
        hidden, _ = self.forward(params, rows.input_ids, rows.positions, rows.until, rows.image_inputs)
        hidden, cap = at_temperature(hidden, self.spec.logit_cap, temperature)
        return token_scores(hidden, self.unembedding(params), rows.targets, soft_cap=cap)

    def logits(
        self, params: Params, hidden: Hidden, temperature: float = 1.0, head: OutputHead | None = None
    ) -> Float[Array, "rows length vocab"]:
        """All the logits of final hidden states, in float32. A `head` takes the place of the weights' own."""
        hidden, cap = at_temperature(hidden, self.spec.logit_cap, temperature)
        return soft_capped(head(hidden) if head else all_logits(hidden, self.unembedding(params)), cap)

    def forward_flops(self, tokens: int, targets: int, attended: int) -> int:
        """The FLOPs that a forward pass cannot do without, where `attended` counts visible query-key pairs."""
        spec = self.spec
        per_token = spec.width * (2 * (spec.heads + spec.kv_heads) * spec.head_dim + 3 * spec.mlp_width)
        pairs = sum(min(attended, tokens * kind.window) if kind.window else attended for kind in spec.layer_kinds)
        layers = spec.layers * tokens * per_token + pairs * 2 * spec.heads * spec.head_dim
        return 2 * (layers + targets * spec.width * spec.vocabulary)
