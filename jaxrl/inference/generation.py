"""Answering prompts with a loaded model, as text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Key

from jaxrl.data.records.record import Content
from jaxrl.errors import RunError, UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.inference.completions import NON_FINITE, Completions, Sampling
from jaxrl.inference.engine.engine import SamplingEngine
from jaxrl.inference.engine.programs import EnginePrograms, PromptRows
from jaxrl.inference.engine.scheduler import Hooks, Scheduler
from jaxrl.inference.engine.shape import engine_shape
from jaxrl.inference.loaded import LoadedModel, ModelHandle, unpack
from jaxrl.inference.meshes import outside_explicit_mesh
from jaxrl.inference.options import read_options
from jaxrl.inference.prompts import (
    Images,
    Prompts,
    check_prompts,
    check_sources,
    encode_prompts,
    encode_sources,
)
from jaxrl.inference.replies import ReplyReader, reply_reader
from jaxrl.inference.rows import prompt_rows, request_for
from jaxrl.inference.search.answers import encoder_and_search, search_answers
from jaxrl.inference.stop_strings import StopStrings, read_stop_strings
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.seq2seq.model import EncoderDecoder

DEFAULT_NEW_TOKENS = 128
_SLOTS_ON_A_DEVICE = 64


def generate(
    model: LoadedModel,
    prompts: Sequence[Content],
    *,
    params: Params | None = None,
    images: Images | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: int = 0,
    raw: bool = False,
    num_beams: int | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    stop_strings: str | Sequence[str] | None = None,
    on_text: Callable[[str], None] | None = None,
) -> list[str]:
    """Answers each prompt. Every host calls it with the same arguments.

    Args:
        model: What `load_model` returned.
        prompts: Each is a list of messages, or text, which becomes a user's turn if the model has a chat template.
        params: The weights to use; by default `model.params`.
        images: A list of images for each prompt.
        max_new_tokens: The most tokens in an answer: by default 128, or an encoder-decoder's own limit.
        temperature: Divides the logits before a draw. 0 does not sample.
        top_k: Draws from this many of the likeliest tokens; 0 for all.
        top_p: Draws from the likeliest tokens that hold this mass.
        min_p: Skips tokens below this share of the likeliest one's probability.
        seed: Decides the draws.
        raw: Continues text as it is, without the chat template.
        num_beams: An encoder-decoder's beams; by default those of its generation config.
        src_lang: The language of the prompts, for mBART.
        tgt_lang: The language of the answers, for mBART.
        chat_template_kwargs: The chat template's variables, such as `enable_thinking` or `tools`.
        stop_strings: A decoder's answer ends with the token that completes one of these.
        on_text: Gets each new piece of the answer to a single prompt, as it is drawn.

    Returns:
        The text of each answer, without special tokens. Reasoning that those set apart is between `<think>` tags.
    """
    check_prompts(prompts, images)
    options = read_options(max_new_tokens, temperature, top_k, top_p, min_p, num_beams)
    stops = read_stop_strings(stop_strings)
    if on_text and len(prompts) > 1:
        raise UserError(f"on_text streams one answer, but there are {len(prompts)} prompts. Give one at a time.")
    stream = _Stream(on_text) if on_text else None
    with outside_explicit_mesh():
        handle, params = unpack(model, params)
        if isinstance(handle.model, EncoderDecoder):
            check_sources(prompts, images, chat_template_kwargs)
            if stops:
                raise UserError("Stop strings apply to decoders only. Leave them out.")
            answers = search_answers(handle, handle.model, params, prompts, options, seed, src_lang, tgt_lang)
        else:
            decoder = require_decoder(handle)
            if num_beams or src_lang or tgt_lang:
                raise UserError("Beams and languages apply to encoder-decoder models only. Leave them out.")
            if not prompts:
                return []
            sampling = Sampling(max_new_tokens or DEFAULT_NEW_TOKENS, temperature, top_k, top_p, min_p)
            encoded = encode_prompts(
                handle.pretrained,
                decoder,
                prompts,
                images=images,
                raw=raw,
                chat_template_kwargs=chat_template_kwargs,
                new_tokens=sampling.max_new_tokens,
            )
            text_of = _answer_reader(handle.pretrained, prompts, encoded, raw)
            hooks = Hooks(
                find_stop=StopStrings(model.tokenizer, stops) if stops else None,
                on_tokens=(lambda tokens: stream.grown_to(text_of(0, tokens))) if stream else None,
            )
            drawn = complete(handle, decoder, params, encoded, sampling, jax.random.key(seed), 1, hooks)
            answers = [text_of(n, drawn.tokens[n, 0, : drawn.lengths[n, 0]].tolist()) for n in range(len(prompts))]
    if stream and answers:
        stream.settled_at(answers[0])
    return answers


def check_answerable(
    handle: ModelHandle,
    prompts: Sequence[Content],
    max_new_tokens: int | None,
    *,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Raises what `generate` would for these prompts, with no weights."""
    if isinstance(handle.model, EncoderDecoder):
        check_sources(prompts, None, chat_template_kwargs)
        options = read_options(max_new_tokens, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        encoder, _ = encoder_and_search(handle.pretrained, handle.model, options, src_lang, tgt_lang)
        encode_sources(encoder, handle.model.spec, prompts)
        return
    encode_prompts(
        handle.pretrained,
        require_decoder(handle),
        prompts,
        images=None,
        raw=False,
        chat_template_kwargs=chat_template_kwargs,
        new_tokens=max_new_tokens or DEFAULT_NEW_TOKENS,
    )


def require_decoder(handle: ModelHandle) -> LanguageModel:
    """The handle's model, if it can continue a prompt."""
    if isinstance(handle.model, EncoderDecoder):
        raise UserError(f"sample takes a decoder, and {handle.pretrained.name} is an encoder-decoder. Use generate.")
    if not isinstance(handle.model, LanguageModel):
        raise UserError(f"{handle.pretrained.name} fills in text, and cannot continue it. Choose another model.")
    if handle.model.is_reward_model:
        raise UserError(f"{handle.pretrained.name} has a score head here, so it gives no text. Use a language model.")
    return handle.model


def complete(
    handle: ModelHandle,
    model: LanguageModel,
    params: Params,
    prompts: Prompts,
    sampling: Sampling,
    key: Key[Array, ""],
    group: int,
    hooks: Hooks,
) -> Completions:
    """Draws `group` completions of each prompt. Every host gets all of them."""
    examples, stop_ids, key_impl = prompts.examples, handle.pretrained.stop_ids, jax.random.key_impl(key)
    model = model.for_length(max(len(example.prompt) for example in examples) + sampling.max_new_tokens)
    shape = engine_shape(
        model,
        handle.mesh,
        prompts=len(examples),
        prompt_width=prompts.width,
        group=group,
        new_tokens=sampling.max_new_tokens,
        prompts_at_once=max(_SLOTS_ON_A_DEVICE // group, 1),
    )
    programs = handle.program(
        (model.spec, shape, sampling, key_impl),
        lambda: EnginePrograms(model, handle.mesh, shape, sampling, stop_ids, key_impl),
    )
    keys = jax.device_get(jax.random.key_data(jax.random.split(key, (len(examples), group))))
    requests = [request_for(n, example, range(group), keys[n], prompts.images) for n, example in enumerate(examples)]
    rows, tiles = shape.prefill_rows, max(example.tiles for example in examples)

    def rows_of(part: int) -> PromptRows:
        return prompt_rows(examples[part * rows :], range(rows), prompts.width, prompts.images, tiles)

    completions = Scheduler(SamplingEngine(programs, params), requests, rows_of, hooks).run()
    if not np.isfinite(completions.logps).all():
        raise RunError(NON_FINITE)
    return completions


def _answer_reader(
    pretrained: Pretrained, prompts: Sequence[Content], encoded: Prompts, raw: bool
) -> Callable[[int, Sequence[int]], str]:
    """A function from a prompt's number and the tokens of its completion to their text."""
    plain = ReplyReader(pretrained.tokenizer, pretrained.stop_ids)
    chat = reply_reader(pretrained.tokenizer, pretrained.stop_ids)
    readers = [plain if raw and isinstance(prompt, str) else chat for prompt in prompts]
    contexts = [example.prompt.tolist() for example in encoded.examples]
    return lambda number, tokens: readers[number].text(tokens, contexts[number])


class _Stream:
    """Hands on what is new in a growing text."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text, self._sent = on_text, 0

    def grown_to(self, text: str) -> None:
        # The next token may yet complete a character, or take away a space.
        self.settled_at(text.rstrip("\N{REPLACEMENT CHARACTER} "))

    def settled_at(self, text: str) -> None:
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
