"""Permutation language modelling (Yang et al. 2019, arXiv:1906.08237). An example is one row of one stream."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.data.batching.streams import StreamRow
from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.losses.likelihood import cross_entropy
from jaxrl.losses.weighted import masked_sum
from jaxrl.models.base import Params
from jaxrl.models.xlnet.model import PermutationModel
from jaxrl.objectives.base import Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.plm.config import PLMConfig
from jaxrl.objectives.plm.format import StreamFormat
from jaxrl.ops.masking import IGNORE

TERM = "targets"


class PLM(Objective[PLMConfig, StreamFormat]):
    model_class = PermutationModel
    record_kind = "text"

    def make_format(self) -> StreamFormat:
        return StreamFormat(self.setup, self.config)

    def encode(self, record: Record) -> Draft:
        return self.format.corpus.encode(record)

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        return {TERM: self.setup.batch_size * self.format.sizes.num_predict}

    def loss(self, params: Params, microbatch: Microbatch[StreamRow], context: Context) -> Losses:
        model, sizes = self.format.model, self.format.sizes
        rows = jax.tree.map(jnp.asarray, microbatch.rows)
        streams = self.format.streams_of(microbatch)
        batch = self.format.draw(microbatch, context.key)
        memory = streams.read(context.carry) if sizes.mem_len else model.empty_memory(streams.rows, 0)
        logits, memory = model.predict(
            params,
            batch,
            rows.segment_ids,
            rows.is_reversed,
            memory.kept_if(rows.has_past),
            reuse_len=sizes.reuse_len,
            dropout_key=context.dropout_key,
        )
        labels = jnp.where(streams.members()[:, None] < self.setup.batch_size, batch["labels"], IGNORE)
        return Losses(
            {TERM: cross_entropy(logits, labels)},
            {"mean_token_accuracy": masked_sum(logits.argmax(-1) == labels, labels != IGNORE)},
            streams.write(context.carry, memory) if sizes.mem_len else None,
        )

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(metrics["loss"]))}
