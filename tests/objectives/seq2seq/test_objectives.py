import math
from functools import partial

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data.seq2seq.collator import Seq2SeqCollator
from jaxrl.models.seq2seq.transformer import Stack
from jaxrl.training.job import Job
from tests import tiny_seq2seq as tiny
from tests.objectives.gradients import assert_same, first_batch
from tests.objectives.seq2seq.running import Loaded

ROWS = tiny.pairs(7)
PAIRS = [
    {"prompt": x["source"], "chosen": x["target"], "rejected": y["target"]}
    for x, y in zip(ROWS, ROWS[1:] + ROWS, strict=False)
]
DPO = "objective={name: dpo}"


def plain_logits(folder, rows):
    loaded = Loaded(folder)
    batch = Seq2SeqCollator(loaded.pretrained.tokenizer, max_source_length=16, max_target_length=12)(rows)
    return loaded.logits(batch), batch["labels"]


@pytest.mark.slow
def test_the_smoothed_loss_is_cross_entropy_in_any_split_bucket_and_mesh(configure, model_of):
    settings = "objective.label_smoothing=0.1", "train.batch_size=7"
    outcome = partial(first_batch, rows=ROWS, prepare=lambda params: params)
    whole, logits = outcome(configure(*settings)), plain_logits(model_of("t5"), ROWS)
    assert whole.loss == pytest.approx(float(jaxrl.cross_entropy(*logits, label_smoothing=0.1).mean()), rel=1e-5)
    assert whole.metrics["nll_loss"] == pytest.approx(float(jaxrl.cross_entropy(*logits).mean()), rel=1e-5)

    mesh = "mesh={data: 2, fsdp: 2, tensor: 2}", "train.microbatch_size=1", "train.remat=full"
    split = outcome(configure(*settings, *mesh, "data.length_buckets=[[12, 10]]"))
    assert (whole.microbatches, split.microbatches) == (1, 2)
    assert_same(split, whole)


def test_microbatches_take_their_narrowest_bucket_and_hosts_their_own_rows(configure):
    job = Job(configure("data.length_buckets=[4, 8]", "train.microbatch_size=2"), jax.devices())
    rows = [{"source": "a " * length, "target": "b"} for length in (1, 12, 5, 2, 3, 6, 7)]
    dataset = job.read("train", train_data=rows)["train"]
    shape = job.microbatch_shape(dataset)
    batch = job.objective.collate(dataset.examples, shape)
    assert [x.rows.sources.tokens.shape for x in batch.microbatches] == [(2, 16), (2, 8), (2, 4), (2, 4)]
    assert [x.rows.ids.tolist() for x in batch.microbatches] == [[1, 2], [5, 6], [0, 3], [4, -1]]
    assert (batch.stats.used_slots, batch.stats.slots) == (36 + 7 + 14, 2 * (28 + 16 + 8 + 8))
    second_host = job.objective.collate(dataset.examples, type(shape)(2, shape.length, (1,)))
    assert [x.rows.ids.tolist() for x in second_host.microbatches] == [[2], [6], [3], [-1]]


@pytest.mark.slow
def test_dpo_starts_at_ln_2_with_one_pass_of_each_stack_for_a_pair(configure, model_of, monkeypatch):
    passes, run = [], Stack.__call__
    monkeypatch.setattr(Stack, "__call__", lambda self, x, *rest: passes.append(x.shape[:3]) or run(self, x, *rest))
    outcome = first_batch(configure(DPO, "train.batch_size=7", "train.microbatch_size=4"), PAIRS, prepare=lambda x: x)
    assert passes == [(4, 1, 16), (4, 2, 12)] * 2
    assert outcome.loss == pytest.approx(math.log(2), abs=1e-6)
    assert outcome.metrics["rewards/chosen"] == pytest.approx(0, abs=1e-6)
    assert all(np.any(grad) for grad in jax.tree.leaves(outcome.grads))
    for side in ("chosen", "rejected"):
        logits = plain_logits(model_of("t5"), [{"source": pair["prompt"], "target": pair[side]} for pair in PAIRS])
        assert outcome.metrics[f"logps/{side}"] == pytest.approx(
            -float(jaxrl.cross_entropy(*logits).total) / 7, rel=1e-5
        )


@pytest.mark.slow
def test_dpo_with_stored_reference_scores_on_a_mesh_is_the_same(configure):
    settings = DPO, "train.batch_size=7", "objective.loss_type=[ipo, sft]"
    split = configure(*settings, "objective.precompute_ref_log_probs=true", "mesh={fsdp: 2}", "train.microbatch_size=2")
    assert_same(first_batch(split, PAIRS), first_batch(configure(*settings), PAIRS))


def test_what_is_cut_dropped_or_suspicious_is_reported(configure):
    rows = [
        {"source": "a " * 20, "target": "b"},
        {"source": "a", "target": ""},
        {"source": "a", "target": "z " + "b " * 20},
    ]
    dataset = Job(configure(), jax.devices()).read("train", train_data=rows)["train"]
    warnings = "\n".join(dataset.report.warnings())
    for finding in ("source lost its end", "target is empty", "target lost its end", "tokenizer does not know"):
        assert finding in warnings
    assert [example.prompt[-1] for example in dataset.examples] == [1, 1]
    assert dataset.examples[0].cuts == ((0, 15, (4,) * 5),)

    pairs = [PAIRS[0] | {"chosen": "a", "rejected": "a"}, PAIRS[0] | {"chosen": "a " * 12, "rejected": "a " * 13}]
    warnings = "\n".join(Job(configure(DPO), jax.devices()).read("train", train_data=pairs)["train"].report.warnings())
    assert "the answers are equal" in warnings
    assert "the answers differ only after the cut" in warnings


@pytest.mark.parametrize(
    ("family", "overrides", "rows", "message"),
    [
        ("bart", ["data.max_source_length=65"], ROWS, "data.max_source_length is 65, but the model has 64 positions"),
        ("bart", ["data.max_target_length=65"], ROWS, "data.max_target_length is 65, but the model has 64 positions"),
        ("mbart25", ["data.tgt_lang=xx_XX"], ROWS, "tgt_lang is 'xx_XX', which the tokenizer does not know"),
        ("t5", ["data.max_length=9"], ROWS, "data.max_length has no effect"),
        ("t5", ["data.length_buckets=17"], ROWS, "length_buckets has 17"),
        ("t5", ["objective.generation_config.top_p=0.5"], ROWS, "top_p has no effect without do_sample"),
        ("t5", ["objective.generation_config.num_beams=2", "objective.predict_with_generate=false"], ROWS, "no effect"),
        ("t5", ["objective={name: sft}"], ROWS, "cannot train a t5 model"),
        ("t5", [], [{"input_ids": [4, 99], "labels": [4]}], "token 99, but the model has only 12"),
        ("t5", [DPO, "objective.layout=concatenated"], PAIRS, "objective.layout has no effect"),
        ("t5", [DPO], [PAIRS[0] | {"prompt": [{"role": "user", "content": "a"}]}], "plain text, not messages"),
    ],
)
def test_a_mistake_is_refused_before_a_run_starts(configure, tmp_path, family, overrides, rows, message):
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.train(configure(*overrides, family=family), train_data=rows)
    assert not (tmp_path / "run").exists()
