"""Recognises the common shapes of record, and rewrites them with TRL's fields."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.data.records.columns import ANSWERS, CONVERSATIONS, MATERIALS, QUESTIONS, SYSTEMS, TEXT_FIELDS, Renaming
from jaxrl.data.records.layouts import unfold
from jaxrl.data.records.pairs import is_transcript, read_pair
from jaxrl.data.records.record import Content, Dropped, JsonFloat, Record
from jaxrl.data.records.turns import (
    as_messages,
    earlier_turns,
    from_text,
    holds,
    is_sharegpt,
    role_of,
    turn,
    with_system,
)

_PAIR = ("chosen", "rejected")


class Shape(NamedTuple):
    name: str
    """Such as `Alpaca (instruction, input, output)`."""
    ignored: list[str]
    """The columns that were taken out of the record, because another was preferred."""


def reshape(record: Record, renaming: Renaming, kind: str, has_template: bool) -> Shape:
    """Rewrites `record.fields` for an objective of that `record_kind`.

    A shape with roles becomes messages if the model has a chat template, and else text with blank lines between.
    """
    fields, displaced = renaming(record)
    record.fields = fields
    reading = _Reading(record, fields, renaming.chosen, has_template, kind)
    # Reward functions get every other field as it is.
    for name in fields.keys() & (TEXT_FIELDS - {*ANSWERS, "target"} if kind == "prompt" else TEXT_FIELDS):
        fields[name] = reading.tidy(name, fields[name])
    layout = unfold(record, fields, kind) if reading.has_turns else None
    rewritten = getattr(reading, kind)()
    if kind != "prompt":
        displaced += [name for name in reading.rivals if fields.pop(name, None) not in (None, "")]
        for name in reading.read:
            del fields[name]
    fields.update(rewritten)
    return Shape(f"{layout or reading.family} ({', '.join(reading.read or map(str, fields))})", displaced)


class _Reading:
    """One record's fields. There is a method for each kind of record, which gives the fields in TRL's form."""

    def __init__(
        self, record: Record, fields: dict[str, Any], chosen: Collection[str], has_template: bool, kind: str
    ) -> None:
        self._record, self._fields, self._chosen = record, fields, chosen
        self.has_turns = kind not in ("seq2seq", "text")
        self._chat = has_template and self.has_turns
        self.family = "TRL"
        self.read: list[str] = []
        self.rivals: list[str] = []

    def tidy(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and self.has_turns and name != "text":
            value = self._as_messages_or_text(name, value)
        if isinstance(value, str):
            return value
        # As a Python float, the float32 0.1 would be 0.10000000149011612.
        if isinstance(value, np.floating):
            value = float(str(value))
        # pandas gives a list as an array, and a missing value as NaN.
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, float):
            return None if math.isnan(value) else value.text if isinstance(value, JsonFloat) else str(value)
        if is_sharegpt(value):
            self.family = "ShareGPT"
        return as_messages(value)

    def _as_messages_or_text(self, name: str, text: str) -> Any:
        """A task may be about a conversation: to summarise the one in its input, or to write one as its answer."""
        if name in MATERIALS and self._any(QUESTIONS):
            return text
        value = from_text(self._record, name, text, must_be_messages=name in CONVERSATIONS)
        if name in ANSWERS and role_of(as_messages(value), 0) not in (None, "assistant"):
            self._record.notes.add(f"{name} spells a whole conversation, and is trained on as text")
            return text
        return value

    def text(self) -> dict[str, Any]:
        self.family = "plain text"
        return self._as_they_are("text")

    def seq2seq(self) -> dict[str, Any]:
        answer = "target" if "target" in self._fields else self._one(ANSWERS)
        if "translation" in self._fields or {"source", "target"} <= self._fields.keys() or not answer:
            self.family = "parallel text"
            return self._as_they_are("source", "target", "translation")
        if "source" in self._chosen or not (question := self._question()):
            return self._as_they_are("source") | {"target": self._take(answer)}
        if isinstance(self._fields[question], list):
            raise self._record.error(question, "an encoder-decoder reads plain text. Write it as one string.")
        # Collections of instructions often say in `source` where each came from.
        self.rivals.append("source")
        return {"source": self._as_text(self._ask(question)).removesuffix("\n\n"), "target": self._take(answer)}

    def sft(self) -> dict[str, Any]:
        whole = self._one(CONVERSATIONS) if self._any(CONVERSATIONS) else self._one(["text", *CONVERSATIONS])
        if "text" in self._chosen and "text" in self._fields:
            self.rivals += CONVERSATIONS
            whole = "text"
        if whole in self._chosen:
            self.rivals += (*QUESTIONS, *MATERIALS, *ANSWERS)
        elif answer := self._one(ANSWERS, trusted="completion"):
            if (question := self._question()) and self._prefers_parts(question, answer, whole):
                return self._exchange(question, {"completion": answer})
            if not question and whole and role_of(self._fields[whole], -1) not in (None, "assistant"):
                return self._exchange(whole, {"completion": answer})
        self.rivals += [name for name in ANSWERS if whole and not self._any([name])]
        if whole == "text":
            self.family = "Human/Assistant transcript" if is_transcript(self._fields["text"]) else "plain text"
            return self._as_they_are("text")
        return {"messages": self._with_system(self._take(whole))} if whole else {}

    def preference(self) -> dict[str, Any]:
        if not self._fields.keys() >= {*_PAIR}:
            return {}
        # The commonest record has no rivals to look for.
        if len(self._fields) == 3 and self._fields.get("prompt") and self._is_an_answer(self._fields["chosen"]):
            return self._as_they_are("prompt", *_PAIR)
        question, chosen = self._question(), self._fields["chosen"]
        if role_of(chosen, 0) not in (None, "assistant") and not (question and role_of(self._fields[question], 0)):
            return self._whole_conversations(question)
        if question := question or self._one(CONVERSATIONS):
            return self._exchange(question, {name: name for name in _PAIR})
        if is_transcript(chosen):
            self.family = "Human/Assistant transcript"
        return self._as_they_are(*_PAIR)

    def prompt(self) -> dict[str, Any]:
        # Beside TRL's own field, the others are for the reward functions.
        self._chosen = {*self._chosen, *(["prompt"] if self._any(["prompt"]) else [])}
        if question := self._question():
            return self._exchange(question, {}, is_chat=role_of(self._fields.get("chosen"), 0) is not None)
        if conversation := self._one(CONVERSATIONS):
            turns = self._take(conversation)
            return {"prompt": self._with_system(turns[:-1] if role_of(turns, -1) == "assistant" else turns)}
        if self._fields.keys() >= {*_PAIR}:
            pair = Record(self.preference(), self._record.number, self._record.place)
            return {"prompt": read_pair(pair)[0]}
        return {}

    def _is_an_answer(self, value: Any) -> bool:
        """Whether `value` follows on from the prompt as it is: text after text, or the assistant after other turns."""
        if isinstance(self._fields["prompt"], str):
            return isinstance(value, str) and isinstance(self._fields["rejected"], str)
        return isinstance(self._fields["prompt"], list) and role_of(value, 0) == "assistant"

    def _prefers_parts(self, question: str, answer: str, whole: str | None) -> bool:
        """Whether to read a question and its answer, and not the conversation or the text beside them."""
        if not whole or not self._any([whole]):
            return self._any([question, answer]) or not whole
        if not self._any([answer]):
            return False
        if answer == "completion" or {question, answer} & {*self._chosen}:
            return True
        if all(holds(self._fields[whole], self._fields[name]) for name in (question, answer)):
            # The same words twice. Messages may have more turns, while `text` only adds a template.
            return whole == "text"
        raise self._two_readings(answer, whole, f"{{{answer}: {answer}}} or {{{whole}: {whole}}}")

    def _whole_conversations(self, question: str | None) -> dict[str, Any]:
        if question and self._any([question]):
            if not all(holds(self._fields[name], self._fields[question]) for name in _PAIR if self._any([name])):
                raise self._record.error(
                    question,
                    "chosen and rejected are whole conversations, but do not hold it. Remove their opening turns, "
                    f"or set data.columns to {{{question}: null}} to leave it out.",
                )
            self.family = "UltraFeedback"
        if question:
            self._take(question)
        return {name: self._with_system(self._take(name)) for name in _PAIR}

    def _exchange(self, question: str, answers: Mapping[str, str], is_chat: bool = False) -> dict[str, Any]:
        """A prompt with its answers. `answers` gives the column for each of TRL's fields."""
        is_chat = is_chat or any(role_of(self._fields[column], 0) for column in answers.values())
        is_trl = question == "prompt" and all(name == column for name, column in answers.items())
        prompt = self._ask(question, as_turns=is_chat or not is_trl)
        given = {name: self._take(column) for name, column in answers.items()}
        has_turns = isinstance(self._fields[question], list)
        if isinstance(prompt, str) or (is_trl and has_turns):
            return {"prompt": prompt, **given}
        if not (self._chat or is_chat or has_turns):
            return {"prompt": self._as_text(prompt), **given}
        for name, value in given.items():
            given[name] = [turn("assistant", value)] if isinstance(value, str | int) else value
        return {"prompt": prompt, **given}

    def _ask(self, question: str, as_turns: bool = False) -> Any:
        """The question with all that belongs before the answer."""
        history = earlier_turns(self._record, self._take("history")) if "history" in self._fields else []
        if isinstance(self._fields[question], list):
            turns = self._take(question)
            return self._with_system(turns if holds(turns, history) else history + turns)
        parts = [self._text(question)]
        if question not in MATERIALS and (material := self._one(MATERIALS)):
            if question != "prompt" or material in self._chosen:
                parts.append(self._text(material) if self._any([material]) else self._take(material))
            elif question not in self._chosen and not holds(parts[0], self._fields[material]):
                remedy = "{prompt: prompt} to read it alone, or to {instruction: prompt} to join the two"
                raise self._two_readings(question, material, remedy)
        has_system = bool(self._one(SYSTEMS))
        if question == "prompt" and len(parts) == 1 and not (as_turns or history or has_system):
            return parts[0]
        self.family = "Alpaca" if question == "instruction" else "Orca" if has_system else "Q&A"
        return self._with_system([*history, turn("user", "\n\n".join(part for part in parts if part))])

    def _with_system(self, turns: Any) -> Any:
        if not isinstance(turns, list) or not (name := self._one(SYSTEMS)):
            return turns
        if not self._any([name]):
            self._take(name)
            return turns
        return with_system(self._record, name, self._text(name), turns)

    def _as_text(self, prompt: Content) -> str:
        return prompt if isinstance(prompt, str) else "".join(f"{message['content']}\n\n" for message in prompt)

    def _question(self) -> str | None:
        """The field that asks. An empty one is named only if nothing else asks, so that it is reported."""
        filled = next(filter(self._any, [QUESTIONS, MATERIALS, CONVERSATIONS]), QUESTIONS)
        return None if filled is CONVERSATIONS else self._one(filled)

    def _one(self, names: Iterable[str], trusted: str | None = None) -> str | None:
        """Which of these fields, that all mean the same, to read."""
        present = [name for name in names if name in self._fields]
        if len(present) < 2:
            return present[0] if present else None
        filled = [name for name in present if self._any([name])]
        first, *others = sorted(present, key=lambda name: (name not in self._chosen, name not in filled))
        for other in others:
            if first not in {*self._chosen, trusted} and not holds(self._fields[first], self._fields[other]):
                raise self._two_readings(first, other, f"{{{first}: {first}}} or {{{other}: {other}}}")
        self.rivals += others
        return first

    def _any(self, names: Iterable[str]) -> bool:
        """Whether one of them is filled. A table leaves a cell empty where JSON leaves the field out."""
        return any(self._fields.get(name) not in (None, "") for name in names)

    def _take(self, name: str) -> Any:
        self.read += [name] * (name not in self.read)
        return self._fields[name]

    def _text(self, name: str) -> str:
        if self._take(name) is None:
            raise Dropped(f"{name} is null")
        if not isinstance(text := self._fields[name], str | int) or isinstance(text, bool):
            raise self._record.error(name, f"expected text, but found {text!r:.60}. Write it as a string, in quotes.")
        return str(text)

    def _as_they_are(self, *names: str) -> dict[str, Any]:
        return {name: self._take(name) for name in names if name in self._fields}

    def _two_readings(self, first: str, second: str, remedy: str) -> Exception:
        return self._record.error(first, f"it or {second!r} could be meant. Set data.columns to {remedy}.")
