"""What transformers and PEFT make of our exports."""

import contextlib
import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.hub.card import Card
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.export import write_adapter, write_model
from jaxrl.hub.pretrained import Pretrained
from jaxrl.storage import locate
from tests import tiny, tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.hub.test_new_tokens import IDS, write_model_that_cannot_stop, write_model_with_new_tokens
from tests.models.families import write_family

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error:.*adapter keys")]

CHAT = [tiny.user("hi"), tiny.assistant("ok")]


def train(folder, model, rows, steps, rate):
    config = {"output_dir": folder, "model": model, "objective": {"name": "sft"}, "mesh": {"fsdp": 1}}
    settings = {"optimizer": {"learning_rate": rate}, "train": {"steps": steps, "batch_size": 1}}
    return jaxrl.train(config | settings, train_data=rows)


def ours(name):
    model = jaxrl.load_model(name, mesh={"fsdp": 1})
    return np.asarray(model.apply(model.params, IDS))


def theirs(model):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits.numpy()


def answer(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=20)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


def test_a_chat_tuned_base_model_stops_at_the_end_of_its_turn(tmp_path):
    template = tiny.TEMPLATE.replace("<turn>", "#").replace("</s>", "<turn>")
    base = tiny.write_tokenizer(tiny.write_model(tmp_path / "base"), template=template)
    assert answer(train(tmp_path / "run", {"name": base}, [{"messages": CHAT}], 30, 0.01).model_dir) == "ok<turn>"


def test_lora_teaches_a_model_to_stop_at_a_token_whose_rows_were_zero(tmp_path):
    model = {"name": write_model_that_cannot_stop(tmp_path / "base"), "lora": {"trainable_token_indices": [tiny.EOS]}}
    assert answer(train(tmp_path / "run", model, [{"messages": CHAT}], 60, 0.02).model_dir) == "ok</s>"


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_load_in_peft_and_in_transformers(tmp_path, tied):
    import peft
    from transformers import AutoModelForCausalLM

    base = write_model_with_new_tokens(tmp_path / "base", tie_word_embeddings=tied)
    model = {"name": base, "resize_token_embeddings": True, "lora": {"rank": 2, "trainable_token_indices": [tiny.EOS]}}
    result = train(tmp_path / "run", model, [{"prompt": "a<no>", "completion": "<yes>b"}], 3, 0.05)
    adapter = tmp_path / "run" / "adapter"
    expected = theirs(peft.AutoPeftModelForCausalLM.from_pretrained(adapter))
    np.testing.assert_allclose(ours(adapter), expected, atol=1e-4)
    np.testing.assert_allclose(theirs(AutoModelForCausalLM.from_pretrained(result.model_dir)), expected, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_we_load_the_rows_that_peft_trained(tmp_path, tied):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(tiny.write_model(tmp_path, vocab_size=266, tie_word_embeddings=tied))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[264, 5]))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2, generator=torch.Generator().manual_seed(0))
    adapted.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(ours(tmp_path / "adapter"), theirs(adapted), atol=1e-4)


def test_peft_combines_our_adapter_with_an_ordinary_one(tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    base = tiny.write_model(tmp_path / "base", vocab_size=266)
    train(tmp_path / "run", {"name": base, "lora": {"rank": 2}}, [{"messages": CHAT}], 2, 0.05)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "run" / "adapter")
    # A new adapter adds nothing, so the sum is ours.
    adapted.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.add_weighted_adapter(["default", "other"], [1.0, 1.0], "sum", combination_type="cat")
    adapted.set_adapter("sum")
    np.testing.assert_allclose(theirs(adapted), ours(tmp_path / "run" / "adapter"), atol=1e-4)


def test_the_pad_token_s_row_is_the_only_one_whose_gradient_differs(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tiny.write_model(tmp_path, vocab_size=266, pad_token_id=tiny.EOS)
    model = jaxrl.load_model(folder, mesh={"fsdp": 1})
    gradient = jax.grad(lambda params: model.apply(params, IDS).mean())(model.params)["embed_tokens"]["weight"]
    peer = AutoModelForCausalLM.from_pretrained(folder)
    embedding = peer.get_input_embeddings()
    for padding_idx, differing in [(tiny.EOS, [tiny.EOS]), (None, [])]:
        embedding.padding_idx = padding_idx
        (expected,) = torch.autograd.grad(peer(torch.tensor(IDS)).logits.mean(), embedding.weight)
        assert (np.abs(gradient - expected.numpy()).max(1) > 1e-5).nonzero()[0].tolist() == differing


def write_multimodal(folder, model_type):
    """A checkpoint with a tower, which jaxrl opens for text alone."""
    from tests.parity.checkpoints.random_models import build
    from tests.parity.checkpoints.test_multimodal import WRAPPERS

    build(folder, WRAPPERS[model_type][0] | {"model_type": model_type}, base={})


BASES = {
    "LlamaForCausalLM": write_model_with_new_tokens,
    "Qwen2ForCausalLM": lambda folder: write_family(folder, "qwen2"),
    "Idefics3ForConditionalGeneration": lambda folder: tiny_vision.write_model(folder, "idefics3"),
    "LlavaForConditionalGeneration": lambda folder: tiny_vision.write_model(folder, "llava"),
    "Qwen3_5ForConditionalGeneration": lambda folder: write_multimodal(folder, "qwen3_5"),
    "Mistral3ForConditionalGeneration": lambda folder: write_multimodal(folder, "mistral3"),
    "T5ForConditionalGeneration": lambda folder: tiny_seq2seq.write_model(folder, "t5"),
    "BartForConditionalGeneration": lambda folder: tiny_seq2seq.write_model(folder, "bart"),
    "XLNetLMHeadModel": tiny_xlnet.write_model,
}


@pytest.mark.parametrize("kind", ["model", "adapter"])
@pytest.mark.parametrize("architecture", BASES)
def test_the_code_in_a_card_loads_its_export(tmp_path, architecture, kind):
    BASES[architecture](base := tmp_path / "base")
    if architecture.startswith("T5"):
        # Like t5-base, which leaves the choice of its tokenizer to `config.json`.
        (base / "tokenizer_config.json").unlink()
    has_new_tokens = architecture == "LlamaForCausalLM"
    start = Pretrained(ModelConfig(name=base, lora={"rank": 2}, resize_token_embeddings=has_new_tokens))
    model, out = start.model("cpu"), locate(tmp_path / "out")
    factors = jax.tree.map(lambda x: np.full(x.shape, 0.1, "float32"), model.split(model.shapes)[0])
    if kind == "adapter":
        write_adapter(out, start, model, factors, None, None, card=Card())
    else:
        write_model(out, start, model, factors, start=start)
    code = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    with contextlib.chdir(out):
        exec(code.replace("BASE", str(base)), names := {})

    loaded = names["model"].get_base_model() if kind == "adapter" else names["model"]
    assert type(loaded).__name__ == architecture
    tokenizer = names["processor"].tokenizer if start.has_vision else names["tokenizer"]
    assert tokenizer.pad_token == start.tokenizer.pad_token
    assert tokenizer("a b")["input_ids"] == start.tokenizer("a b")["input_ids"]
