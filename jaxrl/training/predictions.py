"""An encoder-decoder's text for held-out data, or for a few prompts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from jaxrl.collate.seq2seq import Padded
from jaxrl.data.config import DataConfig
from jaxrl.data.dataset import Dataset
from jaxrl.data.example import Example, check_vocabulary
from jaxrl.data.order import in_batches
from jaxrl.data.packing import Grid, round_up
from jaxrl.data.records import Dropped, Record
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.seq2seq.padding import pad_tokens
from jaxrl.errors import RunError, UserError
from jaxrl.models.base import Params
from jaxrl.models.pretrained import Pretrained
from jaxrl.models.seq2seq.decoding import CACHE_AXES, cache_shape
from jaxrl.models.seq2seq.generation import GenerationConfig, Search, read_search
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.seq2seq.search import Found, generate
from jaxrl.models.sharding import partition, shard_count
from jaxrl.objectives.seq2seq.objective import Seq2Seq
from jaxrl.objectives.seq2seq.scores import text_scores
from jaxrl.training.feed import Feed, Predictions, placed
from jaxrl.training.hosts import from_leader
from jaxrl.training.job import Job
from jaxrl.training.progress import progress_bar
from jaxrl.training.step import Programs

_WIDTH_MULTIPLE = 16
# With no gradient to keep, a device has room for more rows than it trains on.
_MICROBATCHES_AT_ONCE = 4


class PredictionFeed(Feed):
    def __init__(self, job: Job, grid: Grid, programs: Programs) -> None:
        super().__init__(job, grid)
        assert isinstance(job.objective, Seq2Seq)
        self.objective, self.programs, config = job.objective, programs, job.objective.config
        self.predicts = config.predict_with_generate
        self.rows = min(
            round_up(job.objective.batch_size, shard_count(job.mesh, "batch")), _MICROBATCHES_AT_ONCE * grid.rows
        )
        self._generate = _compiled(job.objective.model, job.mesh, job.config.train.seed)
        if self.predicts:
            settings, length = job.pretrained.generation_settings, job.config.data.max_target_length
            self.search = read_search(settings, config.generation_config, job.model.spec, length)

    @property
    def cache_bytes(self) -> int:
        if not self.predicts:
            return 0
        slots = self.job.config.data.max_source_length + self.search.num_beams * self.search.max_new_tokens
        mesh, shape = self.job.mesh, cache_shape(self.objective.model, self.rows, slots)
        shard = NamedSharding(mesh, partition(mesh, shape, CACHE_AXES)).shard_shape(shape)
        return 2 * math.prod(shard) * np.dtype(self.job.model.dtype).itemsize

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered]]:
        if self.predicts:
            inputs = _inputs([], [], range(self.rows), self.job.config.data.max_source_length)
            yield "generate", self._generate.lower(self.search, params, *placed(inputs, self.programs.by_rows))

    def predict(self, dataset: Dataset, params: Params) -> Predictions:
        if not self.predicts:
            return Predictions({}, [])
        examples, encoder = dataset.examples, self.objective.encoder()
        search, lengths = _in_language(self.search, encoder), dataset.prompt_lengths.tolist()
        width, own_rows = _width(lengths, self.job.config.data.max_source_length), self.programs.local_rows(self.rows)
        written: dict[int, list[int]] = {}
        with progress_bar("Generating", len(examples)) as show:
            # Sources of one length end at about the same time, so few rows wait for their neighbours.
            for numbers in in_batches(sorted(range(len(lengths)), key=lambda number: -lengths[number]), self.rows):
                inputs = _inputs(examples, numbers, own_rows, width)
                found = self._generate(
                    search, params, *jax.make_array_from_process_local_data(self.programs.by_rows, inputs)
                )
                written.update(zip(numbers, _tokens(found), strict=False))
                show(len(written))

        lines = [
            {"place": dataset.place(number)}
            | _texts(example, encoder)
            | {"prediction": _decode(written[number], search, encoder)}
            for number, example in enumerate(examples)
        ]
        texts, targets = ([line[key] for line in lines] for key in ("prediction", "target"))
        scores = from_leader(lambda: text_scores(texts, targets, self.job.config.data.tgt_lang))
        return Predictions(scores | {"gen_len": float(np.mean([len(ids) for ids in written.values()]))}, lines)


def answer(
    pretrained: Pretrained,
    model: EncoderDecoder,
    mesh: Mesh,
    params: Params,
    sources: Sequence[str],
    changes: GenerationConfig,
    *,
    seed: int = 0,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
) -> list[str]:
    """The text for each source, by the model's generation config with `changes`. Every host calls it alike."""
    positions, default_length = model.spec.max_positions, DataConfig().max_target_length
    encoder = Seq2SeqEncoder(
        pretrained.tokenizer, DataConfig(max_source_length=positions, src_lang=src_lang, tgt_lang=tgt_lang)
    )
    search = _in_language(read_search(pretrained.generation_settings, changes, model.spec, default_length), encoder)
    examples = [_encode(source, encoder, model) for source in sources]
    rows = range(len(examples))
    inputs = _inputs(examples, rows, rows, _width([len(example.prompt) for example in examples], positions))
    return [_decode(ids, search, encoder) for ids in _tokens(_compiled(model, mesh, seed)(search, params, *inputs))]


def _encode(source: str, encoder: Seq2SeqEncoder, model: EncoderDecoder) -> Example:
    record = Record({"source": source}, 1, "The prompt")
    try:
        example = encoder.finish(encoder.pair(record, needs_target=False))
    except Dropped as reason:
        raise UserError(f"Cannot generate, because {reason}. Give it some text.") from None
    if example.cuts:
        length = len(example.prompt) + len(example.cuts[0].tokens)
        raise UserError(
            f"The prompt has {length} tokens, but the model has {len(example.prompt)} positions. Shorten it."
        )
    check_vocabulary(example, record, model.spec.vocabulary)
    return example


def _compiled(model: EncoderDecoder, mesh: Mesh, seed: int) -> Any:
    def run(search: Search, params: Params, sources: Padded, numbers: Int[Array, " rows"]) -> Found:
        # A key follows from the seed and the source's place in the data, and so is the same on any mesh.
        keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(np.uint32(seed))))(numbers)
        return generate(model, search, params, sources, keys, unroll=mesh.devices.flat[0].platform == "cpu")

    return model.jit(run, mesh, static_argnums=0, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _in_language(search: Search, encoder: Seq2SeqEncoder) -> Search:
    """Starts as the targets do in training: mBART-25 from its language, and mBART-50 from EOS and its language."""
    if not encoder.languages:
        return search
    opening, closing = encoder.target_frame
    return replace(
        search, start_id=closing[-1], forced_bos_token_id=opening[0] if opening else search.forced_bos_token_id
    )


def _width(lengths: Sequence[int], limit: int) -> int:
    return min(round_up(max(lengths), _WIDTH_MULTIPLE), limit)


def _inputs(
    examples: Sequence[Example], numbers: Sequence[int], rows: Sequence[int], width: int
) -> tuple[Padded, Int[np.ndarray, " rows"]]:
    """Some `rows` of a batch that holds the examples `numbers`, and then filler."""
    sources = [examples[numbers[row]].prompt if row < len(numbers) else np.zeros(0, np.int32) for row in rows]
    return pad_tokens(sources, width), np.array([numbers[row] if row < len(numbers) else 0 for row in rows], np.uint32)


def _tokens(found: Found) -> list[list[int]]:
    tokens, lengths, is_sound = jax.device_get(found)
    if not is_sound:
        raise RunError(
            "The model's probabilities are non-finite. Check its weights, lower optimizer.learning_rate, "
            "or set model.dtype=float32."
        )
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


def _decode(ids: list[int], search: Search, encoder: Seq2SeqEncoder) -> str:
    # Neither a stop token nor a language need be special to the tokenizer.
    marks = {*search.stop_ids, *encoder.languages.values()}
    return str(encoder.tokenizer.decode([id for id in ids if id not in marks], skip_special_tokens=True)).strip()


def _texts(example: Example, encoder: Seq2SeqEncoder) -> dict[str, str]:
    """The source and the target as they were written, or else as their tokens read."""
    if example.record:
        return dict(example.record.fields)
    texts = encoder.tokenizer.decode(
        [ids.tolist() for ids in (example.prompt, *example.answers)], skip_special_tokens=True
    )
    return dict(zip(("source", "target"), texts, strict=True))
