import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import UserError, concatenated_forward, dpo_loss, pad_to_length
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.formats import pairs as pair_formats
from jaxrl.training.job import Job
from tests import tiny
from tests.models.loading import load
from tests.objectives.gradients import assert_same, first_batch, nudged

MIXTURE = ("objective.loss_type=[sigmoid,ipo,sft]", "objective.loss_weights=[1,0.01,0.5]", "train.batch_size=7")
MESH = ("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2")
CONCATENATED = "objective.layout=concatenated"
_BASELINES = {}


@pytest.fixture
def baseline(configure):
    """Two rows a pair, all in one microbatch, on one device, with nothing computed twice."""
    if not _BASELINES:
        _BASELINES["dpo"] = first_batch(
            configure(*MIXTURE, CONCATENATED, "train.microbatch_size=7", "train.remat=none")
        )
    return _BASELINES["dpo"]


def test_the_loss_is_that_of_the_public_functions_on_plain_logits(configure, model_dir, baseline):
    model, reference, _ = load(model_dir)
    examples = Job(configure(), jax.devices()).read("train")["train"].examples[:7]
    batch = {}
    for side, name in enumerate(["chosen", "rejected"]):
        ids = [np.concatenate([x.prompt, x.answers[side]]) for x in examples]
        labels = [np.concatenate([x.prompt * 0 - 100, x.answers[side]]) for x in examples]
        for key, rows, pad in [
            ("input_ids", ids, 0),
            ("attention_mask", [x * 0 + 1 for x in ids], 0),
            ("labels", labels, -100),
        ]:
            batch[f"{name}_{key}"] = jnp.stack([pad_to_length(row, 48, pad) for row in rows])

    def logits(params, ids, mask):
        hidden, _ = model.forward(params, ids, jnp.broadcast_to(jnp.arange(48), ids.shape), jnp.full_like(ids, 48))
        return hidden @ params["lm_head"]["weight"].T

    def loss(params):
        policy, frozen = (concatenated_forward(logits, weights, batch) for weights in (params, reference))
        pairwise = functools.partial(
            dpo_loss, *policy[:2], *frozen[:2], chosen_lengths=policy[2], rejected_lengths=policy[3]
        )
        return pairwise().mean() + 0.01 * pairwise(loss_type="ipo").mean() - 0.5 * policy[0].sum() / policy[2].sum()

    value, grads = jax.jit(jax.value_and_grad(loss))(nudged(reference))
    assert_same(baseline, baseline._replace(loss=value, grads=grads))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "microbatches"),
    [
        ([CONCATENATED, "train.microbatch_size=3"], 3),
        ([CONCATENATED, *MESH], 2),
        (["data.packing=false"], 7),
        (["data.row_length=320", "train.microbatch_size=2"], 1),
        (["data.row_length=96", "train.remat=full"], 3),
        (["data.row_length=48", "train.remat=keep_attention", *MESH], 2),
        (["data.row_length=96", "objective.precompute_ref_log_probs=true"], 3),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else value,
)
def test_layout_packing_microbatches_and_mesh_never_change_the_result(configure, baseline, overrides, microbatches):
    outcome = first_batch(configure(*MIXTURE, *overrides))
    assert outcome.microbatches == microbatches
    assert_same(outcome, baseline)


@pytest.mark.slow
def test_the_tpu_kernel_gives_the_same_result_on_a_mesh(configure, baseline, monkeypatch):
    monkeypatch.setattr(LanguageModel, "for_platform", lambda spec, *_: LanguageModel(spec, kernel="interpreted"))
    outcome = first_batch(configure(*MIXTURE, "mesh.fsdp=2", "mesh.tensor=2"))
    assert outcome.length == 128
    assert_same(outcome, baseline)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_loss_is_ln_2_even_if_the_config_has_dropout(configure, tmp_path, dtype):
    folder = tiny.write_model(tmp_path / "dropout", attention_dropout=0.5)
    outcome = first_batch(configure(f"model.name={folder}", f"model.dtype={dtype}"), prepare=lambda params: params)
    assert outcome.loss == pytest.approx(math.log(2), abs=1e-6)
    assert outcome.metrics["rewards/chosen"] == pytest.approx(0, abs=1e-6)
    assert optax.tree.norm(outcome.grads) > 0.1


@pytest.mark.slow
def test_the_concatenated_layout_stacks_inside_the_compiled_step(configure, monkeypatch):
    seen, stack = [], pair_formats.concatenated_inputs
    monkeypatch.setattr(
        pair_formats, "concatenated_inputs", lambda batch: seen.append(batch["chosen_labels"]) or stack(batch)
    )
    first_batch(configure(CONCATENATED))
    assert {(isinstance(x, jax.core.Tracer), x.shape) for x in seen} == {(True, (1, 48))}


@pytest.mark.slow
def test_a_loss_that_sorts_the_batch_is_never_split(configure):
    aot = "objective.loss_type=aot", "train.batch_size=7"
    outcome = first_batch(configure(*aot, *MESH))
    assert outcome.microbatches == 1
    assert_same(outcome, first_batch(configure(*aot, CONCATENATED)))
    with pytest.raises(UserError, match=r"microbatch_size is 2.*Set it to 7"):
        first_batch(configure(*aot, "train.microbatch_size=2"))


def test_a_pair_that_does_not_fit_the_row_is_named(configure):
    with pytest.raises(UserError, match=r"train.jsonl line \d+ needs a row of \d+ tokens, but data.row_length is 16"):
        first_batch(configure("data.row_length=16"))


@pytest.mark.slow
def test_a_turn_inside_an_answer_is_read_but_not_scored_in_both_layouts(configure):
    chosen = [tiny.assistant("c"), {"role": "tool", "content": "d"}, tiny.assistant("e")]
    rows = [{"prompt": [tiny.user("q")], "chosen": chosen, "rejected": [tiny.assistant("f")]}]
    settings = (*MIXTURE, "data.max_length=64")
    # `first_batch` also checks that the `sft` term is divided by the tokens that it scores.
    assert_same(first_batch(configure(*settings, CONCATENATED), rows), first_batch(configure(*settings), rows))
