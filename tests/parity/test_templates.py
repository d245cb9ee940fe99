"""The families' real chat templates, which TRL ships beside versions that mark the assistant's turns."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from jaxrl.data.config import DataConfig
from jaxrl.data.records.record import Record
from jaxrl.data.text.encoding import Encoder
from tests import tiny
from tests.tiny import assistant, user

pytestmark = pytest.mark.parity
TEMPLATES = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"

NAMES = ["llama3", "llama3_1", "llama3_2", "mistral", "mistral_v3", "qwen2", "qwen2_5", "gemma", "gemma3"]
NAMES += ["qwen3", "qwen3_v2", "qwen3_instruct_2507"]
CHAT = [user("Q1"), assistant("<think>\nR1\n</think>\n\nA1"), user("Q2"), assistant("A2")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
TOOL_USE = [user("Q1"), assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "2"}, *CHAT[1:]]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def encoder_with(tokenizer, name):
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    return Encoder(tokenizer, DataConfig(max_length=2048), datetime.now())


@pytest.mark.parametrize(
    ("name", "messages", "options"),
    [(name, CHAT, {}) for name in NAMES]
    + [(name, TOOL_USE, {}) for name in ("llama3_1", "qwen2_5", "qwen3")]
    + [("qwen3_thinking_2507", CHAT[:2] * 2, {})]
    + [("qwen3", [user("Q1"), assistant("A1"), *CHAT[2:]], {"enable_thinking": False})],
)
def test_a_conversation_has_the_ids_and_mask_of_trls_training_template(tokenizer, name, messages, options):
    encoder = encoder_with(tokenizer, name)
    ours = encoder.finish(encoder.conversation(Record({"chat_template_kwargs": options}, 1, "line 1"), messages))
    training = (TEMPLATES / f"{name}_training.jinja").read_text()
    theirs = tokenizer.apply_chat_template(
        messages, chat_template=training, return_assistant_tokens_mask=True, **options
    )
    ids, mask = np.array(theirs["input_ids"]), np.array(theirs["assistant_masks"], bool)
    assert tokenizer.decode([*ours.prompt, *ours.answers[0]]) == tokenizer.decode(ids)
    assert tokenizer.decode(ours.answers[0][ours.trained]) == tokenizer.decode(ids[mask])


@pytest.mark.parametrize("name", [*NAMES, "mistral_v2", "qwen3_thinking_2507"])
def test_a_pair_is_the_prompt_that_is_sampled_from_and_the_rest_of_each_conversation(tokenizer, name):
    encoder, record = encoder_with(tokenizer, name), Record({}, 1, "line 1")
    answers = {"chosen": [assistant("yes")], "rejected": [assistant("<think>\nhm\n</think>\n\nno")]}
    pair = encoder.finish(encoder.answers(record, CHAT[:3], answers))
    assert pair.prompt.tolist() == tokenizer.apply_chat_template(CHAT[:3], add_generation_prompt=True)["input_ids"]
    for ids, answer in zip(pair.answers, answers.values(), strict=True):
        assert [*pair.prompt, *ids] == tokenizer.apply_chat_template(CHAT[:3] + answer)["input_ids"]
    # The tiny tokenizer reads these families' end tokens as text.
    notes = [note for note in record.notes if "no end token" not in note]
    drops_old_reasoning = "R1" not in tokenizer.decode(pair.prompt)
    assert ["reasoning" in note for note in notes] == [True] * drops_old_reasoning, notes
