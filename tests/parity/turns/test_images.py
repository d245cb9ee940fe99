"""The images that tools return, against transformers' models and processors, and under the models' own templates."""

from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from jaxrl import UserError
from jaxrl.data.records.record import Record
from tests.objectives.grpo.turns.seeing import ROWS, after_an_image, config_of, job_of, sampler_of, write_model
from tests.parity.vision.test_towers import load_theirs, pictures
from tests.tiny_vision import IMAGE

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_tokens_after_a_tools_images_have_the_probabilities_of_transformers(tmp_path, family):
    folder, (first, second, _) = write_model(tmp_path / "model", family), pictures()
    draw, dataset, _ = sampler_of(job_of(config_of(folder), lambda _: [first, "and", second]), ROWS)
    (drawn, episodes), (theirs, processor) = draw(), load_theirs(folder)
    assert after_an_image(drawn).any(-1).all()
    for number, member in np.ndindex(drawn.lengths.shape):
        length = drawn.lengths[number, member]
        tokens, logps, sampled = (x[number, member, :length] for x in (drawn.tokens, drawn.logps, drawn.sampled))
        results = [x for x in episodes.group(number)[member].messages(tokens.tolist()) if x["role"] == "tool"]
        reply = processor.apply_chat_template(results[:1], add_generation_prompt=True)
        reply_ids = processor(text=[reply], images=[[first, second]])["input_ids"][0]
        assert tokens[~sampled].tolist() == list(reply_ids) * len(results)

        ids = torch.tensor([[*dataset.examples[number].prompt, *tokens]])
        images = [*ROWS[number].get("images", ()), *[first, second] * len(results)]
        types = {"token_type_ids" if family == "gemma3" else "mm_token_type_ids": (ids == IMAGE).long()}
        pixels = processor.image_processor(images, return_tensors="pt")
        pixels.pop("num_crops", None)
        expected = theirs(input_ids=ids, **types, **pixels).logits[0, -length - 1 : -1].log_softmax(-1)
        expected = expected.detach().numpy()[np.arange(length), tokens]
        print(f"The log-probabilities differ by {np.abs(logps - expected)[sampled].max():.1e}.")
        np.testing.assert_allclose(logps[sampled], expected[sampled], atol=2e-4)


def chat_under(folder, family, name, tokens):
    template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
    write_model(folder, family, lambda _: template.replace("<|image|>", "<|image_pad|>"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {tokenizer.convert_tokens_to_ids(tokens)}}}')
    return job_of(config_of(folder), None).objective.format.toolbox.chat(Record({}, 1, "line 1")), tokenizer


QWEN = "\n<|im_start|>user\n<tool_response>\n<|image_pad|>seen\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
GEMMA_STOPS = ["<turn|>", "<|tool_response>"]


@pytest.mark.parametrize(
    ("family", "name", "stops", "expected"),
    [
        ("qwen3_vl", "qwen3_vl", ["<|im_end|>"], QWEN),
        ("qwen3_5", "qwen3_5_think", ["<|im_end|>"], f"{QWEN}<think>\n"),
        ("gemma4", "gemma4_v10", GEMMA_STOPS, 'response:say{value:<|"|>seen<|"|>}<tool_response|><|image_pad|>'),
    ],
    ids=["qwen3_vl", "qwen3_5", "gemma4"],
)
def test_the_models_own_templates_write_a_tools_image(tmp_path, family, name, stops, expected):
    chat, tokenizer = chat_under(tmp_path, family, name, stops)
    parts = [{"type": "image"}, {"type": "text", "text": "seen"}]
    result = {"role": "tool", "name": "say", "content": "seen", "parts": parts}
    assert tokenizer.decode(chat.result_ids([result])) == expected


def test_an_early_template_of_gemma_4_drops_it_and_is_refused(tmp_path):
    with pytest.raises(UserError, match="does not write the images in tools' results"):
        chat_under(tmp_path, "gemma4", "gemma4", GEMMA_STOPS)
