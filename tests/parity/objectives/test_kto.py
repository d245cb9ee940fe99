"""KTO's steps against those of TRL's trainer, which takes each batch at once."""

from pathlib import Path

import numpy as np
import pytest

import jaxrl
from tests import tiny
from tests.parity.peer import trl_trainer

pytestmark = pytest.mark.parity
pytest.importorskip("trl")

WEIGHTS = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
SETTINGS = "objective.name=kto", "data.shuffle=false", *(f"objective.{key}={x}" for key, x in WEIGHTS.items())


def assert_same_steps(run, trainer, left_out=()):
    ours = [line for line in tiny.read_metrics(run) if "loss" in line]
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    for own, line in zip(ours, theirs, strict=True):
        expected = {name: value for name, value in line.items() if name not in left_out}
        assert {name: own[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    weights = trainer.model.state_dict()
    for name, weight in tiny.read_weights(run / "model").items():
        np.testing.assert_allclose(weight, weights[name].numpy(), atol=5e-5, err_msg=name)


def test_six_steps_in_microbatches_on_two_devices_with_a_short_batch_and_an_evaluation(configure):
    import datasets

    rows = [
        {"prompt": x["prompt"], "completion": x["chosen" if n % 4 else "rejected"], "label": n % 4 > 0}
        for n, x in enumerate(tiny.text_pairs(15))
    ]
    # With BOS and EOS, every record fits, but not every prompt with another's answer.
    limit = 20
    rows = [row | {"prompt": row["prompt"][: limit - 2 - len(row["completion"])]} for row in rows]
    split = "train.batch_size=6", "data.packing=false", "mesh.data=2"
    config = configure(*SETTINGS, *split, "train.steps=6", f"data.max_length={limit}")
    trainer = trl_trainer("KTO", config, rows, max_length=limit, per_device_eval_batch_size=6, **WEIGHTS)
    assert any(len(x["prompt_ids"] + x["KL_completion_ids"]) > limit for x in trainer.train_dataset)
    trainer.train()
    assert sum(line.get("kl", 0) > 0.1 for line in trainer.state.log_history) >= 3

    # TRL shuffles the training data once.
    in_its_order = datasets.Dataset.from_list(rows).shuffle(seed=trainer.args.seed)
    result = jaxrl.train(config, train_data=in_its_order, eval_data=rows[:12])
    assert_same_steps(Path(result.output_dir), trainer)
    evaluated = trainer.evaluate(datasets.Dataset.from_list(rows[:12]))
    for name in ("loss", "kl"):
        assert result.metrics[f"eval/{name}"] == pytest.approx(evaluated[f"eval_{name}"], rel=1e-4)


def test_apo_zero_unpaired_on_pairs(configure):
    """A batch is all the answers, since TRL parts a pair's halves when it shuffles."""
    rows, loss_type = tiny.text_pairs(4), "apo_zero_unpaired"
    config = configure(*SETTINGS, f"objective.loss_type={loss_type}", "train.batch_size=8")
    trainer = trl_trainer("KTO", config, rows, loss_type=loss_type, **WEIGHTS)
    trainer.train()
    assert_same_steps(Path(jaxrl.train(config, train_data=rows).output_dir), trainer, left_out=["kl"])
