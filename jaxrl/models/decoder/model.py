"""A decoder, as the objectives and the sampler run it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.collate.rows import DecoderInputs, ImageInputs
from jaxrl.models.base import Model, Params
from jaxrl.models.decoder.attention import attend_rows
from jaxrl.models.decoder.context import (
    Hidden,
    KeyValues,
    LayerContext,
    Routing,
    Sinks,
    StackOutputs,
    Window,
    routing_of,
)
from jaxrl.models.decoder.families import read_spec
from jaxrl.models.decoder.flops import layer_flops
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.decoder.transformer import WIDEST, Decoder, Inserted, build_decoder
from jaxrl.models.layers import Heads, all_logits
from jaxrl.models.naming import Naming
from jaxrl.ops.lineage import continued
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
        return build_decoder(self.spec)

    @cached_property
    def naming(self) -> Naming:
        spec = self.spec
        own = Naming(
            rules=((r"^(?!lm_head\.|score\.)", spec.prefix),),
            copies={"lm_head.weight": f"{spec.prefix}embed_tokens.weight"} if spec.tied else {},
            ignored=r"rotary_emb\.inv_freq$",
        )
        return own.then(spec.layer_naming)

    @property
    def is_reward_model(self) -> bool:
        return self.spec.has_score_head

    @property
    def warnings(self) -> list[str]:
        spec = self.spec
        found = [f"The model's config.json asks for {key}. jaxrl trains decoders without it." for key in spec.dropouts]
        if (rope := spec.layer_kinds[0].rope) and rope.frequencies == rope.long_frequencies:
            found.append(
                f"A sequence may be longer than {rope.original_length} tokens, so all of them, short ones too, get "
                "LongRoPE's long factors. To get the short ones, lower the run's length limits to that."
            )
        return found

    @property
    def never_sampled(self) -> tuple[int, ...]:
        """The tokens that the sampler rules out, such as an image's."""
        return self.spec.never_sampled

    def for_length(self, length: int) -> Self:
        kinds = tuple(kind._replace(rope=kind.rope and kind.rope.for_length(length)) for kind in self.spec.layer_kinds)
        spec: Any = replace(self.spec, layer_kinds=kinds)
        return self if spec == self.spec else replace(self, spec=spec)

    def decoder(self, params: Params) -> Decoder:
        return self.bind(params)

    def unembedding(self, params: Params) -> Float[Array, "vocab embed"]:
        """The output head's matrix. The logits may then be capped, by `spec.logit_cap`."""
        return self.decoder(params).unembedding

    def embed_images(self, params: Params, image_inputs: ImageInputs, until: Int[Array, "rows length"]) -> Inserted:
        """The embeddings of the image tokens, for a model that has a vision tower."""
        raise NotImplementedError

    def visible_since(self, inserted: Inserted | None, window: Window) -> Int[Array, "rows length"] | None:
        """The first query that sees each key, in a layer with that `window`. None if no query looks ahead."""
        since = None if inserted is None else inserted.since
        if since is None or self.spec.two_way_images != "windowed":
            return since
        return None if window is None else jnp.where(window < WIDEST, since, jnp.arange(since.shape[1]))

    def forward(
        self,
        params: Params,
        input_ids: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        until: Int[Array, "rows length"],
        image_inputs: ImageInputs | None = None,
        copies: Int[Array, "rows length"] | None = None,
    ) -> tuple[Hidden, StackOutputs]:
        """One pass over whole rows: the final hidden states, and what else the layers gave.

        `copies` is as in `DecoderInputs`. By default no token is padding.
        """
        inserted = None if image_inputs is None else self.embed_images(params, image_inputs, until)

        def attend(q: Heads, key_values: KeyValues, window: Window, sinks: Sinks) -> Heads:
            cap, since = self.spec.attention_cap, self.visible_since(inserted, window)
            return attend_rows(q, key_values, until, positions, self.kernel, window, cap, sinks, since)

        copies = jnp.ones_like(input_ids) if copies is None else copies
        context = LayerContext(attend, continued(until, copies > 0), copies, self.kernel)
        decoder = self.decoder(params)
        return decoder(input_ids, positions, context, dtype=self.dtype, remat=self.remat, inserted=inserted)

    def score(self, params: Params, rows: DecoderInputs, temperature: float = 1.0) -> TokenScores:
        """Computes the log-probability of each target of `rows`, and statistics of its logits."""
        return self.score_and_route(params, rows, temperature)[0]

    def score_and_route(
        self, params: Params, rows: DecoderInputs, temperature: float = 1.0
    ) -> tuple[TokenScores, Routing | None]:
        """`score`, and the routing of the same pass if the model has experts."""
        hidden, outputs = self.forward(
            params, rows.input_ids, rows.positions, rows.until, rows.image_inputs, rows.copies
        )
        hidden, cap = at_temperature(hidden, self.spec.logit_cap, temperature)
        return token_scores(hidden, self.unembedding(params), rows.targets, soft_cap=cap), routing_of(outputs)

    def rewards_and_route(
        self, params: Params, rows: DecoderInputs
    ) -> tuple[Float[Array, "rows length"], Routing | None]:
        """A reward model's score after each input of `rows`, in float32, and the routing if it has experts."""
        hidden, outputs = self.forward(
            params, rows.input_ids, rows.positions, rows.until, rows.image_inputs, rows.copies
        )
        return self.logits(params, hidden)[..., 0], routing_of(outputs)

    def logits(
        self, params: Params, hidden: Hidden, temperature: float = 1.0, head: OutputHead | None = None
    ) -> Float[Array, "rows length vocab"]:
        """All the logits of final hidden states, in float32. A `head` takes the place of the weights' own."""
        hidden, cap = at_temperature(hidden, self.spec.logit_cap, temperature)
        return soft_capped(head(hidden) if head else all_logits(hidden, self.unembedding(params)), cap)

    def forward_flops(self, tokens: int, targets: int, attended: int) -> int:
        """The FLOPs that a forward pass cannot do without, where `attended` counts visible query-key pairs."""
        spec = self.spec
        layers = sum(layer_flops(spec, kind, tokens, attended) for kind in spec.layer_kinds)
        return layers + 2 * targets * spec.width * (1 if spec.has_score_head else spec.vocabulary)
