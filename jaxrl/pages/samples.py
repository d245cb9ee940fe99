"""A few of the texts that a run generated, however long it has run."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxrl.pages.spans import Line, Span, whole_file

_PROMPTS, _COMPLETIONS, _PREDICTIONS = 2, 4, 8
_HELD_OUT_PROMPTS, _HELD_OUT_COMPLETIONS = 3, 2
_ANSWERED_PROMPTS, _EVALUATIONS = 20, 5
_LONGEST_TEXT = 2000
_MOST_TURNS = 8


class Text(NamedTuple):
    label: str
    text: str
    kind: Literal["given", "written", "remark"] = "given"
    """Whether the text went into the model, came out of it, or is ours."""
    note: str = ""


@dataclass(frozen=True)
class Sample:
    title: str
    texts: list[Text] = field(default_factory=list)


def completions(path: Path) -> list[Sample]:
    """Some groups of the newest logged step, and of the first."""
    samples = []
    with whole_file(path) as log:
        for step, span in reversed(_steps_across(log, 2).items()):
            for place, group in _by_prompt(span, _PROMPTS, _COMPLETIONS):
                written = [text for line in group for text in _completion(line, _verdict(line))]
                samples.append(Sample(f"Step {step:,}, {place}", _turns(group[0]["prompt"]) + written))
    return samples


def held_out_completions(path: Path) -> dict[str | None, list[Sample]]:
    """For each set of the newest evaluation, some prompts with their completions then and at the first evaluation."""
    by_set: dict[str | None, list[Sample]] = {}
    samples: dict[str, Sample] = {}
    with whole_file(path) as log:
        for step, span in _steps_across(log, 2).items():
            by_set = {}
            for name, lines in span.groups("eval_set"):
                for place, group in _by_prompt(lines, _HELD_OUT_PROMPTS, _HELD_OUT_COMPLETIONS):
                    prompt = group[0]["prompt"]
                    sample = samples.setdefault(json.dumps([name, place, prompt]), Sample(place, _turns(prompt)))
                    for line in group:
                        sample.texts.extend(_completion(line, f"step {step:,}", _verdict(line)))
                    by_set.setdefault(name, []).append(sample)
    return by_set


def answers(path: Path, best_step: int | None = None) -> list[Sample]:
    """The prompts of the newest evaluation, each with its answers at a few evaluations and at the best one."""
    with whole_file(path) as log:
        spans = _steps_across(log, _EVALUATIONS)
        if best_step is not None and ((best := log.at_step(best_step)).first or {}).get("step") == best_step:
            spans[best_step] = best
        by_step = {
            step: {json.dumps(line["prompt"]): line["answer"] for line in itertools.islice(span, _ANSWERED_PROMPTS)}
            for step, span in sorted(spans.items())
        }
    samples = []
    for prompt in by_step[max(by_step)] if by_step else ():
        texts, before = _turns(json.loads(prompt)), None
        for step, answered in by_step.items():
            if (answer := answered.get(prompt)) is not None:
                text = _written(f"step {step:,}", answer, "best" if step == best_step else "")
                texts.append(text._replace(text="as above", kind="remark") if answer == before else text)
                before = answer
        samples.append(Sample("", texts))
    return samples


def predictions(path: Path) -> dict[str | None, list[Sample]]:
    """The first of each evaluation set."""

    def sample(line: Line) -> Sample:
        given = [Text(key, _shortened(line[key])) for key in ("source", "target")]
        return Sample(line["place"], [*given, _written("prediction", line["prediction"])])

    with whole_file(path) as log:
        sets = dict(log.groups("eval_set"))
        count = _PREDICTIONS if len(sets) == 1 else _PREDICTIONS // 2
        return {name: [sample(line) for line in itertools.islice(span, count)] for name, span in sets.items()}


def _steps_across(log: Span, count: int) -> dict[int, Span]:
    """The lines of up to `count` steps, at even distances from the first to the newest."""
    if not (first := log.first) or not (last := log.last):
        return {}
    start, end = first.get("step", 0), last.get("step", 0)
    spans = [log.at_step(start + (end - start) * number // (count - 1)) for number in range(count)]
    return {line["step"]: span for span in spans if (line := span.first) and "step" in line}


def _by_prompt(lines: Iterable[Line], prompts: int, each: int) -> Iterator[tuple[str, list[Line]]]:
    for place, group in itertools.islice(itertools.groupby(lines, lambda line: line["source"]), prompts):
        yield place, list(itertools.islice(group, each))


def _turns(prompt: str | list[dict[str, Any]]) -> list[Text]:
    if isinstance(prompt, str):
        return [Text("prompt", _shortened(prompt))]
    return _thinned([Text(str(turn.get("role", "")), _shortened(_text_of(turn.get("content")))) for turn in prompt])


def _completion(line: Line, label: str, note: str = "") -> list[Text]:
    """A completion's text, or each of its turns if it had tools or reasoning of its own."""
    if not isinstance(line.get("turns"), list):
        return [_written(label, line["completion"], note)]
    first, *later = line["turns"]
    texts = [_written(label, _spoken(first), note)]
    for turn in later:
        if turn["role"] == "tool":
            texts.append(Text("tool", _shortened(_text_of(turn["content"])), note=_shortened(turn["name"])))
        else:
            texts.append(_written("assistant", _spoken(turn)))
    return _thinned(texts)


def _spoken(turn: dict[str, Any]) -> str:
    """An assistant's reasoning, text and calls."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    reasoning = turn.get("reasoning_content") or turn.get("thinking")
    return "\n".join(str(text) for text in (reasoning, turn["content"], *calls) if text)


def _thinned(turns: list[Text]) -> list[Text]:
    if len(turns) > _MOST_TURNS + 1:
        half = _MOST_TURNS // 2
        turns[half:-half] = [Text("", f"{len(turns) - _MOST_TURNS:,} more messages", "remark")]
    return turns


def _text_of(content: Any) -> str:
    """A message's content is text, or a list of parts such as text and images."""
    if isinstance(content, list):
        return " ".join(map(_text_of, content))
    if isinstance(content, dict):
        return str(content.get("text") or f"[{content.get('type')}]")
    return "" if content is None else str(content)


def _written(label: str, text: str, note: str = "") -> Text:
    return Text(label, _shortened(text), "written", note) if text else Text(label, "no text", "remark", note)


def _verdict(line: Line) -> str:
    if "reward" not in line:
        return "" if line["finished"] else "unfinished"
    reward = "no reward" if line["reward"] is None else f"reward {line['reward']:.3g}"
    return reward if line["finished"] else f"{reward}, unfinished"


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [{len(text) - 2 * half:,} characters] {text[-half:]}"
