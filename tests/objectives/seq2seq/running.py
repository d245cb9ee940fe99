"""An encoder-decoder's logits and searches, outside a run."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxrl.data.seq2seq.padding import pad_tokens
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from jaxrl.inference.search.search import run_search


class Loaded:
    def __init__(self, name, **options):
        self.pretrained = Pretrained(ModelConfig(name=str(name), **options))
        self.model, self.mesh = self.pretrained.model("cpu"), make_mesh(MeshConfig(fsdp=1), jax.devices())
        self.params = load_weights(self.pretrained, self.model, self.model.abstract_params(self.mesh))
        self._logits = jax.jit(self._read)

    def logits(self, batch, key=None):
        return self._logits(self.params, {name: jnp.asarray(x) for name, x in batch.items()}, key)

    def search(self, search, sources, *, keys=None):
        padded = pad_tokens(sources, max(map(len, sources)))
        keys = jax.random.split(jax.random.key(0), len(sources)) if keys is None else keys
        found = jax.jit(partial(run_search, self.model, search))(self.params, padded, keys)
        assert found.is_sound
        return [row[:length] for row, length in zip(found.tokens.tolist(), found.lengths.tolist(), strict=True)]

    def _read(self, params, batch, key):
        hidden = self.model.forward(params, batch | {"decoder_input_ids": batch["decoder_input_ids"][:, None]}, key)
        return hidden[:, 0] @ self.model.bind(params).unembedding.T
