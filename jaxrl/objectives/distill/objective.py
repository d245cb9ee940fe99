"""Knowledge distillation, on the student's own samples or on given answers (Agarwal et al. 2024, arXiv:2306.13649)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jax.sharding import Mesh

from jaxrl.collate.rows import DecoderInputs, Packed, decoder_rows
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.records.columns import ANSWERS
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.models.decoder.context import Routing, routing_of
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import AuxiliaryModel, Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.distill.config import DistillConfig
from jaxrl.objectives.distill.feed import CompletionFeed, CompletionFormat
from jaxrl.objectives.distill.teacher import open_teacher
from jaxrl.objectives.feed import Feed
from jaxrl.objectives.formats.decoder import PackedFormat
from jaxrl.objectives.formats.sequences import SequenceFormat, draft_sequence
from jaxrl.objectives.router import router_sums
from jaxrl.objectives.sampling.format import read_prompt
from jaxrl.objectives.setup import Setup
from jaxrl.ops.divergence import Logits, token_divergences
from jaxrl.ops.masking import IGNORE

TEACHER = "teacher"


class Distill(Objective[DistillConfig, PackedFormat]):
    model_class = LanguageModel

    def __init__(self, config: DistillConfig, setup: Setup[LanguageModel]) -> None:
        self.record_kind = "prompt" if config.on_policy else "sft"
        self._teacher_files, self._teacher = open_teacher(config, setup)
        super().__init__(config, setup)

    def make_format(self) -> PackedFormat:
        if self.config.on_policy:
            return CompletionFormat(self.setup, self.config, self._teacher.spec.vocabulary)
        return SequenceFormat(self.setup)

    def encode(self, record: Record) -> Draft:
        if not self.config.on_policy:
            return draft_sequence(self.format.encoder, record, "objective.on_policy=false")
        prompt = read_prompt(record)
        # The fields that the prompt was made from are still there. Only answers are worth reporting as unused.
        record.used.update(record.fields.keys() - {*ANSWERS, "chosen", "rejected"})
        draft = self.format.encoder.prompt(record, prompt)
        for_the_log = replace(record, fields={"prompt": record.fields["prompt"]})
        return draft.then(lambda example: replace(example, record=for_the_log))

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"tokens": sum(int(example.trained.sum()) for example in examples)}

    def loss(self, params: Params, microbatch: Microbatch[Packed], context: Context) -> Losses:
        rows = decoder_rows(microbatch.rows)
        scored = rows.targets != IGNORE
        teacher, _ = _forward(self._teacher, context.auxiliary[TEACHER], rows)
        student, routing = _forward(self.setup.model, params, rows)
        divergence, entropy = token_divergences(student, teacher, scored, self.config.beta, self.config.temperature)
        terms, metrics = {"tokens": masked_sum(divergence, scored)}, {"entropy": masked_sum(entropy, scored)}
        return Losses(terms, metrics, routing=router_sums(routing))

    def auxiliary_models(self) -> dict[str, AuxiliaryModel]:
        return {TEACHER: AuxiliaryModel(self._teacher_files, self._teacher)}

    def make_feed(self, mesh: Mesh, shape: MicrobatchShape, datasets: Sequence[Dataset]) -> Feed:
        if isinstance(self.format, CompletionFormat):
            return CompletionFeed(self.config, self.format, partial(self.collate, shape=shape), mesh, datasets)
        return super().make_feed(mesh, shape, datasets)

    def resume_facts(self) -> dict[str, list[str] | list[int]]:
        facts: dict[str, list[str] | list[int]] = {"teacher_weights": [self._teacher_files.digest[:12]]}
        if self.config.on_policy:
            facts["stop_ids"] = list(self.setup.pretrained.stop_ids)
        return facts


def _forward(model: LanguageModel, params: Params, rows: DecoderInputs) -> tuple[Logits, Routing | None]:
    hidden, outputs = model.forward(params, rows.input_ids, rows.positions, rows.until, rows.image_inputs, rows.copies)
    return Logits(hidden, model.unembedding(params), model.spec.logit_cap), routing_of(outputs)
