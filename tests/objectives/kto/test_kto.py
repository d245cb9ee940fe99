"""KTO's steps. `tests/parity/objectives` compares them with TRL's."""

import jax
import numpy as np
import pytest

import jaxrl
from tests import tiny, tiny_vision
from tests.models.families import write_random
from tests.objectives.gradients import assert_same, first_batch
from tests.training.runs import assert_same_run, interrupted

pytestmark = [pytest.mark.slow, pytest.mark.shares_programs]

KTO, APO = "objective.name=kto", "objective.loss_type=apo_zero_unpaired"


def halves(pair, answers_from=None):
    """The pair as two labelled answers, or its prompt with another pair's."""
    own = {name: value for name, value in pair.items() if name not in ("chosen", "rejected")}
    return [own | {"completion": (answers_from or pair)[x], "label": x == "chosen"} for x in ("chosen", "rejected")]


@pytest.fixture(scope="module")
def worse_reference(tmp_path_factory):
    """Sure of the wrong tokens, so that the KL estimate is above 0 and counts."""
    folder = tiny.write_model(tmp_path_factory.mktemp("reference"), seed=1, hidden_size=64, num_hidden_layers=1)
    return f"objective.ref_model={folder}"


def test_no_split_of_the_batch_changes_the_loss_or_the_gradient(configure, tmp_path, worse_reference):
    """With experts, whose load is added up in a pass that reads the sums of the other two."""
    model = f"model.name={write_random(tmp_path / 'mixtral', 'mixtral', router_aux_loss_coef=0.5)}"
    settings = KTO, model, worse_reference, "train.batch_size=13"
    rows = [*tiny.text_pairs(5), *halves(tiny.text_pairs(1, seed=1)[0])[:1]]
    whole = first_batch(configure(*settings, "data.row_length=192", "train.microbatch_size=4"), rows)
    # Some of these rows are too narrow for all the answers to a prompt.
    split = first_batch(configure(*settings, "data.packing=false", "mesh.data=2", "mesh.fsdp=2"), rows)
    assert (whole.microbatches, split.microbatches) == (1, 2)
    assert whole.metrics["kl"] > 1
    assert whole.metrics["aux_loss"] > 0
    assert_same(split, whole)


def test_the_kl_estimate_is_the_mean_log_ratio_of_other_prompts_answers_after_each_image(configure, tmp_path):
    model = f"model.name={tiny_vision.write_model(tmp_path / 'vision', 'idefics3')}"
    settings = KTO, model, "objective.beta=1", "train.batch_size=6", "data.max_length=256", "model.freeze_vision=true"
    # The words of these prompts are the same, and only their images tell them apart.
    pairs = [tiny_vision.pair([tiny_vision.noise(16, 16, n)], chosen="c" * n, rejected="D" * 2 * n) for n in (1, 2, 5)]
    mismatched = [row for number, pair in enumerate(pairs) for row in halves(pair, pairs[number - 1])]

    def flatter(params):
        return jax.tree.map(lambda x: x / 2, params)

    expected = first_batch(configure(*settings, APO), mismatched, prepare=flatter).metrics
    kl = first_batch(configure(*settings), pairs, prepare=flatter).metrics["kl"]
    assert kl == pytest.approx((expected["rewards/chosen"] + expected["rewards/rejected"]) / 2, rel=1e-5)
    assert kl > 0.1


def test_a_batch_with_one_prompt_takes_a_kl_of_0_like_apo_with_precomputed_scores(configure, worse_reference):
    rows, settings = tiny.text_pairs(1), (KTO, worse_reference, "objective.undesirable_weight=2")
    kto = first_batch(configure(*settings), rows)
    assert kto.metrics.pop("kl") == 0
    assert_same(kto, first_batch(configure(*settings, APO, "objective.precompute_ref_log_probs=true"), rows))


def test_a_run_with_lora_raises_the_held_out_margin_and_resumes_exactly(configure, tmp_path, caplog):
    # An epoch is 17 answers, so its last batch is of one.
    data = {"train_data": [*tiny.text_pairs(8), halves(tiny.text_pairs(1, seed=2)[0])[0]]}
    data["eval_data"] = tiny.text_pairs(5, seed=1)
    settings = KTO, "model.lora.rank=4", "optimizer.learning_rate=1e-2", "objective.desirable_weight=2"
    settings += "train.steps=7", "train.eval_on_start=true", "train.eval_every=7"
    settings += ("train.metric_for_best_model=rewards/margins",)
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"), **data)
    assert "has 9 good and 8 bad answers, which the weights leave out of balance" in caplog.text
    lines = tiny.read_metrics(tmp_path / "unbroken")
    before, after = (line for line in lines if "eval/loss" in line)
    assert (before["eval/loss"], before["eval/rewards/margins"]) == pytest.approx((0.75, 0), abs=1e-5)
    assert after["eval/rewards/margins"] > 0.2
    assert np.isfinite([line["loss"] for line in lines if "loss" in line]).tolist() == [True] * 7

    interrupted(configure(*settings), after=3, **data)
    jaxrl.train(configure(*settings), **data)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
