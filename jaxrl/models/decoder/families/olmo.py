"""OLMo 2 and 3: norms after each branch, and on the queries and keys of all heads together."""

from jaxrl.models.decoder.families.base import Config, Family, biases, describe
from jaxrl.models.decoder.spec import DecoderSpec


def olmo(config: Config) -> DecoderSpec:
    return describe(config, branch_norms="after", qk_norm="all_heads", **biases(config))


FAMILIES = {"olmo2": Family(olmo, unset=("sliding_window",)), "olmo3": Family(olmo)}
