"""An encoder-decoder's text for held-out data."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.example import Example
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_leader
from jaxrl.devices.placement import abstract_like, local_rows, on_devices, row_sharding
from jaxrl.devices.progress import progress_bar
from jaxrl.devices.sharding import abstract_array, bytes_on_a_device, shard_count
from jaxrl.inference.search.config import GenerationConfig, read_search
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
from jaxrl.objectives.feed import Collate, Feed, KVCache, MetricNames, Predictions
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderFormat
from jaxrl.objectives.seq2seq.scores import TEXT_SCORES, text_scores

# With no gradient to keep, a device has room for more rows than it trains on.
_MICROBATCHES_AT_ONCE = 4


class PredictionFeed(Feed):
    predicts = True

    def __init__(
        self,
        collate: Collate,
        row_format: EncoderDecoderFormat,
        options: GenerationConfig,
        mesh: Mesh,
        shape: MicrobatchShape,
    ) -> None:
        super().__init__(collate)
        self._format, self._mesh = row_format, mesh
        setup, model, data = row_format.setup, row_format.model, row_format.data
        self.rows = min(round_up(setup.batch_size, shard_count(mesh, "batch")), _MICROBATCHES_AT_ONCE * shape.rows)
        self.search = read_search(setup.pretrained.generation_settings, options, model.spec, data.max_target_length)
        self._generate = compiled_search(model, mesh)

        slots = data.max_source_length + self.search.num_beams * self.search.max_new_tokens
        keys = abstract_array(mesh, cache_shape(model, self.rows, slots), model.dtype, CACHE_AXES)
        advice = "Search with fewer beams in objective.generation_config, or set objective.predict_with_generate=false."
        self.kv_cache = KVCache(2 * bytes_on_a_device(keys), advice)

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        inputs = search_inputs([], [], range(self.rows), self._format.data.max_source_length, seed=0)
        yield "generate", self._generate.lower(self.search, params, abstract_like(inputs, row_sharding(self._mesh))), 0

    def metric_names(self) -> MetricNames:
        return MetricNames(frozenset({*TEXT_SCORES, "gen_len"}))

    def predict(self, dataset: Dataset, params: Params) -> Predictions:
        examples, encoder = dataset.examples, self._format.encoder
        search, lengths = in_language(self.search, encoder), dataset.prompt_lengths.tolist()
        width = source_width(lengths, self._format.data.max_source_length)
        own_rows = local_rows(self._mesh, self.rows)
        written: dict[int, list[int]] = {}
        with progress_bar("Generating", len(examples)) as show:
            # Sources of one length end at about the same time, so few rows wait for their neighbours.
            for numbers in in_batches(sorted(range(len(lengths)), key=lambda number: -lengths[number]), self.rows):
                inputs = search_inputs(examples, numbers, own_rows, width, self._format.setup.seed)
                found = stopping.launch(self._generate, search, params, on_devices(inputs, row_sharding(self._mesh)))
                written.update(zip(numbers, found_tokens(stopping.fetch(found)), strict=False))
                show(len(written))

        lines = [
            {"place": dataset.place(number)}
            | _texts(example, encoder)
            | {"prediction": decode(written[number], search, encoder)}
            for number, example in enumerate(examples)
        ]
        texts, targets = ([line[key] for line in lines] for key in ("prediction", "target"))
        score = partial(text_scores, texts, targets, self._format.data.tgt_lang)
        scores = from_leader(lambda: stopping.anywhere(score))
        return Predictions(scores | {"gen_len": float(np.mean([len(ids) for ids in written.values()]))}, lines)


def _texts(example: Example, encoder: Seq2SeqEncoder) -> dict[str, str]:
    """The source and the target as they were written, or else as their tokens read."""
    if example.record:
        return dict(example.record.fields)
    parts = [ids.tolist() for ids in (example.prompt, *example.answers)]
    texts = encoder.tokenizer.decode(parts, skip_special_tokens=True)
    return dict(zip(("source", "target"), texts, strict=True))
