"""Answering a few prompts with a loaded model."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl.data.batching.packing import round_up
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example, check_vocabulary
from jaxrl.data.images.encoding import VisionEncoder
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.record import Content, Dropped, Record
from jaxrl.data.records.turns import as_messages, turn
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.inference.loaded import Engine, LoadedModel, unpack
from jaxrl.inference.sampler import Completions, Sampling, sample
from jaxrl.inference.search.config import GenerationConfig, read_search
from jaxrl.inference.search.inputs import (
    compiled_search,
    decode,
    found_tokens,
    in_language,
    search_inputs,
    source_width,
)
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.seq2seq.model import EncoderDecoder

_DEFAULT_TOKENS = 128


def generate(
    model: LoadedModel,
    prompts: Sequence[Content],
    *,
    params: Params | None = None,
    images: Sequence[Sequence[Any]] | None = None,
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
) -> list[str]:
    """The answer to each prompt, from `params` or the model's own weights. A temperature of 0 does not sample.

    A prompt is a list of messages, or text: a user's turn, unless it is `raw` or the model has no chat template.
    `images` holds each prompt's images, and `chat_template_kwargs` the template's variables, such as `enable_thinking`
    or `tools`. A decoder writes up to 128 tokens by default. An encoder-decoder follows its generation config, and
    alone takes `num_beams` and the languages. Every host calls this alike.
    """
    if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
        raise UserError("prompts is a list of prompts. Put a single one in a list.")
    if images is not None and len(images) != len(prompts):
        raise UserError(f"There are {len(prompts)} prompts, but images has {len(images)} entries. Give each a list.")
    check_sampling(temperature, top_k, top_p, min_p)
    drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p} if temperature else {}
    beams = 1 if temperature and num_beams is None else num_beams
    samples = bool(temperature)
    changes = GenerationConfig.of(max_new_tokens=max_new_tokens, num_beams=beams, do_sample=samples, **drawing)
    engine, params = unpack(model, params)
    is_plain = isinstance(engine.model, EncoderDecoder) or (raw and all(isinstance(x, str) for x in prompts))
    if chat_template_kwargs and is_plain:
        raise UserError("chat_template_kwargs has no effect on a prompt that is read as plain text. Leave it out.")
    if isinstance(engine.model, EncoderDecoder):
        if images or not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError("An encoder-decoder reads plain text only. Give each prompt as a string, with no images.")
        return _search(engine, params, prompts, changes, seed, src_lang, tgt_lang) if prompts else []
    if not isinstance(engine.model, LanguageModel):
        raise UserError(f"{engine.pretrained.name} fills in text, and cannot continue it. Choose another model.")
    if num_beams or src_lang or tgt_lang:
        raise UserError("Beams and languages apply to encoder-decoder models only. Leave them out.")
    sampling = Sampling(max_new_tokens or _DEFAULT_TOKENS, temperature, top_k, top_p, min_p)
    # As they are: a config would read text that looks like a number as one.
    data = DataConfig().model_copy(update={"chat_template_kwargs": dict(chat_template_kwargs or {})})
    return _complete(engine, params, prompts, images, sampling, seed, raw, data) if prompts else []


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    if temperature == 0 and (top_k or top_p < 1 or min_p):
        raise UserError("top-k, top-p and min-p apply to sampling. Also set a temperature, for example 1.")


def read_template_options(text: str | None) -> dict[str, Any]:
    """The value of `--chat-template-kwargs`."""
    example = """Write it as '{"enable_thinking": false}'."""
    try:
        options = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--chat-template-kwargs is not valid JSON ({error}). {example}") from error
    if not isinstance(options, dict):
        raise UserError(f"--chat-template-kwargs is not a JSON object. {example}")
    return options


def _complete(
    engine: Engine,
    params: Params,
    prompts: Sequence[Content],
    images: Sequence[Sequence[Any]] | None,
    sampling: Sampling,
    seed: int,
    raw: bool,
    data: DataConfig,
) -> list[str]:
    model, pretrained, tokenizer = engine.model, engine.pretrained, engine.pretrained.tokenizer
    reader = ImageReader(pretrained, data, model.dtype) if pretrained.has_vision else None
    encoder = VisionEncoder(reader) if reader else Encoder(tokenizer, data)

    def draft(record: Record) -> Draft:
        return encoder.prompt(record, record.content("prompt"))

    has_turns = tokenizer.chat_template and not raw
    asked = [[turn("user", x)] if isinstance(x, str) and has_turns else as_messages(x) for x in prompts]
    rows = [{"prompt": x, "images": images[number] if images else None} for number, x in enumerate(asked)]
    examples = _encoded(rows, encoder, draft, model.spec, sampling.max_new_tokens)

    lengths = np.array([len(example.prompt) for example in examples])
    width = round_up(lengths.max(), max(model.length_multiple, 64))
    padded = np.stack([np.pad(example.prompt, (0, width - len(example.prompt))) for example in examples])
    tiles = max(example.tiles for example in examples)
    image_inputs = reader.image_inputs([[example] for example in examples], padded, tiles) if reader and tiles else None
    keys = jax.random.split(jax.random.key(seed), (len(examples), 1))

    def draw(*inputs: Any) -> Completions:
        return sample(model, sampling, pretrained.stop_ids, *inputs)

    everywhere = jax.NamedSharding(engine.mesh, jax.P())
    program = engine.program(sampling, lambda: model.jit(draw, engine.mesh, out_shardings=everywhere))
    drawn = jax.device_get(program(params, padded, lengths, keys, image_inputs))
    return [
        str(tokenizer.decode(tokens[0, : length[0] - finished[0]].tolist(), skip_special_tokens=True))
        for tokens, length, finished in zip(drawn.tokens, drawn.lengths, drawn.finished, strict=True)
    ]


def _search(
    engine: Engine,
    params: Params,
    sources: Sequence[Content],
    changes: GenerationConfig,
    seed: int,
    src_lang: str | None,
    tgt_lang: str | None,
) -> list[str]:
    pretrained, spec = engine.pretrained, engine.model.spec
    data = DataConfig.of(max_source_length=spec.max_positions, src_lang=src_lang, tgt_lang=tgt_lang)
    encoder = Seq2SeqEncoder(pretrained.tokenizer, data)
    search = in_language(read_search(pretrained.generation_settings, changes, spec, data.max_target_length), encoder)
    examples = _encoded([{"source": x} for x in sources], encoder, partial(encoder.pair, needs_target=False), spec)

    rows, width = range(len(examples)), source_width([len(example) for example in examples], spec.max_positions)
    program = engine.program("search", lambda: compiled_search(engine.model, engine.mesh))
    found = program(search, params, search_inputs(examples, rows, rows, width, seed))
    return [decode(ids, search, encoder) for ids in found_tokens(found)]


def _encoded(
    rows: Sequence[dict[str, Any]], encoder: Encoder, draft: Callable[[Record], Draft], spec: Any, new_tokens: int = 0
) -> list[Example]:
    """Each row's prompt, whole, if the model can read it and has positions left for `new_tokens`."""
    examples = []
    for number, fields in enumerate(rows):
        record = Record(fields, number, "The prompt" if len(rows) == 1 else f"Prompt {number}")
        try:
            example = encoder.finish(draft(record))
        except Dropped as reason:
            raise UserError(f"Cannot generate, because {reason}. Give it some text.") from None
        check_vocabulary(example, record, spec.vocabulary)
        length = len(example) + sum(len(cut.tokens) for cut in example.cuts)
        if length + new_tokens > spec.max_positions:
            following = f" and up to {new_tokens} are to follow" if new_tokens else ""
            fewer = ", or ask for fewer new tokens" if new_tokens else ""
            raise UserError(
                f"{record.place} has {length} tokens{following}, but the model has {spec.max_positions} positions. "
                f"Shorten it{fewer}."
            )
        examples.append(example)
    return examples
