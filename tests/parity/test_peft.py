"""Adapters go both ways between jaxrl and PEFT."""

import math

import numpy as np
import pytest

import jaxrl
from tests import tiny, tiny_vision

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error:.*adapter keys")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.arange(1000, 1024)[None]


def ours(name, **options):
    model = jaxrl.load_model(name, mesh={"fsdp": 1}, **options)
    return np.asarray(model.apply(model.params, IDS))


def theirs(model, **inputs):
    import torch

    with torch.no_grad():
        return model.eval()(**inputs or {"input_ids": torch.tensor(IDS)}).logits.numpy()


def train(folder, model, rows):
    config = {"output_dir": folder, "model": model, "objective": {"name": "dpo"}, "mesh": {"fsdp": 1}}
    return jaxrl.train(config | {"optimizer": {"learning_rate": 2e-3}, "train": {"steps": 2}}, train_data=rows)


def test_we_load_and_continue_an_adapter_of_peft_and_it_loads_ours(tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    plain = theirs(base)
    settings = {"r": 4, "lora_alpha": 1, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    adapted.save_pretrained(tmp_path / "theirs")
    expected = theirs(adapted)
    assert np.abs(expected - plain).max() > 1
    print(f"their adapter: {np.abs(ours(tmp_path / 'theirs') - expected).max():.1e}")
    np.testing.assert_allclose(ours(tmp_path / "theirs"), expected, atol=5e-4, rtol=0)

    result = train(tmp_path / "run", {"name": tmp_path / "theirs"}, tiny.text_pairs(1))
    assert tiny.read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    loaded = theirs(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter", dtype=torch.float32))
    assert np.abs(loaded - expected).max() > 0.1
    for logits in (ours(tmp_path / "run" / "adapter"), theirs(AutoModelForCausalLM.from_pretrained(result.model_dir))):
        print(f"our adapter: {np.abs(logits - loaded).max():.1e}")
        np.testing.assert_allclose(logits, loaded, atol=5e-4, rtol=0)


def test_peft_loads_our_adapter_of_an_encoder_decoder(tmp_path):
    import peft
    import torch
    import transformers

    config = transformers.T5Config(vocab_size=264, d_model=16, d_kv=4, d_ff=24, num_layers=2, decoder_start_token_id=0)
    folder = tiny.write_tokenizer(tmp_path / "model", post="$A </s>", pad="<pad>")
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    train(tmp_path / "run", {"name": folder, "lora": {"rank": 2}}, tiny.text_pairs(1))

    ids, adapter = IDS % 200, tmp_path / "run" / "adapter"
    model = jaxrl.load_model(adapter, mesh={"fsdp": 1})
    adapted = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(adapter)
    inputs = dict.fromkeys(["input_ids", "decoder_input_ids"], torch.tensor(ids))
    np.testing.assert_allclose(model.apply(model.params, ids, None, ids), theirs(adapted, **inputs), atol=1e-4)
    with adapted.disable_adapter():
        assert np.abs(model.apply(model.params, ids, None, ids) - theirs(adapted, **inputs)).max() > 1e-3
    assert len(jaxrl.generate(model, ["a", "b"], max_new_tokens=2, num_beams=2)) == 2


def test_peft_loads_our_adapter_of_a_vision_language_model(tmp_path):
    import peft
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = tiny_vision.write_model(tmp_path / "model", "llava")
    result = train(tmp_path / "run", {"name": folder, "lora": {"rank": 2}}, tiny_vision.mixed_pairs()[:1])
    inputs = AutoProcessor.from_pretrained(folder)(
        text="<image>a", images=tiny_vision.noise(20, 20), return_tensors="pt"
    )
    base = AutoModelForImageTextToText.from_pretrained(folder)
    plain, adapted = (
        theirs(base, **inputs),
        theirs(peft.PeftModel.from_pretrained(base, tmp_path / "run" / "adapter"), **inputs),
    )
    assert np.abs(adapted - plain).max() > 0.1
    np.testing.assert_allclose(
        theirs(AutoModelForImageTextToText.from_pretrained(result.model_dir), **inputs), adapted, atol=1e-4
    )
