"""Permutation language modelling (Yang et al. 2019, arXiv:1906.08237). An example is one row of one stream."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Key

from jaxrl.collate.permutation import PermutationBatch, permutation_batch
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.batching.streams import StreamRow, StreamShape
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.devices.sharding import abstract_array
from jaxrl.errors import UserError
from jaxrl.losses.likelihood import cross_entropy
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.models.xlnet.memory import AXES, Memory
from jaxrl.models.xlnet.model import PermutationModel
from jaxrl.objectives.base import Batch, BatchStats, Context, Losses, Microbatch, Objective
from jaxrl.objectives.plm.config import PLMConfig, Sizes
from jaxrl.objectives.plm.corpus import Corpus, RowExample
from jaxrl.objectives.plm.microbatches import StreamMicrobatch
from jaxrl.ops.masking import IGNORE

TERM = "targets"


class PLM(Objective[PLMConfig]):
    config_class = PLMConfig
    model_class = PermutationModel
    record_kind = "text"
    default_learning_rate = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.bi_data and self.batch_size % 2:
            raise UserError(
                f"train.batch_size is {self.batch_size}, but objective.bi_data reverses half of the streams. "
                "Make it even, or set objective.bi_data=false."
            )

    @cached_property
    def sizes(self) -> Sizes:
        return self.config.sizes(self.data.max_length)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.pretrained.tokenizer, self.pretrained.name, self.model.spec.vocabulary)

    @property
    def data_keys(self) -> Sequence[str]:
        return ["max_length"]

    @property
    def encoding_key(self) -> Any:
        return self.config.name

    @property
    def shuffles(self) -> bool:
        """A row goes on from the one before it, so `data.shuffle` applies to the documents instead."""
        return False

    @property
    def default_microbatch_size(self) -> int:
        return max(1024 // self.data.max_length, 1)

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(metrics["loss"]))}

    def abstract_carry(self, mesh: Mesh) -> Memory | None:
        """Every stream's memory, in the streams' order, whatever the mesh and the microbatches."""
        if not self.sizes.mem_len:
            return None
        empty = jax.eval_shape(lambda: self.model.empty_memory(self.batch_size, self.sizes.mem_len))
        return jax.tree.map(lambda x, axes: abstract_array(mesh, x.shape, x.dtype, axes), empty, AXES)

    def encode(self, record: Record, encoder: Encoder) -> Draft:
        return self.corpus.encode(record)

    def arrange(self, dataset: Dataset) -> Dataset:
        layout = StreamShape(
            streams=self.batch_size,
            length=self.data.max_length,
            reuse_len=self.sizes.reuse_len,
            mem_len=self.sizes.mem_len,
            bi_data=self.config.bi_data,
            sep_id=self.corpus.sep_id,
            cls_id=self.corpus.cls_id,
        )
        return self.corpus.arrange(dataset, layout, self.seed, shuffle=self.data.shuffle)

    def largest_example(self, row_length: int) -> RowExample:
        ids, no = np.zeros(row_length, np.int32), np.array(False)
        return RowExample(ids, row=StreamRow(ids, ids, ids > 0, no, no))

    def collate(self, examples: Sequence[Any], grid: MicrobatchShape) -> Batch:
        """`examples` holds the next row of every stream, in the streams' order."""
        count, rows = -(-self.batch_size // grid.rows), [example.row for example in examples]
        rows += [self.largest_example(grid.length).row] * (count * grid.rows - len(rows))
        # Every row ends with these two. They are passed as data, so that a plan needs no tokenizer.
        special = {"sep_id": rows[0].input_ids[-2], "cls_id": rows[0].input_ids[-1]}
        microbatches = []
        for index in range(count):
            own = StreamMicrobatch(index, grid.rows, self.batch_size).members()[list(grid.local_rows)]
            stacked = StreamRow(*map(np.stack, zip(*(rows[stream] for stream in own), strict=True)))
            microbatches.append(Microbatch(stacked, special | {"index": np.int32(index)}))
        tokens = self.batch_size * grid.length
        flops = self.batch_size * self.model.forward_flops(grid.length, self.sizes.mem_len, self.sizes.num_predict)
        work = BatchStats(tokens, tokens, len(rows) * grid.length, flops)
        return Batch(microbatches, {TERM: self.batch_size * self.sizes.num_predict}, work)

    def draw(self, microbatch: Microbatch, key: Key[Array, ""]) -> PermutationBatch:
        """Each row's targets and order, which follow from the step's key and its stream."""
        rows = microbatch.rows
        streams = StreamMicrobatch(microbatch.shared["index"], len(rows.input_ids), self.batch_size).members()
        return permutation_batch(
            jax.vmap(jax.random.fold_in, (None, 0))(key, streams),
            rows.input_ids,
            word_starts=rows.word_starts,
            num_predict=self.sizes.num_predict,
            reuse_len=self.sizes.reuse_len,
            sep_id=microbatch.shared["sep_id"],
            cls_id=microbatch.shared["cls_id"],
            **self.config.model_dump(include={"perm_size", "mask_alpha", "mask_beta"}),
        )

    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Losses:
        rows, sizes = microbatch.rows, self.sizes
        turn = StreamMicrobatch(microbatch.shared["index"], len(rows.input_ids), self.batch_size)
        streams, batch = turn.members(), self.draw(microbatch, context.key)
        memory = turn.read(context.carry) if sizes.mem_len else self.model.empty_memory(turn.rows, 0)
        logits, memory = self.model.predict(
            params,
            batch,
            rows.segment_ids,
            rows.is_reversed,
            memory.kept_if(rows.has_past),
            reuse_len=sizes.reuse_len,
            dropout_key=context.dropout_key,
        )
        labels = jnp.where(streams[:, None] < self.batch_size, batch["labels"], IGNORE)
        return Losses(
            {TERM: cross_entropy(logits, labels)},
            {"mean_token_accuracy": masked_sum(logits.argmax(-1) == labels, labels != IGNORE)},
            turn.write(context.carry, memory) if sizes.mem_len else None,
        )
