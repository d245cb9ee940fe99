"""A new objective, with a teacher of another architecture and a stored extra, needs no change to the loop."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import objectives
from jaxrl.collate.rows import decoder_rows, sum_by_answer
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.losses.weighted import WeightedSum
from jaxrl.objectives.base import AuxiliaryModel
from jaxrl.objectives.batches import Losses
from jaxrl.objectives.sft import SFT
from tests import tiny

ROWS = [{"prompt": x["prompt"], "completion": x["chosen"], "weight": n} for n, x in enumerate(tiny.text_pairs(4))]


def summed_logps(folder):
    model, sums = jaxrl.load_model(folder, mesh={"fsdp": 1}), []
    for row in ROWS:
        prompt = model.tokenizer(row["prompt"]).input_ids
        ids = jnp.array([prompt + model.tokenizer(row["completion"], add_special_tokens=False).input_ids + [tiny.EOS]])
        labels = np.where(np.arange(ids.shape[1]) < len(prompt), -100, ids)
        logits = model.apply(model.params, jnp.pad(ids, ((0, 0), (0, 48 - ids.shape[1]))))[0, : ids.shape[1] - 1]
        sums.append(-float(jaxrl.cross_entropy(logits, labels[0, 1:]).total))
    return np.array(sums)


@pytest.mark.slow
@pytest.mark.parametrize("is_held", [True, False])
def test_a_loss_reads_a_teacher_and_an_extra(configure, model_dir, tmp_path, monkeypatch, is_held):
    folder = tiny.write_model(tmp_path / "teacher", seed=1, num_hidden_layers=1, intermediate_size=24)
    pretrained = Pretrained(ModelConfig(name=folder))
    teacher = pretrained.model("cpu")

    def logps(model, params, microbatch):
        return sum_by_answer(model.score(params, decoder_rows(microbatch.rows)).logps, microbatch.rows, 4, 1)[:, 0]

    class Imitation(SFT):
        def encode(self, record):
            extras = {"weight": np.float32(record.fields["weight"])}
            return super().encode(record).then(lambda example: dataclasses.replace(example, extras=extras))

        def auxiliary_models(self):
            precompute = None if is_held else lambda params, microbatch: logps(teacher, params, microbatch)
            return {"teacher": AuxiliaryModel(pretrained, teacher, precompute)}

        def term_weights(self, examples):
            return {"gap": len(examples)}

        def loss(self, params, microbatch, context):
            own = logps(self.format.model, params, microbatch)
            theirs = (
                logps(teacher, context.auxiliary["teacher"], microbatch) if is_held else microbatch.shared["teacher"]
            )
            gaps = jnp.where(own < 0, microbatch.shared["weight"] * (own - theirs) ** 2, 0)
            return Losses({"gap": WeightedSum(gaps.sum(), (own < 0).sum())}, {})

    monkeypatch.setattr(objectives, "_CLASSES", [("sft", Imitation)])
    result = jaxrl.train(configure("objective.name=sft", "train.steps=1"), train_data=ROWS)
    expected = np.mean(np.arange(4) * (summed_logps(model_dir) - summed_logps(folder)) ** 2)
    assert result.metrics["loss"] == pytest.approx(expected, rel=1e-3)
