"""XLNet's rows: a batch holds the next row of every stream, and each stream has a memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Key

from jaxrl.collate.permutation import PermutationBatch, permutation_batch
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.batching.streams import StreamRow, StreamShape
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.sharding import abstract_array
from jaxrl.errors import UserError
from jaxrl.models.xlnet.memory import AXES, Memory
from jaxrl.models.xlnet.model import PermutationModel
from jaxrl.objectives.batches import BatchStats, Microbatch, training_keys
from jaxrl.objectives.display.lengths import Lengths, histogram
from jaxrl.objectives.display.masks import evenly
from jaxrl.objectives.display.shown import Histogram, Row
from jaxrl.objectives.display.spelling import Member
from jaxrl.objectives.display.streams import show_stream_row
from jaxrl.objectives.formats.base import Layout, RowFormat
from jaxrl.objectives.plm.config import PLMConfig
from jaxrl.objectives.plm.corpus import Corpus, row_example
from jaxrl.objectives.plm.microbatches import StreamMicrobatch
from jaxrl.objectives.setup import Setup


class StreamFormat(RowFormat[PermutationModel, StreamRow]):
    """A row goes on from the one before it, so `data.shuffle` applies to the documents."""

    spans_records = True

    def __init__(self, setup: Setup[PermutationModel], config: PLMConfig) -> None:
        super().__init__(setup)
        self._config, self._streams = config, setup.batch_size
        self.sizes = config.sizes(self.data.max_length)
        if config.bi_data and self._streams % 2:
            raise UserError(
                f"train.batch_size is {self._streams}, but objective.bi_data reverses half of the streams. "
                "Make it even, or set objective.bi_data=false."
            )

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.setup.pretrained.tokenizer, self.setup.pretrained.name, self.model.spec.vocabulary)

    @property
    def data_keys(self) -> Sequence[str]:
        return ["max_length"]

    @property
    def default_microbatch_size(self) -> int:
        return max(1024 // self.data.max_length, 1)

    def abstract_carry(self, mesh: Mesh) -> Memory | None:
        """Every stream's memory, in the streams' order, whatever the mesh and the microbatches."""
        if not self.sizes.mem_len:
            return None
        empty = jax.eval_shape(lambda: self.model.empty_memory(self._streams, self.sizes.mem_len))
        return jax.tree.map(lambda x, axes: abstract_array(mesh, x.shape, x.dtype, axes), empty, AXES)

    def arrange(self, dataset: Dataset) -> Dataset:
        shape = StreamShape(
            streams=self._streams,
            length=self.data.max_length,
            reuse_len=self.sizes.reuse_len,
            mem_len=self.sizes.mem_len,
            bi_data=self._config.bi_data,
            sep_id=self.corpus.sep_id,
            cls_id=self.corpus.cls_id,
        )
        return self.corpus.arrange(dataset, shape, self.setup.seed, shuffle=self.data.shuffle)

    def largest_example(self, row_length: int) -> Example:
        ids, no = np.zeros(row_length, np.int32), np.array(False)
        return row_example(StreamRow(ids, ids, ids > 0, no, no))

    def collate(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[list[Microbatch[StreamRow]], BatchStats]:
        """`examples` holds the next row of every stream, in the streams' order."""
        filler = [self.largest_example(shape.length)] * (round_up(self._streams, shape.rows) - len(examples))
        rows = [StreamRow(**example.extras) for example in (*examples, *filler)]
        # Every row ends with these two. They are passed as data, so that a plan needs no tokenizer.
        special = {"sep_id": rows[0].input_ids[-2], "cls_id": rows[0].input_ids[-1]}
        microbatches = []
        for index in range(len(rows) // shape.rows):
            own = StreamMicrobatch(index, shape.rows, self._streams).members()[np.array(shape.local_rows)]
            stacked = StreamRow(*map(np.stack, zip(*(rows[stream] for stream in own), strict=True)))
            microbatches.append(Microbatch(stacked, special | {"index": np.int32(index)}))
        tokens = self._streams * shape.length
        flops = self._streams * self.model.forward_flops(shape.length, self.sizes.mem_len, self.sizes.num_predict)
        return microbatches, BatchStats(tokens, tokens, len(rows) * shape.length, flops)

    def streams_of(self, microbatch: Microbatch[StreamRow]) -> StreamMicrobatch:
        return StreamMicrobatch(microbatch.shared["index"], len(microbatch.rows.input_ids), self._streams)

    def draw(self, microbatch: Microbatch[StreamRow], key: Key[Array, ""]) -> PermutationBatch:
        """Draws each row's targets and order, which follow from the step's key and its stream."""
        rows, shared = jax.tree.map(jnp.asarray, microbatch)
        return permutation_batch(
            jax.vmap(jax.random.fold_in, (None, 0))(key, self.streams_of(microbatch).members()),
            rows.input_ids,
            word_starts=rows.word_starts,
            num_predict=self.sizes.num_predict,
            reuse_len=self.sizes.reuse_len,
            sep_id=shared["sep_id"],
            cls_id=shared["cls_id"],
            **self._config.model_dump(include={"perm_size", "mask_alpha", "mask_beta"}),
        )

    def histograms(self, lengths: Lengths) -> list[Histogram]:
        return [histogram("line", lengths.prompts)]

    def layouts(self, examples: Iterable[Example]) -> list[Layout]:
        return [Layout("streams", {})]

    def _show(self, members: Sequence[Member], shape: MicrobatchShape, count: int) -> Iterator[list[Row]]:
        # A draw follows from the stream alone, so one row to a microbatch gives what any mesh does.
        microbatches, _ = self.collate([member.example for member in members], replace(shape, rows=1, local_rows=(0,)))
        draw = jax.jit(lambda microbatch: self.draw(microbatch, training_keys(self.setup.seed, np.uint32(0))[0]))
        for stream in evenly(len(members), count):
            microbatch, place = microbatches[stream], members[stream].place
            yield [
                show_stream_row(self._speller, microbatch.rows, draw(microbatch), self.sizes.reuse_len, stream, place)
            ]
