"""On-policy distillation's rows and feed: the student completes each prompt of a batch once."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.data.example import Example, Ids
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.placement import abstract_like, row_sharding
from jaxrl.inference.replies import ReplyReader, reply_reader
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.distill.config import DistillConfig
from jaxrl.objectives.feed import Collate, Feed, MetricNames, Pending, TrainerState, Updates
from jaxrl.objectives.rollout import Rollout, RolloutSeconds, rollout_metric_names
from jaxrl.objectives.sampling.config import Draw
from jaxrl.objectives.sampling.format import SampledFormat
from jaxrl.objectives.sampling.sampler import GroupSampler
from jaxrl.objectives.setup import Setup


class CompletionFormat(SampledFormat):
    """A prompt has one completion."""

    answer_names = ("completion",)

    def __init__(self, setup: Setup[LanguageModel], config: DistillConfig, teacher_rows: int) -> None:
        super().__init__(setup, config.max_completion_length, group_size=1)
        # The teacher could not read a token of the student's padding for which it has no row.
        if unreadable := range(teacher_rows, self.model.spec.vocabulary):
            spec: Any = replace(self.model.spec, never_sampled=(*self.model.never_sampled, *unreadable))
            self.model = replace(self.model, spec=spec)

    def stand_ins(self, example: Example, row_length: int) -> list[Example]:
        return [completed(example, np.zeros(self._completion, np.int32))]


def completed(prompt: Example, completion: Ids) -> Example:
    return replace(prompt, answers=(completion,), trained=np.ones(len(completion), bool))


class CompletionFeed(Feed):
    samples = True

    def __init__(
        self,
        config: DistillConfig,
        row_format: CompletionFormat,
        collate: Collate,
        mesh: Mesh,
        datasets: Sequence[Dataset],
    ) -> None:
        super().__init__(collate)
        self._shown, self._pretrained, self._mesh = config.num_completions_to_log, row_format.setup.pretrained, mesh
        self._sampler = GroupSampler(config, Draw(1, config.temperature), row_format, mesh, datasets)
        self.kv_cache = self._sampler.kv_cache

    def prepare(self, examples: Sequence[Example], number: int, *, training: bool) -> Pending:
        parts = self._sampler.parts(examples)

        def roll_out(params: Params, state: TrainerState) -> Updates:
            # The last update may still be running, and its time is not the sampler's.
            jax.block_until_ready(params)
            started = time.perf_counter()
            drawn = self._sampler.draw(params, examples, number, training=training, parts=parts)
            seconds = RolloutSeconds(sampling=time.perf_counter() - started)
            completions = [tokens[:length] for (tokens,), (length,) in zip(drawn.tokens, drawn.lengths, strict=True)]
            whole = list(map(completed, examples, completions))
            samples = list(map(self._sample, whole[: self._shown if training else None], drawn.finished[:, 0]))
            rollout = Rollout.unjudged(drawn.lengths, drawn.finished)
            return Updates([self._collate(whole)._replace(rollout=rollout, samples=samples, seconds=seconds)])

        return roll_out

    def metric_names(self) -> MetricNames:
        return MetricNames(rollout_metric_names((), group=1))

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        part = abstract_like(self._sampler.blank_part(), row_sharding(self._mesh))
        return self._sampler.lowered("sample", params, part)

    @cached_property
    def _reader(self) -> ReplyReader:
        return reply_reader(self._pretrained.tokenizer, self._pretrained.stop_ids)

    def _sample(self, example: Example, finished: np.bool_) -> dict[str, Any]:
        """A line of `completions.jsonl`."""
        assert example.record
        return {
            "source": example.record.place,
            "prompt": example.record.content("prompt"),
            "completion": self._reader.text(example.answers[0].tolist(), example.prompt.tolist()),
            "finished": bool(finished),
        }
