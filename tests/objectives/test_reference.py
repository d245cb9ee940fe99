"""`objective.ref_model`. A reference's log-probabilities are those that it gives as the policy."""

import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import UserError
from tests import tiny, tiny_seq2seq, tiny_vision
from tests.training.runs import interrupted

pytestmark = pytest.mark.shares_programs


def shaken(folder, part=""):
    """Changes the weights whose names hold `part`."""
    rng, weights = np.random.default_rng(0), tiny.read_weights(folder)
    weights |= {name: x + rng.normal(0, 0.1, x.shape).astype(x.dtype) for name, x in weights.items() if part in name}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def assert_is_the_reference(configure, reference, rows, *overrides):
    own = jaxrl.evaluate(configure(*overrides, f"model.name={reference}", "model.lora=null"), eval_data=rows)
    metrics = jaxrl.evaluate(configure(*overrides, f"objective.ref_model={reference}"), eval_data=rows)
    expected = 0.1 * (metrics["logps/chosen"] - own["logps/chosen"])
    assert abs(expected) > 1e-3
    assert metrics["rewards/chosen"] == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("override", ["objective.precompute_ref_log_probs=true", "model.lora={rank: 2}"])
def test_it_may_be_of_another_size(configure, tmp_path, override):
    other = tiny.write_model(tmp_path / "other", seed=1, num_hidden_layers=1, intermediate_size=24)
    assert_is_the_reference(configure, other, tiny.text_pairs(4), override)


@pytest.mark.slow
def test_it_may_be_an_adapter(configure, tmp_path):
    jaxrl.train(configure("model.lora={rank: 2}", "optimizer.learning_rate=0.03"))
    assert_is_the_reference(configure, tmp_path / "run" / "adapter", tiny.text_pairs(4))


@pytest.mark.slow
def test_of_an_encoder_decoder(configure, model_of, tmp_path):
    other = shaken(tiny_seq2seq.write_model(tmp_path / "other", "t5"))
    rows = [{"prompt": x["source"], "chosen": x["target"], "rejected": x["source"]} for x in tiny_seq2seq.pairs(4)]
    data = "data={max_source_length: 16, max_target_length: 16}"
    assert_is_the_reference(configure, other, rows, f"model.name={model_of('t5')}", data)


@pytest.mark.slow
def test_it_sees_through_its_own_tower_although_the_policys_is_frozen(configure, tmp_path):
    policy, other = (tiny_vision.write_model(tmp_path / name, "llava") for name in ("policy", "other"))
    rows = [tiny_vision.pair([tiny_vision.noise(20, 20)])]
    settings = f"model.name={policy}", "model.freeze_vision=true", "data.max_length=128"
    assert_is_the_reference(configure, shaken(other, "vision_tower"), rows, *settings)

    grpo = f"objective={{name: grpo, num_generations: 2, max_completion_length: 3, beta: 0.1, ref_model: {other}}}"
    result = jaxrl.train(
        configure(*settings, grpo, "train.steps=1"),
        train_data=rows,
        reward_funcs=lambda completion_ids: list(map(sum, completion_ids)),
    )
    assert result.metrics["kl"] > 1e-6


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_reference_wherever_it_lies(configure, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=1)
    interrupted(configure(f"objective.ref_model={other}"), after=2)
    with pytest.raises(UserError, match="the reference's weights or architecture differ"):
        jaxrl.train(configure())
    assert jaxrl.train(configure(f"objective.ref_model={other.rename(tmp_path / 'moved')}")).metrics["step"] == 5


def test_one_that_cannot_score_the_rows_is_refused(configure, model_of, tmp_path):
    renamed = tiny.write_model(tmp_path / "renamed")
    (renamed / "tokenizer.json").write_text((renamed / "tokenizer.json").read_text().replace("<turn>", "<t>"))
    cases = {
        model_of("t5"): "is a t5 model",
        renamed: "another vocabulary",
        tiny.write_model(tmp_path / "short", max_position_embeddings=16): "only 16 positions",
        tmp_path: "has no config.json",
    }
    for folder, message in cases.items():
        with pytest.raises(UserError, match=rf"objective\.ref_model: .*{message}"):
            jaxrl.train(configure(f"objective.ref_model={folder}"))
    with pytest.raises(UserError, match="ref_model has no effect"):
        configure("objective.loss_type=simpo", "objective.ref_model=any")
