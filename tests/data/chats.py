"""Chat templates that each have one habit of the real ones, and a way to see what a record is trained as."""

import functools
import itertools
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tokenizers import AddedToken
from transformers import AutoTokenizer

from jaxrl.data.config import DataConfig
from jaxrl.data.store.reading import Splits
from jaxrl.models.decoder.families import read_spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives import CONFIGS, make_objective
from jaxrl.objectives.setup import Setup
from tests import tiny
from tests.tiny import assistant, user

PROMPT = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}</s>{% endfor %}" + PROMPT
WITH_TOOLS = (
    "{% if tools %}<turn>tools:{{ tools | tojson }}</s>{% endif %}{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}{% if 'tool_calls' in m %}"
    "[{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}]{% endif %}"
    "</s>{% endfor %}" + PROMPT
)
SYSTEM = {"role": "system", "content": "Be brief."}


def call(name="stock", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None):
    return assistant(content) | {"tool_calls": list(calls)}


def result(content):
    return {"role": "tool", "content": content}


def schema(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


TOOL_USE = [user("Figs?"), calling(call(item="fig")), result("12"), assistant("A dozen.")]
TOOL_USE_TEXT = (
    '<turn>user:Figs?</s><turn>assistant:«[stock{"item": "fig"}]</s>»<turn>tool:12</s><turn>assistant:«A dozen.</s>»'
)


@functools.cache
def tokenizer_with(template, post="<s> $A"):
    with tempfile.TemporaryDirectory() as folder:
        return AutoTokenizer.from_pretrained(tiny.write_tokenizer(Path(folder), template=template, post=post))


def with_tags(tokenizer):
    """The tokenizer, with a token for each tag in its template. As in real ones, those like <think> are not special."""
    tags = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{3,}\]|</?(?:think|tool_call|tool_response|function_calls)>'
    spelt = sorted(set(re.findall(tags, tokenizer.chat_template)))
    tokenizer.add_tokens([AddedToken(tag, special="|" in tag or "[" in tag, normalized=False) for tag in spelt])
    return tokenizer


def preparation_of(tokenizer, objective, settings, config):
    """How the objective prepares records, for a model with these settings that needs no folder."""
    model = LanguageModel(read_spec(tiny.SETTINGS | settings))
    files = SimpleNamespace(tokenizer=tokenizer, model_class=LanguageModel, pad_id=None)
    files.has_optional_tower = files.awaits_images = False
    setup = Setup(model, files, config, batch_size=2)
    own = {"rewards": "exact_match"} if objective == "grpo" else {}
    return make_objective(CONFIGS[objective](name=objective, **own), setup).preparation()


def encoded(rows, tokenizer, objective, settings, **data):
    """The dataset of these rows."""
    config = DataConfig(**data)
    preparation = preparation_of(tokenizer, objective, settings, config)
    return Splits(config, ["train"], {"train": rows}).read(preparation)["train"]


def prepare(rows, template=WITH_TOOLS, objective="sft", post="<s> $A", **data):
    """The dataset of these rows, and each example as text with what is scored between « and »."""
    tokenizer = tokenizer_with(template, post)
    dataset = encoded(rows, tokenizer, objective, {"max_position_embeddings": 10_000}, **data)
    return dataset, [shown(example, tokenizer) for example in dataset.examples]


def shown(example, tokenizer):
    ids = [id for answer in example.answers for id in answer]
    text = tokenizer.decode(example.prompt.tolist())
    for is_scored, run in itertools.groupby(zip(ids, example.trained, strict=True), lambda pair: pair[1]):
        piece = tokenizer.decode([id for id, _ in run])
        text += f"«{piece}»" if is_scored else piece
    return text


def trained_as(row, template=WITH_TOOLS, objective="sft", **data):
    """One row as text, and the findings about it."""
    dataset, (text,) = prepare([row], template, objective, **data)
    return text, sorted(dataset.report.findings)
