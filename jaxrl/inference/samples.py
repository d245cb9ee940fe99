"""Completions of a loaded model, as the arrays that a policy gradient needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxrl.data.records.record import Content
from jaxrl.errors import UserError
from jaxrl.inference.completions import Completions, Sampling
from jaxrl.inference.engine.scheduler import Hooks
from jaxrl.inference.generation import DEFAULT_NEW_TOKENS, complete, require_decoder
from jaxrl.inference.loaded import LoadedModel, unpack
from jaxrl.inference.meshes import outside_explicit_mesh
from jaxrl.inference.options import read_options
from jaxrl.inference.prompts import Prompts, check_prompts, encode_prompts
from jaxrl.inference.stop_strings import StopStrings, read_stop_strings
from jaxrl.models.base import Params
from jaxrl.ops.masking import IGNORE


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Samples:
    """What `sample` returns. Each field but the last is named for the argument that it feeds."""

    input_ids: Int[np.ndarray, "rows length"]
    attention_mask: Bool[np.ndarray, "rows length"]
    targets: Int[np.ndarray, "rows length"]
    old_logps: Float[np.ndarray, "rows length"]
    mask: Bool[np.ndarray, "rows length"]
    completion_ids: Int[np.ndarray, "rows new_tokens"]


def sample(
    model: LoadedModel,
    prompts: Sequence[Content],
    key: Key[Array, ""],
    *,
    params: Params | None = None,
    num_generations: int = 1,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    stop_strings: str | Sequence[str] | None = None,
) -> Samples:
    """Draws completions from a decoder, as arrays to train on. Every host calls it with the same arguments.

    It tokenises on the host, so it cannot be called under `jit`.

    Args:
        model: What `load_model` returned.
        prompts: Each is a list of messages, or text, which becomes a user's turn if the model has a chat template.
        key: A `jax.random` key, which decides the draws.
        params: The weights to use; by default `model.params`.
        num_generations: The completions of each prompt, which share its KV cache.
        max_new_tokens: The most tokens in a completion, the stop token included.
        temperature: Divides the logits before a draw; give `token_logps` the same. 0 takes the likeliest token, and
            gives log-probabilities at a temperature of 1.
        top_k: Draws from this many of the likeliest tokens; 0 for all.
        top_p: Draws from the likeliest tokens that hold this mass.
        min_p: Skips tokens below this share of the likeliest one's probability.
        raw: Continues text as it is, without the chat template.
        chat_template_kwargs: The chat template's variables, such as `enable_thinking` or `tools`.
        stop_strings: A completion ends with the token that completes one of these.

    Returns:
        A pytree of NumPy arrays with a row for each completion, those of the first prompt first.

        - `input_ids` and `attention_mask`, for `hidden_states`: the prompt, padded on the left, then the completion.
        - `targets`, for `token_logps`: the next token where that was drawn, and -100 elsewhere.
        - `old_logps` and `mask`, for `grpo_loss`: each target's log-probability at `temperature`, before top-k, top-p
          and min-p, and where the targets are.
        - `completion_ids`, for the tokenizer: the completion alone, followed by the pad token.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((key, params))):
        raise UserError("sample cannot be traced by jit, grad or vmap. Call it outside, and pass its result in.")
    check_prompts(prompts)
    if not prompts:
        raise UserError("prompts is empty. Give at least one.")
    if not isinstance(num_generations, Integral) or num_generations < 1:
        raise UserError(f"num_generations is {num_generations!r}. Give a whole number of 1 or more.")
    read_options(max_new_tokens, temperature, top_k, top_p, min_p)
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, min_p)
    stops = read_stop_strings(stop_strings)
    hooks = Hooks(find_stop=StopStrings(model.tokenizer, stops) if stops else None)
    with outside_explicit_mesh():
        handle, params = unpack(model, params)
        decoder = require_decoder(handle)
        encoded = encode_prompts(
            handle.pretrained,
            decoder,
            prompts,
            images=None,
            raw=raw,
            chat_template_kwargs=chat_template_kwargs,
            new_tokens=max_new_tokens,
        )
        drawn = complete(handle, decoder, params, encoded, sampling, _read_key(key), num_generations, hooks)
    pad_ids = model.tokenizer.pad_token_id, model.tokenizer.eos_token_id, 0
    return _as_samples(encoded, drawn, next(id for id in pad_ids if id is not None))


def _read_key(key: Array) -> Key[Array, ""]:
    """A typed key that lies on no mesh, from one of `jax.random.key` or `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return jax.random.wrap_key_data(jax.device_get(jax.random.key_data(key)), impl=jax.random.key_impl(key))
    if np.shape(key) == (2,) and getattr(key, "dtype", None) == np.uint32:
        return jax.random.wrap_key_data(jax.device_get(key))
    raise UserError("key must be one random key, such as jax.random.key(step).")


def _as_samples(prompts: Prompts, drawn: Completions, pad_id: int) -> Samples:
    """Lays each completion after its prompt, which is moved to the right so that no padding lies between them."""
    _, group, new_tokens = drawn.tokens.shape
    width, lengths = prompts.width, np.array([len(example.prompt) for example in prompts.examples])
    is_prompt = np.arange(width) >= width - lengths[:, None]
    prompt_ids = np.full(is_prompt.shape, pad_id, np.int32)
    prompt_ids[is_prompt] = np.concatenate([example.prompt for example in prompts.examples])
    is_drawn = np.arange(new_tokens) < drawn.lengths.reshape(-1, 1)
    completion_ids = np.where(is_drawn, drawn.tokens.reshape(-1, new_tokens), pad_id)

    # The prompt's last token predicts the completion's first.
    around_targets = (0, 0), (width - 1, 1)
    mask = np.pad(is_drawn, around_targets)
    return Samples(
        input_ids=np.hstack([prompt_ids.repeat(group, axis=0), completion_ids]),
        attention_mask=np.hstack([is_prompt.repeat(group, axis=0), is_drawn]),
        targets=np.where(mask, np.pad(completion_ids, around_targets), IGNORE),
        old_logps=np.pad(drawn.logps.reshape(-1, new_tokens), around_targets),
        mask=mask,
        completion_ids=completion_ids,
    )
