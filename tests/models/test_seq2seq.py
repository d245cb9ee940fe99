import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl.data.seq2seq.collator import Seq2SeqCollator
from jaxrl.models.layers import dropout
from jaxrl.models.seq2seq.model import EncoderDecoder
from tests import tiny_seq2seq as tiny
from tests.objectives.seq2seq.running import Loaded
from tests.recorded.scores import SCORES
from tests.tiny import read_weights


def loss_of(loaded, family, key=None, **options):
    options = {"max_source_length": 16, "max_target_length": 12} | tiny.languages(family) | options
    batch = Seq2SeqCollator(loaded.pretrained.tokenizer, **options)(tiny.pairs(3))
    return float(jaxrl.cross_entropy(loaded.logits(batch, key), batch["labels"]).mean())


def rewritten(folder, family, change):
    weights = change(read_weights(tiny.write_model(folder, family)))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


# Recorded from transformers on the same weights and texts.
LOSSES = SCORES["seq2seq"]


@pytest.mark.parametrize("family", LOSSES)
def test_the_loss_is_that_of_transformers_with_any_padding_and_filler(model_of, family):
    loss = loss_of(Loaded(model_of(family)), family, max_source_length=40, max_target_length=23, batch_size=5)
    assert loss == pytest.approx(LOSSES[family], abs=1e-4)


def test_bfloat16_is_close(model_of):
    loss = loss_of(Loaded(model_of("mbart25"), dtype="bfloat16"), "mbart25")
    assert 0 < abs(loss - LOSSES["mbart25"]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["dropout", "attention_dropout", "activation_dropout", "decoder_layerdrop"])
def test_each_kind_of_dropout_follows_its_key(tmp_path, setting):
    loaded = Loaded(tiny.write_model(tmp_path, "bart", **{"dropout": 0.0, setting: 0.5}))
    losses = [loss_of(loaded, "bart", jax.random.key(seed)) for seed in (0, 0, 1, 2, 3)]
    assert losses[0] == losses[1]
    assert len(set(losses)) > 1


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    masks = [np.asarray(dropout(np.ones((300, 512), np.float32), 0.25, jax.random.key(seed))) for seed in range(2)]
    assert masks[0].mean() == pytest.approx(1, abs=0.01)
    assert (masks[0] == 0).mean() == pytest.approx(0.25, abs=0.005)
    for other in (masks[1], np.roll(masks[0], 1, 0), np.roll(masks[0], 1, 1)):
        assert abs(np.corrcoef(masks[0].ravel(), other.ravel())[0, 1]) < 0.01


def test_barts_older_files_load(tmp_path):
    def older(weights):
        weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
        weights["decoder.embed_tokens.weight"] = weights.pop("shared.weight")
        return weights | {"final_logits_bias": np.zeros((1, 22), np.float32)}

    assert loss_of(Loaded(rewritten(tmp_path, "bart", older)), "bart") == pytest.approx(LOSSES["bart"], abs=1e-4)


def test_a_logit_bias_is_refused_and_not_dropped(tmp_path):
    folder = rewritten(tmp_path, "bart", lambda weights: weights | {"final_logits_bias": np.ones((1, 22), np.float32)})
    with pytest.raises(jaxrl.UserError, match="no place for final_logits_bias"):
        Loaded(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("t5", {"feed_forward_proj": "gated-mish"}, "dense_act_fn='mish'"),
        ("t5", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("bart", {"decoder_attention_heads": 5}, "decoder_attention_heads must divide d_model"),
        ("bart", {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("bart", {"pad_token_id": None}, "no pad_token_id"),
        ("bart", {"decoder_start_token_id": None}, "no decoder_start_token_id"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(family, changes, message):
    with pytest.raises(jaxrl.UserError, match=message):
        EncoderDecoder.read_spec(tiny.FAMILIES[family] | changes)
