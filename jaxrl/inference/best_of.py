"""Drawing several answers to a prompt, and ranking them with a reward model."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.records.turns import turn
from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.inference.completions import Sampling
from jaxrl.inference.engine.scheduler import Hooks
from jaxrl.inference.generation import complete
from jaxrl.inference.loaded import LoadedModel, unpack
from jaxrl.inference.options import read_options
from jaxrl.inference.prompts import encode_prompts
from jaxrl.inference.replies import ReplyReader, reply_reader
from jaxrl.inference.reward_model import RewardModel, Scorer
from jaxrl.inference.stop_strings import StopStrings
from jaxrl.models.decoder.model import LanguageModel

logger = leader_logger(__name__)


def check_options(count: int | None, reward: str | None, temperature: float, *, is_for_a_search: bool) -> None:
    """Refuses flags with which nothing could be ranked. `is_for_a_search` says whether an encoder-decoder's are set."""
    if not (count and reward):
        raise UserError("--best-of N draws the answers, and --reward MODEL ranks them. Give both.")
    if count > 1 and not temperature:
        raise UserError("--temperature 0 makes all answers of --best-of equal. Raise it, or leave it out.")
    if is_for_a_search:
        raise UserError("Beams and languages apply to encoder-decoders, and --best-of to decoders. Leave them out.")


def best_answer(
    model: LoadedModel,
    reward_files: Pretrained,
    prompt: str,
    count: int,
    sampling: Sampling,
    *,
    images: Sequence[Any],
    seed: int,
    raw: bool,
    chat_template_kwargs: Mapping[str, Any],
    stops: Sequence[str],
) -> str:
    """Draws `count` answers, logs each with the score that GRPO would give it, and returns the best."""
    read_options(sampling.max_new_tokens, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    handle, params = unpack(model, None)
    if not isinstance(handle.model, LanguageModel):
        raise UserError(f"--best-of applies to decoders, and {handle.pretrained.name} is none. Leave it out.")
    tokenizer, stop_ids = model.tokenizer, handle.pretrained.stop_ids
    encoded = encode_prompts(
        handle.pretrained,
        handle.model,
        [prompt],
        images=[images],
        raw=raw,
        chat_template_kwargs=chat_template_kwargs,
        new_tokens=sampling.max_new_tokens,
    )
    is_chat = bool(tokenizer.chat_template) and not raw
    record = Record({"prompt": [turn("user", prompt)] if is_chat else prompt, "images": images}, 0, "the prompt")
    context = encoded.examples[0].prompt.tolist()
    reward = RewardModel(
        reward_files,
        handle.model,
        len(context) + sampling.max_new_tokens,
        has_images=bool(images),
        chat_template_kwargs=chat_template_kwargs,
    )
    reward.check_weights()
    reward.check(record)
    if images:
        reward.warn_if_text_only()

    hooks = Hooks(find_stop=StopStrings(tokenizer, stops) if stops else None)
    drawn = complete(handle, handle.model, params, encoded, sampling, jax.random.key(seed), count, hooks)
    completions = [tokens[:length].tolist() for tokens, length in zip(drawn.tokens[0], drawn.lengths[0], strict=True)]
    reader = reply_reader(tokenizer, stop_ids) if is_chat else ReplyReader(tokenizer, stop_ids)
    texts = [reader.text(ids, context) for ids in completions]
    answers = [[reader.message(ids, context)] for ids in completions] if is_chat else texts

    try:
        example = reward.encoder.finish(reward.draft(record, answers))
    except Dropped as reason:
        raise UserError(f"The reward model cannot score the answers, because {reason}. Shorten the prompt.") from None
    if example.cuts:
        logger.warning(f"The reward model has {reward.max_length} positions, so it scores a truncated text.")
    (rewards,) = Scorer(reward, handle.mesh, min(reward.slots(example), 2 * reward.max_length))([example])
    ranked = sorted(zip(rewards.tolist(), texts, strict=True), key=lambda answer: -answer[0])
    for score, text in ranked:
        logger.info(f"{score:+9.4f}  {text!r}")
    return ranked[0][1]
