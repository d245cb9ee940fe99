"""The reward models among GRPO's rewards. All hosts run them together, once each has scored its share by functions."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxrl.data.example import Example
from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import run_on_all_hosts
from jaxrl.errors import UserError
from jaxrl.inference.reward_model import RewardModel, Scorer, open_reward_model
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.grpo.config import GRPOConfig, names_a_model
from jaxrl.objectives.setup import Setup

_SPARE_TOKENS = 256
"""For another chat template, which may add a system message."""

Group = tuple[Record, Sequence[Any]]
"""A prompt's record, and the answers to it."""


def open_reward_models(config: GRPOConfig, setup: Setup[LanguageModel]) -> dict[str, RewardModel]:
    """The models that the config or `reward_funcs` names, by those names. Only their descriptions are read."""
    key = "reward_funcs" if setup.reward_funcs else "objective.rewards"
    names = map(model_named_by, setup.reward_funcs or [reward.name for reward in config.rewards])
    has_images = setup.images is not None
    return {
        name: RewardModel(
            open_reward_model(name, key, has_images=has_images),
            setup.model,
            setup.data.max_length,
            has_images=has_images,
            # Another tokenizer may take more tokens for the same text.
            max_length=2 * setup.max_length + _SPARE_TOKENS,
            chat_template_kwargs=setup.data.chat_template_kwargs,
            now=setup.now,
        )
        for name in names
        if name
    }


def model_named_by(reward: object) -> str | None:
    """The hub id or the folder that a reward is, if it is one."""
    if isinstance(reward, os.PathLike):
        return os.path.abspath(reward)
    return reward if isinstance(reward, str) and names_a_model(reward) else None


def make_scorer(model: RewardModel, mesh: Mesh, datasets: Sequence[Dataset]) -> Scorer:
    """The model on the run's mesh, with its files checked. A plan gives no `datasets`, and needs no files."""
    if datasets:
        run_on_all_hosts(model.check_weights)
    if any(dataset.tiles.any() for dataset in datasets):
        model.warn_if_text_only()
    return Scorer(model, mesh, model.max_length)


def for_other_hosts(answer: Any) -> Any:
    """A completion as plain JSON. Of its messages' parts, only the text stays."""

    def text_only(message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": "".join(part.get("text") or "" for part in parts)}

    return answer if isinstance(answer, str) else json.loads(json.dumps(list(map(text_only, answer)), default=str))


def score_groups(
    scorer: Scorer, groups: Sequence[Group], warn: Callable[[str], None]
) -> list[Float[np.ndarray, " answers"]]:
    """The score of each answer. One that the model cannot read gets its group's lowest, or NaN if there is none.

    What is sampled must not end a run, nor may a policy gain by escaping the model.
    """
    model, name = scorer.reward, scorer.reward.pretrained.name
    problems: list[str] = []
    encoded = stopping.anywhere(lambda: _encode(model, groups, problems))
    scores = [np.full(len(answers), np.nan) for _, answers in groups]
    for (index, members, _), own in zip(encoded, scorer([example for *_, example in encoded]), strict=True):
        scores[index][members] = own
    if problems:
        warn(
            f"The reward model {name} cannot read some completions, which get their group's lowest score. {problems[0]}"
        )
    if any(example.cuts for *_, example in encoded):
        warn(
            f"The reward model {name} reads up to {model.max_length} tokens, so it scored truncated texts. Shorten "
            "the longest prompts, or if the model has more positions, raise data.max_prompt_length."
        )
    return [np.where(np.isnan(own), np.fmin.reduce(own), own) for own in scores]


def _encode(model: RewardModel, groups: Sequence[Group], problems: list[str]) -> list[tuple[int, slice, Example]]:
    """Examples, each with its group and its answers in that. A group that fails is taken one answer at a time."""
    drafts = {}
    for index, (record, answers) in enumerate(groups):
        with suppress(Dropped, UserError):
            drafts[index] = model.draft(record, answers)
    tokens = iter(model.encoder.tokenize([text for draft in drafts.values() for text in draft.texts]))
    encoded = []
    for index, (record, answers) in enumerate(groups):
        with suppress(Dropped, UserError):
            if draft := drafts.get(index):
                encoded.append((index, slice(None), draft.finish([next(tokens) for _ in draft.texts])))
                continue
        for member, answer in enumerate(answers):
            try:
                encoded.append((index, slice(member, member + 1), model.encoder.finish(model.draft(record, [answer]))))
            except (Dropped, UserError) as problem:
                problems.append(f"{record.place}: {problem}." if isinstance(problem, Dropped) else str(problem))
    return encoded
