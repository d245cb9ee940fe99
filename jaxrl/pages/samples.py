"""A few of the texts that a run generated. The files may be huge, so only their ends are read."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

from etils import epath

from jaxrl.runs.log import parse_lines

_BYTES_AT_EACH_END = 2**21
_PROMPTS, _COMPLETIONS, _PREDICTIONS = 2, 4, 8
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Sample:
    title: str
    texts: list[tuple[str, str, bool]]
    """Each text's label, the text, and whether the model wrote it."""


def completions(path: epath.Path) -> list[Sample]:
    """Some groups of the newest logged step, and of the first."""
    head, tail = _read_end(path), _read_end(path, last=True)
    steps = {lines[at]["step"]: lines for lines, at in [(tail, -1), (head, 0)] if lines}
    samples = []
    for step, lines in steps.items():
        groups = itertools.groupby((line for line in lines if line["step"] == step), lambda line: line["source"])
        for place, group in itertools.islice(groups, _PROMPTS):
            members = list(group)[:_COMPLETIONS]
            prompt = members[0]["prompt"]
            turns = [("prompt", prompt)] if isinstance(prompt, str) else [(x["role"], x["content"]) for x in prompt]
            texts = [(role, _shortened(text), False) for role, text in turns]
            texts += [(_verdict(member), _shortened(member["completion"]), True) for member in members]
            samples.append(Sample(f"Step {step}, {place}", texts))
    return samples


def predictions(path: epath.Path) -> list[Sample]:
    return [
        Sample(line["place"], [(x, _shortened(line[x]), x == "prediction") for x in ("source", "target", "prediction")])
        for line in _read_end(path)[:_PREDICTIONS]
    ]


def _verdict(line: dict[str, Any]) -> str:
    reward = "no reward" if line["reward"] is None else f"reward {line['reward']:.3g}"
    return reward if line["finished"] else f"{reward}, unfinished"


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [{len(text) - 2 * half:,} characters] {text[-half:]}"


def _read_end(path: epath.Path, *, last: bool = False) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _BYTES_AT_EACH_END, 0) if last else 0)
        return list(parse_lines(file.read(_BYTES_AT_EACH_END)))
