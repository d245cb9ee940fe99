"""An encoder-decoder's text for held-out data."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.example import Example
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader
from jaxrl.devices.placement import abstract_like, on_devices
from jaxrl.devices.progress import progress_bar
from jaxrl.devices.sharding import abstract_array, bytes_on_a_device, shard_count
from jaxrl.inference.search.config import read_search
from jaxrl.inference.search.decoding import CACHE_AXES, cache_shape
from jaxrl.inference.search.inputs import (
    compiled_search,
    decode,
    found_tokens,
    in_language,
    search_inputs,
    source_width,
)
from jaxrl.models.base import Params
from jaxrl.objectives.feed import Feed, Predictions
from jaxrl.objectives.seq2seq.objective import Seq2Seq
from jaxrl.objectives.seq2seq.scores import text_scores
from jaxrl.training.job import Job
from jaxrl.training.step import Programs

# With no gradient to keep, a device has room for more rows than it trains on.
_MICROBATCHES_AT_ONCE = 4


class PredictionFeed(Feed):
    def __init__(self, job: Job, grid: MicrobatchShape, programs: Programs) -> None:
        super().__init__(job, grid)
        assert isinstance(job.objective, Seq2Seq)
        self.objective, self.programs, config = job.objective, programs, job.objective.config
        self.predicts = config.predict_with_generate
        whole_batch = round_up(job.objective.batch_size, shard_count(job.mesh, "batch"))
        self.rows = min(whole_batch, _MICROBATCHES_AT_ONCE * grid.rows)
        self._generate = compiled_search(job.objective.model, job.mesh)
        if self.predicts:
            settings, length = job.pretrained.generation_settings, job.config.data.max_target_length
            self.search = read_search(settings, config.generation_config, job.objective.model.spec, length)

    @property
    def cache_bytes(self) -> int:
        if not self.predicts:
            return 0
        slots = self.job.config.data.max_source_length + self.search.num_beams * self.search.max_new_tokens
        shape = cache_shape(self.objective.model, self.rows, slots)
        return 2 * bytes_on_a_device(abstract_array(self.job.mesh, shape, self.job.model.dtype, CACHE_AXES))

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered]]:
        if self.predicts:
            inputs = search_inputs([], [], range(self.rows), self.job.config.data.max_source_length, seed=0)
            yield "generate", self._generate.lower(self.search, params, abstract_like(inputs, self.programs.by_rows))

    def predict(self, dataset: Dataset, params: Params) -> Predictions:
        if not self.predicts:
            return Predictions({}, [])
        examples, encoder = dataset.examples, self.objective.encoder()
        search, lengths = in_language(self.search, encoder), dataset.prompt_lengths.tolist()
        width = source_width(lengths, self.job.config.data.max_source_length)
        own_rows = self.programs.local_rows(self.rows)
        written: dict[int, list[int]] = {}
        with progress_bar("Generating", len(examples)) as show:
            # Sources of one length end at about the same time, so few rows wait for their neighbours.
            for numbers in in_batches(sorted(range(len(lengths)), key=lambda number: -lengths[number]), self.rows):
                inputs = search_inputs(examples, numbers, own_rows, width, self.objective.seed)
                found = stopping.launch(self._generate, search, params, on_devices(inputs, self.programs.by_rows))
                written.update(zip(numbers, found_tokens(stopping.fetch(found)), strict=False))
                show(len(written))

        lines = [
            {"place": dataset.place(number)}
            | _texts(example, encoder)
            | {"prediction": decode(written[number], search, encoder)}
            for number, example in enumerate(examples)
        ]
        texts, targets = ([line[key] for line in lines] for key in ("prediction", "target"))
        score = partial(text_scores, texts, targets, self.job.config.data.tgt_lang)
        scores = from_leader(lambda: stopping.anywhere(score))
        return Predictions(scores | {"gen_len": float(np.mean([len(ids) for ids in written.values()]))}, lines)


def _texts(example: Example, encoder: Seq2SeqEncoder) -> dict[str, str]:
    """The source and the target as they were written, or else as their tokens read."""
    if example.record:
        return dict(example.record.fields)
    parts = [ids.tolist() for ids in (example.prompt, *example.answers)]
    texts = encoder.tokenizer.decode(parts, skip_special_tokens=True)
    return dict(zip(("source", "target"), texts, strict=True))
