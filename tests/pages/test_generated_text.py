"""The texts that a report picks from the logs."""

import io
import json
import random

import pytest

from jaxrl.pages import samples
from jaxrl.pages.spans import Span
from tests import tiny


def shown(sample):
    return [(text.label, text.text) for text in sample.texts]


@pytest.mark.parametrize("seed", range(5))
def test_bisection_finds_what_reading_every_line_does(seed):
    choice = random.Random(seed)
    lines = [{"step": step, "text": "é" * choice.randrange(50)} for step in sorted(choice.choices(range(12), k=30))]
    texts = [json.dumps(line, ensure_ascii=False) + "\n" + choice.choice(["", "", "\n", '{"st\n']) for line in lines]
    contents = ("".join(texts) + '{"step": 12, "te').encode()
    log = Span(io.BytesIO(contents), 0, len(contents))
    expected = {line["step"]: [x for x in lines if x["step"] == line["step"]] for line in lines}
    assert {step: list(span) for step, span in log.groups("step")} == expected
    assert (log.first, log.last) == (lines[0], lines[-1])
    for step in range(14):
        assert list(log.at_step(step)) == next((group for at, group in expected.items() if at >= step), [])


def test_little_of_a_long_file_is_read():
    class Counting(io.BytesIO):
        count = 0

        def readline(self):
            self.count += 1
            return super().readline()

    contents = b"".join(b'{"step": %d}\n' % step for step in range(100_000))
    assert list(Span(file := Counting(contents), 0, len(contents)).at_step(77_777)) == [{"step": 77_777}]
    assert file.count < 200


def test_a_file_that_is_missing_or_holds_half_a_line_shows_nothing(tmp_path):
    (tmp_path / "half").write_text('{"step": 1, "pro')
    for read in (samples.answers, samples.completions, samples.held_out_completions, samples.predictions):
        assert not read(tmp_path / "missing")
        assert not read(tmp_path / "half")


def test_completions_are_those_of_the_newest_step_and_the_first(tmp_path):
    line = {"source": "a", "prompt": "p", "reward": 1, "finished": True}
    lines = [json.dumps(line | {"step": step, "completion": f"c{step}"}) for step in range(1, 100)]
    (path := tmp_path / "completions.jsonl").write_text("\n".join([*lines, '{"step": 100, "sou']))
    assert [shown(sample)[1] for sample in samples.completions(path)] == [("reward 1", "c99"), ("reward 1", "c1")]


def test_a_held_out_prompt_has_its_first_and_newest_completions_in_each_set(tmp_path):
    lines = [
        {"step": step, "eval_set": name, "source": f"line {n}", "prompt": f"{name}{n}", "completion": f"{step}{name}"}
        | {"reward": 0, "finished": True}
        for step in (0, 5, 10)
        for name in "ab"
        for n in range(50)
    ]
    by_set = samples.held_out_completions(tiny.write_lines(tmp_path / "eval_completions.jsonl", lines))
    assert {name: len(found) for name, found in by_set.items()} == {"a": 3, "b": 3}
    assert shown(by_set["b"][1]) == [("prompt", "b1"), ("step 0", "0b"), ("step 10", "10b")]


def test_answers_span_a_long_run_and_include_the_best_step(tmp_path):
    chat = [tiny.user([{"type": "image"}, {"type": "text", "text": "What is it?"}])]
    lines = [
        {"step": step, "prompt": prompt, "answer": f"answer {min(step, 500)}" if step else ""}
        for step in range(0, 1001, 10)
        for prompt in ("Hello", chat)
    ]
    text, messages = samples.answers(tiny.write_lines(tmp_path / "answers.jsonl", lines), best_step=30)
    assert shown(text) == [
        *[("prompt", "Hello"), ("step 0", "no text"), ("step 30", "answer 30"), ("step 250", "answer 250")],
        *[("step 500", "answer 500"), ("step 750", "as above"), ("step 1,000", "as above")],
    ]
    assert [x.label for x in text.texts if x.note == "best"] == ["step 30"]
    assert shown(messages)[0] == ("user", "[image] What is it?")


def test_a_prompt_that_a_resumed_run_added_has_only_its_own_answers(tmp_path):
    lines = [{"step": step, "prompt": prompt, "answer": "a"} for step, prompt in [(1, "old"), (2, "new")]]
    (sample,) = samples.answers(tiny.write_lines(tmp_path / "answers.jsonl", lines))
    assert shown(sample) == [("prompt", "new"), ("step 2", "a")]


def test_many_long_prompts_and_answers_are_bounded(tmp_path):
    lines = [{"step": 1, "prompt": [tiny.user(f"{n}")] * 100, "answer": "a" * 10_000} for n in range(50)]
    found = samples.answers(tiny.write_lines(tmp_path / "answers.jsonl", lines))
    assert (len(found), len(found[0].texts), found[0].texts[4].text) == (20, 10, "92 more messages")
    assert "[8,000 characters]" in found[0].texts[-1].text


def test_each_set_s_predictions_are_shown_however_long_the_one_before(tmp_path):
    line = {"place": "", "source": "s", "target": "t"}
    lines = [line | {"eval_set": name, "prediction": f"{name} {n}"} for name in ("news", "law") for n in range(3000)]
    by_set = samples.predictions(tiny.write_lines(tmp_path / "predictions.jsonl", lines))
    assert list(by_set) == ["news", "law"]
    assert [sample.texts[-1].text for sample in by_set["law"]] == ["law 0", "law 1", "law 2", "law 3"]
