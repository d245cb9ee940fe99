"""Recognises the common shapes of record, such as Alpaca's or ShareGPT's, and rewrites them with TRL's fields.

`reshape` goes through four steps:

1. Columns get our names (`columns.py`).
2. Text fields become plain text or lists of messages (`values.py`).
3. Other frameworks' own fields become the common ones (`frameworks.py`).
4. One function below, for the kind of record that the objective wants, takes the fields that it needs.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from jaxrl.data.records.columns import ANSWERS, CONVERSATIONS, LABELS, MATERIALS, QUESTIONS, TEXT_FIELDS, Renaming
from jaxrl.data.records.fields import Fields
from jaxrl.data.records.frameworks import convert
from jaxrl.data.records.messages import as_given
from jaxrl.data.records.pairs import is_transcript, read_pair
from jaxrl.data.records.prompts import Rewritten, add_system, as_text, find_question, take_exchange, take_prompt
from jaxrl.data.records.record import Record
from jaxrl.data.records.turns import as_messages, holds, is_sharegpt, role_of
from jaxrl.data.records.values import parse_conversation, plain_value

_PAIR = ("chosen", "rejected")
_TRANSCRIPT = "Human/Assistant transcript"
_KINDS_WITHOUT_TURNS = ("seq2seq", "text")
# Reward functions get every other field as it is.
_PROMPT_FIELDS = TEXT_FIELDS - {*ANSWERS, "target"}


class Shape(NamedTuple):
    """How a record was read, for the report."""

    name: str
    """Such as `Alpaca (instruction, input, output)`."""
    ignored: list[str]
    """The columns that were taken out of the record, because another was preferred."""


def reshape(record: Record, renaming: Renaming, kind: str, has_template: bool) -> tuple[Record, Shape]:
    """Rewrites a record with the fields that TRL has for its kind.

    Args:
        record: As its source gave it.
        renaming: What `data.columns` says.
        kind: What the objective wants: `sft`, `preference`, `unpaired`, `prompt`, `seq2seq` or `text`.
        has_template: Whether the model has a chat template. A shape with roles then becomes messages, and otherwise
            text with blank lines between.

    Returns:
        The rewritten record, and the shape that it had. Fields that are missing are left for the objective to name.
    """
    values, ignored = renaming(record)
    values, has_sharegpt = _normalised(record, values, kind)
    framework = None
    if kind not in _KINDS_WITHOUT_TURNS:
        values, framework = convert(record, values, kind)

    fields = Fields(record, values, renaming.mapped)
    rewritten = _READERS[kind](fields, has_template)

    kept = dict(values)
    if kind != "prompt":
        ignored += [name for name in fields.passed_over if kept.pop(name, None) not in (None, "")]
        for name in fields.taken:
            del kept[name]
    kept |= rewritten.fields
    family = framework or rewritten.family or ("ShareGPT" if has_sharegpt else "TRL")
    name = f"{family} ({', '.join(fields.taken or map(str, kept))})"
    # TRL's rule, which surprises whoever brings a spreadsheet to a chat model.
    if has_template and isinstance(rewritten.fields.get("prompt"), str):
        name += " without the chat template"
    return replace(record, fields=kept), Shape(name, ignored)


def _normalised(record: Record, given: dict[str, Any], kind: str) -> tuple[dict[str, Any], bool]:
    """The fields with each text field as text or messages, and whether any had ShareGPT's `from` and `value`."""
    values, has_sharegpt = dict(given), False
    text_fields = _PROMPT_FIELDS if kind == "prompt" else TEXT_FIELDS
    for name, value in given.items():
        if name not in text_fields:
            continue
        if isinstance(value, str) and kind not in _KINDS_WITHOUT_TURNS:
            has_question = name in MATERIALS and any(_has_value(given.get(other)) for other in QUESTIONS)
            value = parse_conversation(record, name, value, has_question=has_question)
        if not isinstance(value, str):
            value = plain_value(value)
            has_sharegpt = has_sharegpt or is_sharegpt(value)
            value = as_messages(value)
        values[name] = value
    return values, has_sharegpt


def _has_value(value: Any) -> bool:
    return plain_value(value) not in (None, "")


def _read_text(fields: Fields, _: bool) -> Rewritten:
    """`text`."""
    return Rewritten(fields.take_present("text"), "plain text")


def _read_seq2seq(fields: Fields, _: bool) -> Rewritten:
    """`source` and `target`, or `translation`. A question and its answer become the first two."""
    answer = "target" if "target" in fields else fields.pick(ANSWERS)
    if not answer or "translation" in fields or ("source" in fields and "target" in fields):
        return Rewritten(fields.take_present("source", "target", "translation"), "parallel text")
    question = None if "source" in fields.mapped else find_question(fields)
    if not question:
        return Rewritten(fields.take_present("source") | {"target": fields.take(answer)})
    if isinstance(fields[question], list):
        raise fields.record.error(question, "an encoder-decoder reads plain text. Write it as one string.")
    # Collections of instructions often say in `source` where each came from.
    fields.passed_over.append("source")
    prompt, family = take_prompt(fields, question)
    return Rewritten({"source": as_text(prompt).removesuffix("\n\n"), "target": fields.take(answer)}, family)


def _read_sft(fields: Fields, has_template: bool) -> Rewritten:
    """`prompt` and `completion`, or else the whole example in `messages` or `text`."""
    whole = _find_whole_example(fields)
    if whole in fields.mapped:
        fields.passed_over += (*QUESTIONS, *MATERIALS, *ANSWERS)
    else:
        answer = fields.pick(ANSWERS, trusted="completion")
        if answer and (question := _find_question_for(fields, answer, whole)):
            return take_exchange(fields, question, {"completion": answer}, has_template=has_template)

    if not whole:
        return Rewritten({})
    fields.passed_over += [name for name in ANSWERS if not fields.is_filled(name)]
    if whole == "text":
        return Rewritten(fields.take_present("text"), _TRANSCRIPT if is_transcript(fields["text"]) else "plain text")
    return Rewritten({"messages": add_system(fields, fields.take(whole))})


def _find_whole_example(fields: Fields) -> str | None:
    """The field that holds both the prompt and the answer: a conversation, or else `text`."""
    whole = fields.pick(CONVERSATIONS if fields.is_filled(*CONVERSATIONS) else ["text", *CONVERSATIONS])
    if "text" in fields.mapped and "text" in fields:
        fields.passed_over += CONVERSATIONS
        return "text"
    return whole


def _find_question_for(fields: Fields, answer: str, whole: str | None) -> str | None:
    """The field to which `answer` replies, or None if the `whole` example is to be read instead."""
    if question := find_question(fields):
        return question if _prefers_parts(fields, question, answer, whole) else None
    awaits_an_answer = whole and role_of(fields[whole], -1) not in (None, "assistant")
    return whole if awaits_an_answer else None


def _prefers_parts(fields: Fields, question: str, answer: str, whole: str | None) -> bool:
    """Whether to read a question and its answer, and not the conversation or the text beside them."""
    if not whole:
        return True
    if not fields.is_filled(whole):
        return fields.is_filled(question, answer)
    if not fields.is_filled(answer):
        return False
    if answer == "completion" or question in fields.mapped or answer in fields.mapped:
        return True
    if holds(fields[whole], fields[question]) and holds(fields[whole], fields[answer]):
        # The same words twice. Messages may have more turns, while `text` only adds a template.
        return whole == "text"
    raise fields.ambiguous(answer, whole)


def _read_preference(fields: Fields, has_template: bool) -> Rewritten:
    """`chosen` and `rejected`, with `prompt` unless they both begin with it."""
    if "chosen" not in fields or "rejected" not in fields:
        if fields.is_filled("completion", *CONVERSATIONS) and not fields.is_filled(*_PAIR):
            kind, objective = ("labelled", "kto") if fields.is_filled(*LABELS) else ("single", "sft")
            remedy = "Give pairs, or name their columns in data.columns."
            remedy += f" For {kind} answers, set objective.name={objective}."
            raise fields.record.error("chosen", f"it is missing. {remedy}")
        return Rewritten({})
    if _is_plain_pair(fields.values):
        return Rewritten(fields.take_present("prompt", *_PAIR))
    question = find_question(fields)
    answers_open_the_conversation = role_of(fields["chosen"], 0) not in (None, "assistant")
    if answers_open_the_conversation and not (question and role_of(fields[question], 0)):
        return _read_two_conversations(fields, question)
    if question := question or fields.pick(CONVERSATIONS):
        return take_exchange(fields, question, {name: name for name in _PAIR}, has_template=has_template)
    return Rewritten(fields.take_present(*_PAIR), _TRANSCRIPT if is_transcript(fields["chosen"]) else None)


def _is_plain_pair(values: dict[str, Any]) -> bool:
    """Whether it is TRL's three fields and no more. That is the commonest record, and has no synonyms to look for."""
    prompt = values.get("prompt")
    if len(values) != 3 or not prompt:
        return False
    if isinstance(prompt, str):
        return isinstance(values["chosen"], str) and isinstance(values["rejected"], str)
    return isinstance(prompt, list) and role_of(values["chosen"], 0) == "assistant"


def _read_two_conversations(fields: Fields, question: str | None) -> Rewritten:
    """Answers that are whole conversations. UltraFeedback repeats their question as text beside them."""
    repeats_question = bool(question and fields.is_filled(question))
    if question:
        answers = [fields[name] for name in _PAIR if fields.is_filled(name)]
        if repeats_question and not all(holds(answer, fields[question]) for answer in answers):
            raise fields.record.error(
                question,
                "chosen and rejected are whole conversations, but do not hold it. Remove their opening turns, "
                f"or set data.columns to {{{question}: null}} to leave it out.",
            )
        fields.take(question)
    pair = {name: add_system(fields, fields.take(name)) for name in _PAIR}
    return Rewritten(pair, "UltraFeedback" if repeats_question else None)


def _read_unpaired(fields: Fields, has_template: bool) -> Rewritten:
    """`label`, beside what SFT reads; or else a pair."""
    label = fields.pick(LABELS)
    if fields.is_filled(*_PAIR) or (label is None and "chosen" in fields):
        return _read_preference(fields, has_template)
    example = _read_sft(fields, has_template)
    return example._replace(fields=example.fields | {"label": fields.take(label)}) if label else example


def _read_prompt(fields: Fields, has_template: bool) -> Rewritten:
    """`prompt`, from a question, from a conversation less its last answer, or from what a pair has in common."""
    if fields.is_filled("prompt"):
        # Beside TRL's own field, the others are for the reward functions.
        fields.mapped = {*fields.mapped, "prompt"}
    if question := find_question(fields):
        is_chat = role_of(fields.values.get("chosen"), 0) is not None
        return take_exchange(fields, question, {}, has_template=has_template, is_chat=is_chat)
    if conversation := fields.pick(CONVERSATIONS):
        turns = fields.take(conversation)
        return Rewritten({"prompt": add_system(fields, turns[:-1] if role_of(turns, -1) == "assistant" else turns)})
    if "chosen" in fields and "rejected" in fields:
        pair = _read_preference(fields, has_template)
        prompt, _ = read_pair(Record(pair.fields, fields.record.number, fields.record.place))
        return Rewritten({"prompt": prompt if isinstance(prompt, str) else list(map(as_given, prompt))}, pair.family)
    return Rewritten({})


_READERS: dict[str, Callable[[Fields, bool], Rewritten]] = {
    "sft": _read_sft,
    "preference": _read_preference,
    "unpaired": _read_unpaired,
    "prompt": _read_prompt,
    "seq2seq": _read_seq2seq,
    "text": _read_text,
}
