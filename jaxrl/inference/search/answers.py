"""A loaded encoder-decoder's answers, for `generate`."""

from collections.abc import Sequence

from jaxrl.data.config import DataConfig
from jaxrl.data.records.record import Content
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.hub.pretrained import Pretrained
from jaxrl.inference.loaded import ModelHandle
from jaxrl.inference.prompts import (
    encode_sources,
)
from jaxrl.inference.search.config import GenerationConfig, Search, read_search
from jaxrl.inference.search.inputs import (
    compiled_search,
    decode,
    found_tokens,
    in_language,
    search_inputs,
    source_width,
)
from jaxrl.models.base import Params
from jaxrl.models.seq2seq.model import EncoderDecoder


def search_answers(
    handle: ModelHandle,
    model: EncoderDecoder,
    params: Params,
    sources: Sequence[Content],
    options: GenerationConfig,
    seed: int,
    src_lang: str | None,
    tgt_lang: str | None,
) -> list[str]:
    """The text that the search finds for each source."""
    if not sources:
        return []
    encoder, search = encoder_and_search(handle.pretrained, model, options, src_lang, tgt_lang)
    examples = encode_sources(encoder, model.spec, sources)

    rows = range(len(examples))
    width = source_width([len(example) for example in examples], model.spec.max_positions)
    program = handle.program("search", lambda: compiled_search(model, handle.mesh))
    found = program(search, params, search_inputs(examples, rows, rows, width, seed))
    return [decode(ids, search, encoder) for ids in found_tokens(found)]


def encoder_and_search(
    pretrained: Pretrained, model: EncoderDecoder, options: GenerationConfig, src_lang: str | None, tgt_lang: str | None
) -> tuple[Seq2SeqEncoder, Search]:
    """How the model's sources are encoded, and the search that its generation config and `options` describe."""
    data = DataConfig.of(max_source_length=model.spec.max_positions, src_lang=src_lang, tgt_lang=tgt_lang)
    encoder = Seq2SeqEncoder(pretrained.tokenizer, data)
    search = read_search(pretrained.generation_settings, options, model.spec, data.max_target_length)
    return encoder, in_language(search, encoder)
