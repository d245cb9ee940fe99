import math

import pytest

from jaxrl.data.text.drafts import Tokens
from jaxrl.data.text.encoding import Encoder
from tests.models.loading import RECORDED, TOKENS
from tests.objectives.gradients import assert_same, first_batch
from tests.tiny import assistant, user

ROWS = [
    {"text": "a plain text of some length"},
    {"prompt": "short", "completion": "!"},
    {"messages": [user("a"), assistant("b"), user("c"), assistant("d e f")]},
    {"prompt": [user("q")], "completion": [assistant("an answer")]},
    {"text": "x"},
]
SFT = "objective.name=sft", "train.batch_size=5", "data.max_length=64"


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["data.packing=false"], ["mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2"]])
def test_tokens_weigh_the_same_however_the_batch_is_split(configure, overrides):
    whole = first_batch(configure(*SFT, "data.row_length=256"), ROWS)
    assert whole.microbatches == 1
    assert_same(first_batch(configure(*SFT, *overrides), ROWS), whole)


@pytest.mark.slow
def test_the_loss_is_the_mean_cross_entropy_recorded_from_transformers(configure, monkeypatch):
    monkeypatch.setattr(Encoder, "tokenize", lambda *_: [Tokens(TOKENS, None)])
    outcome = first_batch(configure(*SFT), [{"text": "replaced"}], prepare=lambda params: params)
    assert outcome.loss == pytest.approx(-RECORDED["plain"] / (len(TOKENS) - 1), abs=1e-5)
    assert 0 < outcome.metrics["entropy"] < math.log(264)
