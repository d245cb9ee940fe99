"""What a search is asked to do: the model's generation config, with the user's changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from jaxrl.errors import UserError
from jaxrl.inference.completions import Sampling
from jaxrl.models.seq2seq.spec import EncoderDecoderSpec
from jaxrl.settings import Section

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_BEAM_KEYS = ("length_penalty", "early_stopping")

# Settings that would change the text, with the value that turns each off.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(["num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "renormalize_logits"], 0),
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["sequence_bias", "exponential_decay_length_penalty", "penalty_alpha", "top_h", "stop_strings"]),
}


class GenerationConfig(Section):
    """transformers' names and meanings. What is not set follows the model's `generation_config.json`."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in a prediction. If the model names no limit either, it is `data.max_target_length`."""
    min_new_tokens: NonNegativeInt | None = None
    """The end token is ruled out until there are this many tokens."""
    num_beams: PositiveInt | None = None
    """More than 1 for beam search."""
    length_penalty: float | None = None
    """A finished beam's log-probability is divided by its length to this power."""
    early_stopping: bool | Literal["never"] | None = None
    """`true` ends beam search once `num_beams` beams have finished, and `never` only when none could do better."""
    no_repeat_ngram_size: NonNegativeInt | None = None
    """No run of this many tokens occurs twice; 0 for no such rule."""
    repetition_penalty: PositiveFloat | None = None
    """Above 1, makes the tokens that have occurred less likely."""
    forced_bos_token_id: NonNegativeInt | None = None
    """The first token of every prediction. For mBART-50 it is that of `data.tgt_lang`."""
    do_sample: bool | None = None
    """Whether tokens are drawn at random, from `train.seed`."""
    temperature: PositiveFloat | None = None
    """Divides the logits before a draw."""
    top_k: NonNegativeInt | None = None
    """Draw from this many of the likeliest tokens; 0 for all. The default is 50."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Draw from the likeliest tokens that hold this mass."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Skip tokens below this share of the likeliest one's probability."""


@dataclass(frozen=True)
class Search:
    """Everything that a compiled search needs to know. Lengths leave out the start token."""

    start_id: int
    stop_ids: tuple[int, ...]
    max_new_tokens: int
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_ids: tuple[int, ...] = ()
    sampling: Sampling | None = None


def read_search(
    settings: Mapping[str, Any], changes: GenerationConfig, spec: EncoderDecoderSpec, default_length: int
) -> Search:
    """The search that the contents of a `generation_config.json` describe, after `changes`."""
    changed = changes.model_dump(exclude_none=True)
    options = _read_options(settings) | changed
    length = options.setdefault("max_new_tokens", min(default_length, spec.max_positions))
    samples = options.pop("do_sample", False)
    beams = options.get("num_beams", 1)
    if samples and beams > 1:
        raise UserError(f"do_sample is on and num_beams is {beams}, but jaxrl does not sample beams. Turn one off.")
    for keys, is_read, needs in [(_SAMPLING_KEYS, samples, "do_sample"), (_BEAM_KEYS, beams > 1, "num_beams above 1")]:
        if not is_read and (unread := [key for key in keys if key in changed]):
            raise UserError(f"{unread[0]} has no effect without {needs}. Set that, or leave {unread[0]} out.")
    if length > spec.max_positions:
        raise UserError(f"max_new_tokens is {length}, but the model has {spec.max_positions} positions. Lower it.")
    if changed.get("min_new_tokens", 0) > length:
        raise UserError(f"min_new_tokens is above max_new_tokens, which is {length}. Lower it.")

    drawing = {"top_k": 50} | {key: options.pop(key) for key in _SAMPLING_KEYS if key in options}
    stop_ids = _ids(settings.get("eos_token_id"))
    # A model whose targets wrap starts from their last token.
    starts = [settings.get("decoder_start_token_id"), spec.start_id, *stop_ids, spec.pad_id]
    search = Search(
        start_id=next(id for id in starts if id is not None),
        stop_ids=stop_ids,
        forced_eos_ids=_ids(settings.get("forced_eos_token_id")),
        sampling=Sampling(length, **drawing) if samples else None,
        **options,
    )
    named = {"decoder_start_token_id": search.start_id, "forced_bos_token_id": search.forced_bos_token_id or 0}
    for key, token in named.items():
        if token >= spec.vocabulary:
            raise UserError(f"{key} is {token}, but the model has only {spec.vocabulary} tokens. Choose one of them.")
    return search


def _read_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    for key, off in _NOT_IMPLEMENTED.items():
        if settings.get(key) not in (None, [], off):
            raise UserError(
                f"The model's generation config has {key}={settings[key]!r:.60}, which jaxrl does not implement. "
                "Remove it from a copy of the model, or train with objective.predict_with_generate=false."
            )
    # These two count the start token.
    lengths = {
        f"{end}_new_tokens": settings[f"{end}_length"] - 1 for end in ("min", "max") if settings.get(f"{end}_length")
    }
    options = {key: settings[key] for key in GenerationConfig.model_fields if settings.get(key) is not None}
    try:
        return GenerationConfig(**lengths | options).model_dump(exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        setting = f"{problem['loc'][0]}={problem['input']!r:.60}"
        raise UserError(f"The model's generation config has {setting}: {problem['msg']}. Mend it.") from None


def _ids(named: int | list[int] | None) -> tuple[int, ...]:
    if named is None:
        return ()
    return tuple(named) if isinstance(named, list) else (named,)
