"""SimPO, ORPO and CPO against TRL's experimental trainers, each on another family."""

import importlib

import pytest

import jaxrl
from tests import tiny
from tests.models.families import write_family
from tests.parity.peer import assert_same_training, trl_trainer

pytestmark = pytest.mark.parity
trl = pytest.importorskip("trl")


@pytest.mark.parametrize(
    ("model_type", "options", "kind", "their_options"),
    [
        (
            "gemma2",
            {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0, "label_smoothing": 0.1},
            "CPO",
            {"cpo_alpha": 0.0},
        ),
        ("gemma3_text", {"loss_type": "orpo", "beta": 0.5}, "ORPO", {"loss_type": None}),
        ("qwen3", {"loss_type": "cpo", "cpo_alpha": 0.7, "label_smoothing": 0.1}, "CPO", {"loss_type": "sigmoid"}),
    ],
    ids=["simpo", "orpo", "cpo"],
)
def test_five_steps_give_the_same_metrics_and_weights(
    configure, tmp_path, monkeypatch, model_type, options, kind, their_options
):
    from transformers import AutoTokenizer

    for name in (f"{kind}Trainer", f"{kind}Config"):
        experimental = getattr(importlib.import_module(f"trl.experimental.{kind.lower()}"), name)
        monkeypatch.setattr(trl, name, experimental, raising=False)
    folder = write_family(tmp_path / "start", model_type)
    overrides = (f"objective.{key}={value}" for key, value in options.items())
    config = configure(f"model.name={folder}", "data.shuffle=false", *overrides)
    settings = {key: value for key, value in (options | their_options).items() if value is not None}
    settings["model_init_kwargs"] = {"dtype": "float32", "attn_implementation": "eager"}
    settings["trainer_arguments"] = {"processing_class": AutoTokenizer.from_pretrained(folder)}

    trainer = trl_trainer(kind, config, rows := tiny.text_pairs(10), **settings)
    trainer.train()
    jaxrl.train(config, train_data=rows)
    # TRL's mean logits include the prompt and the padding, and it logs a cross-entropy of 0 for SimPO.
    skipped = {"logits/chosen", "logits/rejected"} | ({"nll_loss"} if options["loss_type"] == "simpo" else set())
    assert_same_training(tmp_path / "run", trainer, skipped)
