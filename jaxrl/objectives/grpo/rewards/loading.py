"""From a reward's name in a config to its function: a built-in, or one in the user's file."""

import re
from pathlib import Path
from typing import Any

from jaxrl.errors import UserError, suggest
from jaxrl.objectives.grpo.config import GRPOConfig, RewardConfig
from jaxrl.objectives.grpo.rewards import built_in
from jaxrl.objectives.grpo.rewards.built_in import as_text
from jaxrl.objectives.on_policy import RewardFunction
from jaxrl.user_files import import_file


def load_reward(reward: RewardConfig, config: GRPOConfig) -> RewardFunction:
    if reward.name == "regex":
        return lambda completions: [float(bool(re.search(str(reward.pattern), as_text(x)))) for x in completions]
    if reward.name == "length":
        target, limit = reward.target_length, config.max_completion_length
        return lambda completion_ids: [built_in.closeness_of_length(len(x), target, limit) for x in completion_ids]
    if match := built_in.MATCHES.get(reward.name):
        return match(reward.column)
    path, _, name = reward.name.rpartition(":")
    functions = {key: value for key, value in vars(_run_file(path)).items() if callable(value)}
    if name not in functions:
        raise UserError(f"objective.rewards: {path} has no function {name}. {suggest(name, functions)}")
    return functions[name]


def _run_file(name: str) -> Any:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"objective.rewards: there is no file {name}. A relative path starts at the working directory.")
    try:
        return import_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"objective.rewards: loading {name} raised {error!r}. Mend that file.") from error
