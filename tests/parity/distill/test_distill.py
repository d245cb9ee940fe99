"""Several optimiser steps against TRL's, from a teacher of another family and width."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

import jaxrl
from tests import tiny
from tests.models.families import write_random
from tests.parity.peer import record_completions, trl_trainer

pytestmark = pytest.mark.parity
pytest.importorskip("trl")

PAIRS = tiny.text_pairs(12)


@pytest.fixture
def models(tmp_path):
    """The student scales its logits, and often stops early. The teacher caps its own."""
    student = write_random(
        tmp_path / "student", "granite", architectures=["GraniteForCausalLM"], tie_word_embeddings=False
    )
    (student / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(4, 264, 9)]}))
    # transformers' default attention ignores its cap.
    changes = {"architectures": ["Gemma2ForCausalLM"], "hidden_size": 48, "attn_logit_softcapping": None}
    return student, write_random(tmp_path / "teacher", "gemma2", **changes)


def our_steps(configure, models, rows, options, *overrides):
    objective = json.dumps({"name": "distill", "teacher": str(models[1])} | options)
    settings = f"objective={objective}", f"model.name={models[0]}", "data.shuffle=false", "train.steps=3"
    config = configure(*settings, *overrides)
    return config, tiny.read_metrics(Path(jaxrl.train(config, train_data=rows).output_dir))


def assert_same_steps(ours, trainer, keys):
    trainer.train()
    for line, theirs in zip(ours, trainer.state.log_history[:-1], strict=True):
        assert keys <= set(theirs) & set(line)
        for key in set(theirs) & set(line) - {"step_time", "epoch"}:
            np.testing.assert_allclose(line[key], theirs[key], rtol=2e-4, err_msg=f"{key} at {line['step']}")


@pytest.mark.parametrize(
    ("beta", "is_greedy", "overrides"),
    [(0.0, True, []), (0.5, False, ["data.packing=false"]), (1.0, False, ["mesh={fsdp: 2, tensor: 2}"])],
)
def test_on_policy_steps_are_those_of_the_distillation_trainer(
    configure, models, monkeypatch, beta, is_greedy, overrides
):
    import trl

    drawn = record_completions(monkeypatch)
    rows = [{"prompt": pair["prompt"]} for pair in PAIRS]
    options = {"beta": beta, "temperature": 0.7, "max_completion_length": 6, "top_k": int(is_greedy)}
    config, ours = our_steps(configure, models, rows, options, *overrides)
    assert len({len(completion) for batch in drawn for completion in batch}) > 1

    # TRL finds greedy completions by itself, and is given ours otherwise.
    if not is_greedy:
        monkeypatch.setattr(trl.DistillationTrainer, "_generate_single_turn", lambda *_, **__: drawn.pop(0))
    teacher = {"teacher_model": str(models[1])}
    trainer = trl_trainer("Distillation", config, rows, teacher, shuffle_dataset=False, **options)
    lengths = {f"completions/{name}" for name in ("mean_length", "clipped_ratio", "max_terminated_length")}
    assert_same_steps(ours, trainer, {"loss", "grad_norm", "entropy", "num_tokens"} | lengths)


def test_off_policy_steps_are_those_of_the_gkd_trainer(configure, models, monkeypatch):
    import trl
    from trl.experimental import gkd

    rows = [{"messages": [tiny.user(pair["prompt"]), tiny.assistant(pair["chosen"])]} for pair in PAIRS]
    # TRL also scores whatever the template writes after a turn's end.
    for folder in models:
        tiny.write_tokenizer(folder, template=tiny.TEMPLATE.replace("</s>{{ '\\n' }}", "</s>"), post="$A", pad="<pad>")
    config, ours = our_steps(configure, models, rows, {"beta": 0.5, "on_policy": False}, "data.max_length=96")
    for name in ("GKDConfig", "GKDTrainer"):
        monkeypatch.setattr(trl, name, getattr(gkd, name), raising=False)
    arguments = {"teacher_model": str(models[1]), "processing_class": AutoTokenizer.from_pretrained(models[0])}
    trainer = trl_trainer("GKD", config, rows, arguments, lmbda=0.0, beta=0.5)
    assert_same_steps(ours, trainer, {"loss", "grad_norm"})
