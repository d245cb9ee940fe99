"""From a reward's name in a config to its function: a built-in, or one in the user's file."""

import re

from jaxrl.objectives.grpo.config import GRPOConfig, RewardConfig
from jaxrl.objectives.grpo.rewards import built_in
from jaxrl.objectives.grpo.rewards.built_in import as_text
from jaxrl.objectives.setup import RewardFunction


def load_reward(reward: RewardConfig, config: GRPOConfig) -> RewardFunction:
    if reward.user_code:
        return reward.user_code.load()
    if reward.name == "regex":
        return lambda completions: [float(bool(re.search(str(reward.pattern), as_text(x)))) for x in completions]
    if reward.name == "length":
        target, limit = reward.target_length, config.max_completion_length
        return lambda completion_ids: [built_in.closeness_of_length(len(x), target, limit) for x in completion_ids]
    return built_in.MATCHES[reward.name](reward.column)
