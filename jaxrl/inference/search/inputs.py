"""The host side of an encoder-decoder's search: sources to its inputs, and what it finds to text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, UInt32

from jaxrl.collate.seq2seq import Padded
from jaxrl.data.batching.packing import round_up
from jaxrl.data.example import Example
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.seq2seq.padding import pad_tokens
from jaxrl.errors import RunError
from jaxrl.inference.completions import NON_FINITE
from jaxrl.inference.search.config import Search
from jaxrl.inference.search.search import Found, run_search
from jaxrl.models.base import Params
from jaxrl.models.seq2seq.model import EncoderDecoder

_WIDTH_MULTIPLE = 16


class Inputs(NamedTuple):
    """A batch of sources, with what decides each one's random key."""

    sources: Padded
    seeds: UInt32[ArrayLike, " rows"]
    numbers: UInt32[ArrayLike, " rows"]
    """Each source's place in the data."""


def compiled_search(model: EncoderDecoder, mesh: Mesh) -> jax.stages.Wrapped:
    """`run_search` as a jitted function of a `Search`, the weights and `Inputs`. Every host gets the whole result."""

    def run(search: Search, params: Params, inputs: Inputs) -> Found:
        # A key follows from the seed and the source's place in the data, and so is the same on any mesh.
        keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(inputs.seeds), inputs.numbers)
        return run_search(model, search, params, inputs.sources, keys)

    return model.jit(run, mesh, static_argnums=0, out_shardings=NamedSharding(mesh, PartitionSpec()))


def in_language(search: Search, encoder: Seq2SeqEncoder) -> Search:
    """Makes `search` start as targets do: mBART-25 from its language, and mBART-50 from EOS and its language."""
    if not encoder.languages:
        return search
    opening, closing = encoder.target_frame
    first = opening[0] if opening else search.forced_bos_token_id
    return replace(search, start_id=closing[-1], forced_bos_token_id=first)


def source_width(lengths: Sequence[int], limit: int) -> int:
    """The width to pad sources of these lengths to."""
    return min(round_up(max(lengths), _WIDTH_MULTIPLE), limit)


def search_inputs(
    examples: Sequence[Example], numbers: Sequence[int], rows: Sequence[int], width: int, seed: int
) -> Inputs:
    """Some `rows` of a batch that holds the examples `numbers`, and then filler."""
    sources = [examples[numbers[row]].prompt if row < len(numbers) else np.zeros(0, np.int32) for row in rows]
    places = np.array([numbers[row] if row < len(numbers) else 0 for row in rows], np.uint32)
    return Inputs(pad_tokens(sources, width), np.full_like(places, seed), places)


def found_tokens(found: Found) -> list[list[int]]:
    """Brings each text's tokens to the host. Non-finite probabilities raise `RunError`."""
    tokens, lengths, is_sound = jax.device_get(found)
    if not is_sound:
        raise RunError(NON_FINITE)
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


def decode(ids: list[int], search: Search, encoder: Seq2SeqEncoder) -> str:
    """The text of `ids`, without special tokens, stop tokens and language tokens."""
    # Neither a stop token nor a language need be special to the tokenizer.
    marks = {*search.stop_ids, *encoder.languages.values()}
    return str(encoder.tokenizer.decode([id for id in ids if id not in marks], skip_special_tokens=True)).strip()
