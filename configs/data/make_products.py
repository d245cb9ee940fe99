"""Writes `products-*.jsonl`: products of two large numbers, no pair of which is both trained on and held out.

`products-chats*.jsonl` show the use of the tool, for SFT. The other two hold questions and answers, for GRPO.
"""

import json
import random
import runpy
from pathlib import Path

from transformers.utils import get_json_schema

QUESTIONS = ["What is {} times {}?", "Multiply {} by {}.", "What is the product of {} and {}?", "Compute {} * {}."]

folder = Path(__file__).parent
schema = get_json_schema(runpy.run_path(str(folder.parent / "tools" / "calculator.py"))["multiply"])
rng = random.Random(0)
factors = rng.sample(range(101, 1000), 2 * 256)
pairs = list(zip(factors[::2], factors[1::2], strict=True))


def question(a: int, b: int) -> dict[str, object]:
    return {"question": rng.choice(QUESTIONS).format(a, b), "answer": a * b}


def chat(a: int, b: int) -> dict[str, object]:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    messages = [
        {"role": "user", "content": question(a, b)["question"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "multiply", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]
    return {"messages": messages, "tools": [schema]}


for split, make, part in [
    ("chats", chat, pairs[:32]),
    ("eval", question, pairs[32:64]),
    ("train", question, pairs[64:]),
    ("chats-eval", chat, pairs[32:40]),
]:
    (folder / f"products-{split}.jsonl").write_text("".join(json.dumps(make(*pair)) + "\n" for pair in part))
