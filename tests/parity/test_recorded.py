"""The values that the other tests compare with are those that TRL and transformers give today."""

import numpy as np
import pytest

from tests.recorded.cases import read_cases
from tests.recorded.scores import SCORES

pytestmark = pytest.mark.parity


@pytest.mark.parametrize("name", ["losses/dpo_losses.jsonl", "losses/grpo_losses.jsonl"])
def test_the_recorded_losses_are_those_of_trl(name):
    from tests.recorded.trl_losses import RECORDERS

    for case in read_cases(name):
        for key, value in RECORDERS[name](case).items():
            np.testing.assert_allclose(case[key], value, rtol=2e-6, atol=1e-12, err_msg=f"{key} of {case['options']}")


@pytest.mark.parametrize("group", SCORES)
def test_the_recorded_scores_are_those_of_transformers(group):
    from tests.recorded.transformers_scores import scores_of

    assert scores_of(group) == pytest.approx(SCORES[group], abs=1e-4)
