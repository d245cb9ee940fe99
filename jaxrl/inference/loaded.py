"""A pretrained model on a mesh, as pure functions for use in other JAX code."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.inference.meshes import call_on_mesh, from_explicit_mesh
from jaxrl.models.base import Params, merge
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.layers import all_logits
from jaxrl.models.registry import AnyModel
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.ops.output_head import CappedUnembedding

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


@dataclass(frozen=True)
class ModelHandle:
    """All of a loaded model but its weights."""

    pretrained: Pretrained
    model: AnyModel
    mesh: Mesh
    _programs: dict[Hashable, Any] = field(default_factory=dict)

    def program(self, key: Hashable, make: Callable[[], T]) -> T:
        """The programs that `make` gave for `key` the first time. New ones would compile again."""
        if key not in self._programs:
            self._programs[key] = make()
        return self._programs[key]


class LoadedModel:
    """A pretrained model, as `load_model` returns it. Its methods are pure functions of the weights passed to them.

    They work under `jit`, `vmap` and `grad`, and on inputs that are sharded over a mesh with explicit axes.
    An id outside the vocabulary, unless it is masked, makes NaN of all that depends on it.

    Attributes:
        params: The weights, as a nested dict of sharded arrays with the layers stacked along a first axis. Assign to
            it, or pass other values to `generate`, `sample` and `save_model`.
        tokenizer: transformers' tokenizer.
        mesh: The model's devices, on the automatic axes `data`, `fsdp`, any `expert`, and `tensor`.
    """

    def __init__(self, handle: ModelHandle, params: Params) -> None:
        self._handle = handle
        self.params = params

    @property
    def mesh(self) -> Mesh:
        return self._handle.mesh

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._handle.pretrained.tokenizer

    def apply(
        self,
        params: Params,
        input_ids: Int[Array, "rows length"],
        attention_mask: Shaped[Array, "rows length"] | None = None,
        decoder_input_ids: Int[Array, "rows target"] | None = None,
    ) -> Float[Array, "rows outputs vocab"]:
        """Computes the logits of rows of text. It suits `concatenated_forward` as it is, and has no second derivative.

        Args:
            params: A tree like `self.params`.
            input_ids: The tokens, padded on either side.
            attention_mask: 0 at padding; by default there is none.
            decoder_input_ids: The inputs of an encoder-decoder's decoder. Other models take none.

        Returns:
            The float32 logits that follow each of `input_ids`, or each of `decoder_input_ids`. A reward model has
            one for each token: the score of the text up to there.
        """
        return self._call(_logits, params, input_ids, attention_mask, decoder_input_ids)

    def hidden_states(
        self,
        params: Params,
        input_ids: Int[Array, "rows length"],
        attention_mask: Shaped[Array, "rows length"] | None = None,
        decoder_input_ids: Int[Array, "rows target"] | None = None,
    ) -> Float[Array, "rows outputs embed"]:
        """Runs all of `apply` but the output head, so that `token_logps` can score tokens without the logits.

        Args:
            params: A tree like `self.params`.
            input_ids: The tokens, padded on either side.
            attention_mask: 0 at padding; by default there is none.
            decoder_input_ids: The inputs of an encoder-decoder's decoder. Other models take none.

        Returns:
            The output head's input, in the model's `dtype`: after the final norm, and after T5's or Granite's scaling.
        """
        return self._call(_hidden_states, params, input_ids, attention_mask, decoder_input_ids)

    def unembedding(self, params: Params) -> Float[Array, "vocab embed"] | CappedUnembedding:
        """Picks out the output head, as `token_logps` takes it.

        Args:
            params: A tree like `self.params`.

        Returns:
            The head's matrix, which is the embedding if they are tied, with any rows that an adapter trains. If the
            model caps its logits, as Gemma 2 does, it is an object that holds the matrix as `weight` and the cap as
            `final_logit_softcapping`, so that `token_logps` cannot miss the cap.
        """
        model = self._handle.model
        _check_params(model, params)
        if isinstance(model, LanguageModel) and model.spec.logit_cap:
            return CappedUnembedding(model.unembedding(params), model.spec.logit_cap)
        if isinstance(model, LanguageModel | EncoderDecoder):
            return model.unembedding(params)
        raise UserError(
            f"{self._handle.pretrained.name} is neither a decoder nor an encoder-decoder. Choose one that is."
        )

    def partition(self, params: Params) -> tuple[Params, Params]:
        """Separates the weights to train from the rest. Take gradients of the first, and pass both to `combine`.

        Args:
            params: A tree like `self.params`.

        Returns:
            `(trainable, frozen)`: the adapter and the model's own weights, or with no adapter `params` and `{}`.
        """
        _check_params(self._handle.model, params)
        return self._handle.model.split(params)

    def combine(self, trainable: Params, frozen: Params) -> Params:
        """Undoes `partition`. No array is copied.

        Args:
            trainable: The weights that are trained.
            frozen: The others.

        Returns:
            A tree like `self.params`.
        """
        return merge(trainable, frozen)

    def _call(
        self,
        function: Callable[..., Array],
        params: Params,
        ids: Int[Array, "rows length"],
        mask: Shaped[Array, "rows length"] | None,
        decoder_ids: Int[Array, "rows target"] | None,
    ) -> Float[Array, "rows outputs width"]:
        model = self._handle.model
        _check_params(model, params)
        program = self._handle.program(function, lambda: model.jit(partial(function, model), self.mesh))
        return call_on_mesh(program, self.mesh, params, ids, mask, decoder_ids)


def unpack(loaded: LoadedModel, params: Params | None) -> tuple[ModelHandle, Params]:
    """The model's handle, and `params` or by default its own weights, ready for programs on the handle's mesh."""
    handle = loaded._handle
    params = loaded.params if params is None else params
    _check_params(handle.model, params)
    return handle, from_explicit_mesh(params, handle.model.abstract_params(handle.mesh))


def _hidden_states(
    model: AnyModel,
    params: Params,
    ids: Int[Array, "rows length"],
    mask: Shaped[Array, "rows length"] | None,
    decoder_ids: Int[Array, "rows target"] | None,
) -> Float[Array, "rows outputs embed"]:
    real = jnp.ones_like(ids, bool) if mask is None else mask != 0
    if isinstance(model, EncoderDecoder) and decoder_ids is not None:
        batch = {"input_ids": ids, "attention_mask": real, "decoder_input_ids": decoder_ids[:, None]}
        is_spoilt = _after_invalid_id(model, decoder_ids) | _after_invalid_id(model, ids * real)[:, -1:]
        return jnp.where(is_spoilt, jnp.nan, model.forward(params, batch)[:, 0])
    if not isinstance(model, LanguageModel) or decoder_ids is not None:
        raise UserError("Call a decoder without decoder_input_ids, or an encoder-decoder with them.")
    length = ids.shape[1]
    ids, real = (jnp.pad(x, ((0, 0), (0, -length % model.length_multiple))) for x in (ids, real))
    positions = jnp.maximum(real.cumsum(1) - 1, 0)
    # Every later query sees a real token, and padding is seen by itself alone.
    until = jnp.where(real, ids.shape[1], jnp.arange(ids.shape[1]) + 1)
    hidden, _ = model.for_length(length).forward(params, jnp.where(real, ids, 0), positions, until, copies=real * 1)
    return jnp.where(_after_invalid_id(model, ids * real), jnp.nan, hidden)[:, :length]


def _after_invalid_id(model: AnyModel, ids: Int[Array, "rows length"]) -> Bool[Array, "rows length 1"]:
    """True from the first id outside the vocabulary on. JAX would silently read another token in its place."""
    return ((ids < 0) | (ids >= model.spec.vocabulary)).cumsum(1)[..., None] > 0


def _logits(model: AnyModel, params: Params, *inputs: Array | None) -> Float[Array, "rows outputs vocab"]:
    hidden = _hidden_states(model, params, *inputs)  # type: ignore[arg-type]
    if isinstance(model, EncoderDecoder):
        return all_logits(hidden, model.unembedding(params))
    assert isinstance(model, LanguageModel)
    return model.logits(params, hidden)


def _check_params(model: AnyModel, params: Params) -> None:
    if jax.tree.map(jnp.shape, params) != jax.tree.map(jnp.shape, model.shapes):
        raise UserError(
            "params has other names or shapes than the model's own. Pass a tree like model.params, "
            "such as model.combine(trainable, frozen)."
        )
