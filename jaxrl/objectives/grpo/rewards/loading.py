"""From a reward's name in a config to its function: a built-in, or the user's with its options."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import UserError, suggest
from jaxrl.objectives.grpo.config import TRAINER_ARGUMENTS, GRPOConfig, RewardConfig
from jaxrl.objectives.grpo.rewards import built_in
from jaxrl.objectives.grpo.rewards.built_in import as_text
from jaxrl.objectives.setup import RewardFunction
from jaxrl.user_code import Unavailable, UserCode, accepted_by, describe, is_mistake


def load_reward(reward: RewardConfig, config: GRPOConfig) -> RewardFunction:
    if code := reward.user_code:
        return code.load() if reward.options is None else _with_options(code, reward.options)
    limit = config.max_completion_length
    if reward.name == "regex":
        return lambda completions: [float(bool(re.search(str(reward.pattern), as_text(x)))) for x in completions]
    if reward.name == "length":
        target = reward.target_length
        return lambda completion_ids: [built_in.closeness_of_length(len(x), target, limit) for x in completion_ids]
    if cache := reward.soft_punish_cache:
        return lambda completion_ids: [built_in.overlong_punishment(len(x), cache, limit) for x in completion_ids]
    return built_in.MATCHES[reward.name](reward.column)


def keywords_of(function: RewardFunction, *, follow_wrapped: bool = True) -> list[inspect.Parameter]:
    """The parameters that `function` names, and that can be passed by name."""
    parameters = inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values()
    return [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _with_options(code: UserCode, options: Mapping[str, Any]) -> RewardFunction:
    """The reward with `options` bound, or if `code` takes no completions, the reward that it makes of them."""
    function = code.load()
    # Most rewards take `**kwargs` for the columns, which would swallow a misspelt option.
    known = [each.name for each in keywords_of(function) if each.name not in TRAINER_ARGUMENTS]
    if unknown := [name for name in options if name not in known]:
        hint = suggest(unknown[0], known) if known else "Add it to the signature, or leave the option out."
        raise UserError(f"{code.key}: {code.name} has no parameter {unknown[0]!r}. {hint}")
    if accepted_by(function, dict.fromkeys(["completions", "completion_ids"])) and not inspect.isclass(function):
        return functools.partial(function, **options)
    try:
        made = function(**options)
    except (Exception, SystemExit) as error:
        kind = UserError if is_mistake(error) else Unavailable
        raise kind(f"{code.key}: {code.name} raised {describe(error)}. Check its options.") from error
    if not callable(made):
        raise UserError(
            f"{code.key}: {code.name} returned {made!r:.60} for its options. Return a reward function, or to be "
            "one, take completions or completion_ids."
        )
    return made
