"""DPO for decoders and for encoder-decoders. Either scores both answers of a pair in one forward pass."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.collate.rows import PADDING, PROMPT, decoder_rows, sum_by_answer
from jaxrl.collate.seq2seq import Seq2SeqRows
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import read_pair
from jaxrl.data.records.record import Record
from jaxrl.data.seq2seq.fields import plain_text
from jaxrl.data.text.drafts import Draft
from jaxrl.errors import UserError
from jaxrl.losses.weighted import WeightedSum
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.objectives.base import REFERENCE, AuxiliaryModel, F, Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.dpo.config import DPOConfig
from jaxrl.objectives.dpo.terms import load_custom_losses, preference_losses
from jaxrl.objectives.formats.decoder import DecoderFormat
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderFormat
from jaxrl.objectives.formats.pairs import PAIR, ConcatenatedFormat, SharedPromptFormat
from jaxrl.objectives.reference import open_reference
from jaxrl.objectives.router import RouterSums, router_sums
from jaxrl.objectives.setup import Setup
from jaxrl.ops.masking import IGNORE
from jaxrl.ops.output_head import TokenScores

_PROMPT_PART = 2


class PairScores(NamedTuple):
    """All are 0 for the pairs of other microbatches. Where the prompt is scored too, it follows the two answers."""

    sums: TokenScores
    """Each score, summed over an answer."""
    lengths: Float[Array, "pairs parts"]
    routing: RouterSums | None = None


class DPO(Objective[DPOConfig, F]):
    """From the scores of a batch's pairs to its loss. A subclass scores them."""

    record_kind = "preference"

    def __init__(self, config: DPOConfig, setup: Setup[Any]) -> None:
        super().__init__(config, setup)
        self._custom_losses = load_custom_losses(config)
        self._reference_files, self._reference = open_reference(config.ref_model, setup)

    @abstractmethod
    def score(self, model: Any, params: Params, rows: Any) -> PairScores:
        """Scores the pairs of one microbatch."""

    def reference_logps(self, params: Params, microbatch: Microbatch[Any]) -> Float[Array, "pairs 2"]:
        return self.score(self._reference, params, microbatch.rows).sums.logps[:, :2]

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        chosen_tokens = sum(int(example.trained[: len(example.answers[0])].sum()) for example in examples)
        return {"pairs": len(examples), "chosen_tokens": chosen_tokens}

    def loss(self, params: Params, microbatch: Microbatch[Any], context: Context) -> Losses:
        if self.config.is_reference_free:
            ref_logps = None
        elif self.config.precompute_ref_log_probs:
            ref_logps = jnp.asarray(microbatch.shared[REFERENCE])
        else:
            ref_logps = self.reference_logps(context.auxiliary[REFERENCE], microbatch)
        scores, lengths, routing = self.score(self.setup.model, params, microbatch.rows)
        prompt_nll = None
        if lengths.shape[1] > _PROMPT_PART:
            prompt_nll = WeightedSum(-scores.logps[:, _PROMPT_PART].sum(), lengths[:, _PROMPT_PART].sum())
        answers = TokenScores(*(values[:, :2] for values in scores))
        losses = preference_losses(self.config, self._custom_losses, answers, lengths[:, :2], ref_logps, prompt_nll)
        return losses._replace(routing=routing)

    def auxiliary_models(self) -> dict[str, AuxiliaryModel]:
        if self.config.is_reference_free:
            return {}
        precompute = self.reference_logps if self.config.precompute_ref_log_probs else None
        freed_by = "objective.precompute_ref_log_probs=true"
        return {REFERENCE: AuxiliaryModel(self._reference_files, self._reference, precompute, freed_by)}

    def resume_facts(self) -> dict[str, list[str] | list[int]]:
        return {"losses": [loss.version for loss in self._custom_losses.values()]} if self._custom_losses else {}


class DecoderDPO(DPO[DecoderFormat[Any]]):
    model_class = LanguageModel

    def make_format(self) -> DecoderFormat[Any]:
        if self.config.layout == "concatenated":
            return ConcatenatedFormat(self.setup, self._scores_prompt)
        return SharedPromptFormat(self.setup, self._scores_prompt)

    def encode(self, record: Record) -> Draft:
        return self.format.encoder.answers(record, *read_pair(record))

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        weights = super().term_weights(examples)
        if self._scores_prompt:
            placeholders = self.format.model.never_sampled
            prompts = sum(np.isin(example.prompt[1:], placeholders, invert=True).sum() for example in examples)
            weights["prompt_and_chosen_tokens"] = prompts + weights["chosen_tokens"]
        return weights

    def score(self, model: LanguageModel, params: Params, rows: Any) -> PairScores:
        packed = self.format.packed(rows)
        inputs = decoder_rows(packed)
        part = jnp.where(packed.answer == PROMPT, _PROMPT_PART, packed.answer)
        parts = packed._replace(answer=part, trained=inputs.targets != IGNORE)
        scores, routing = model.score_and_route(params, inputs)
        *sums, lengths = (
            sum_by_answer(values, parts, self.setup.batch_size, 3 if self._scores_prompt else 2)
            for values in (*scores, jnp.ones(packed.tokens.shape))
        )
        return PairScores(TokenScores(*sums), lengths, router_sums(routing))

    @property
    def _scores_prompt(self) -> bool:
        """ORPO's cross-entropy covers a decoder's prompt, as it does in TRL."""
        return "orpo" in self.config.loss_type and not self.config.orpo_completion_only


class EncoderDecoderDPO(DPO[EncoderDecoderFormat]):
    """The encoder reads a prompt once. There is no dropout, so that the policy starts out equal to the reference."""

    model_class = EncoderDecoder

    def make_format(self) -> EncoderDecoderFormat:
        if self.config.changed("layout"):
            raise UserError("objective.layout has no effect: an encoder-decoder reads each prompt once. Leave it out.")
        return EncoderDecoderFormat(self.setup, PAIR)

    def encode(self, record: Record) -> Draft:
        encoder = self.format.encoder
        encoder.refuse_unread_languages(record)
        prompt, answers = read_pair(record)
        parts = replace(record, fields={"prompt": prompt, **answers})

        def note_equal_answers(example: Example) -> Example:
            if np.array_equal(example.answers[0], example.answers[1]):
                equal = answers["chosen"] == answers["rejected"] or not any(cut.part for cut in example.cuts)
                record.notes.add("the answers are equal" if equal else "the answers differ only after the cut")
            return example

        return encoder.texts(record, *(plain_text(parts, name) for name in parts.fields)).then(note_equal_answers)

    def score(self, model: EncoderDecoder, params: Params, rows: Seq2SeqRows) -> PairScores:
        assert rows.targets is not None
        batch_size = self.setup.batch_size
        scores = model.score(params, *self.format.forward(params, rows, model=model))
        pairs = jnp.where(rows.ids == PADDING, batch_size, rows.ids)
        *sums, lengths = (
            jnp.zeros((batch_size, 2)).at[pairs].add(values.sum(-1, dtype=jnp.float32), mode="drop")
            for values in (*scores, rows.targets.mask)
        )
        return PairScores(TokenScores(*sums), lengths)
