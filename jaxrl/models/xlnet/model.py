"""XLNet as pure functions of a dict of weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.collate.permutation import PermutationBatch
from jaxrl.models.base import Model, Params
from jaxrl.models.layers import DropoutKey
from jaxrl.models.naming import Naming
from jaxrl.models.xlnet.attention import Relations, Stream, distance_sinusoids
from jaxrl.models.xlnet.memory import Memory
from jaxrl.models.xlnet.network import XLNet
from jaxrl.models.xlnet.spec import XLNetSpec, read_xlnet_spec


class PermutationModel(Model[XLNetSpec]):
    """XLNet with its language-modelling head."""

    @classmethod
    def read_spec(cls, settings: Mapping[str, Any]) -> XLNetSpec:
        return read_xlnet_spec(settings)

    def build(self) -> XLNet:
        return XLNet(self.spec)

    @property
    def naming(self) -> Naming:
        return Naming(
            rules=((r"^layers\.", "layer."), (r"^(?!lm_loss\.)", "transformer.")),
            copies={"lm_loss.weight": "transformer.word_embedding.weight"} if self.spec.tied else {},
        )

    @property
    def length_multiple(self) -> int:
        """1, since attention is plain XLA, which takes any length."""
        return 1

    def empty_memory(self, rows: int, mem_len: int) -> Memory:
        """A memory that holds nothing. It is always float32, so that a checkpoint of it opens on any platform."""
        return Memory(jnp.zeros((self.spec.layers, rows, mem_len, self.spec.width)), jnp.zeros((rows, mem_len), bool))

    def predict(
        self,
        params: Params,
        batch: PermutationBatch,
        segment_ids: Int[Array, "rows length"],
        is_reversed: Bool[Array, " rows"],
        memory: Memory,
        *,
        reuse_len: int,
        dropout_key: DropoutKey = None,
    ) -> tuple[Float[Array, "rows slots vocab"], Memory]:
        """The logits of the targets, and the memory once it has taken in each row's first `reuse_len` tokens."""
        memory = jax.lax.stop_gradient(memory)
        relations = self._relations(batch, segment_ids, is_reversed, memory.valid)
        logits, reused = self.bind(params)(
            batch["input_ids"],
            memory.states,
            relations,
            dropout_key,
            reuse_len=reuse_len,
            dtype=self.dtype,
            remat=self.remat,
        )
        return logits, memory.followed_by(reused)

    def forward_flops(self, length: int, mem_len: int, targets: int) -> int:
        """The FLOPs of the products in one row's forward pass, but for the distances, which all rows share."""
        spec, keys = self.spec, mem_len + length
        per_query = spec.width * (2 * spec.width + 2 * spec.mlp_width + 3 * keys)
        # The last layer's content stream reaches no logit.
        queries = (spec.layers - 1) * length + spec.layers * targets
        return 2 * (
            queries * per_query + spec.layers * keys * 2 * spec.width**2 + targets * spec.width * spec.vocabulary
        )

    def _relations(
        self,
        batch: PermutationBatch,
        segment_ids: Int[Array, "rows length"],
        is_reversed: Bool[Array, " rows"],
        remembered: Bool[Array, "rows memory"],
    ) -> Relations:
        (rows, length), mem_len = segment_ids.shape, remembered.shape[1]
        # The memory counts as segment 0.
        key_segments = jnp.pad(segment_ids, ((0, 0), (mem_len, 0)))[:, None]

        def stream(in_row: Array, segments: Array, positions: Array | None) -> Stream:
            in_memory = jnp.broadcast_to(remembered[:, None], (rows, in_row.shape[1], mem_len))
            return Stream(jnp.concatenate([in_memory, in_row], axis=2), segments[..., None] != key_segments, positions)

        sees, positions = jnp.logical_not(batch["perm_mask"]), batch["target_mapping"].argmax(-1)
        at_targets = jax.vmap(lambda values, positions: values[positions])
        # None lets a reshape align the distances. That suits a CPU, but breaks the tiles in which a TPU stores arrays.
        every_position = None if self.kernel == "xla" else jnp.arange(length)[None]
        return Relations(
            # The one difference between the streams' masks: a token's content always includes the token.
            content=stream(sees | jnp.eye(length, dtype=bool), segment_ids, every_position),
            query=stream(at_targets(sees, positions), at_targets(segment_ids, positions), positions),
            distances=distance_sinusoids(self.spec, length, mem_len + length),
            is_reversed=is_reversed,
        )
