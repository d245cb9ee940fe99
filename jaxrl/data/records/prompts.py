"""A prompt put together from its fields: the system message, earlier turns, the question and its material."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl.data.records.columns import CONVERSATIONS, MATERIALS, QUESTIONS, SYSTEMS
from jaxrl.data.records.fields import Fields
from jaxrl.data.records.record import Content
from jaxrl.data.records.turns import earlier_turns, holds, role_of, turn, with_system


class Rewritten(NamedTuple):
    """What a record says, under TRL's field names."""

    fields: dict[str, Any]
    family: str | None = None
    """The shape that it had, such as `Alpaca`, if that was not TRL's."""


def find_question(fields: Fields) -> str | None:
    """The field that asks. An empty one is named only if nothing else asks, so that it is reported."""
    if fields.is_filled(*QUESTIONS):
        return fields.pick(QUESTIONS)
    if fields.is_filled(*MATERIALS):
        return fields.pick(MATERIALS)
    if fields.is_filled(*CONVERSATIONS):
        return None
    return fields.pick(QUESTIONS)


def take_exchange(
    fields: Fields, question: str, answers: Mapping[str, str], *, has_template: bool, is_chat: bool = False
) -> Rewritten:
    """Takes a prompt and its answers, as messages or as text.

    Args:
        fields: The record's fields.
        question: The field that asks.
        answers: For each of TRL's answer fields, the field to read it from.
        has_template: Whether the model has a chat template. Without one, a prompt of separate parts becomes text.
        is_chat: Whether to give messages even if neither the question nor an answer is any.

    Returns:
        `prompt`, and each key of `answers`.
    """
    is_chat = is_chat or any(role_of(fields[column], 0) for column in answers.values())
    has_trl_names = question == "prompt" and all(name == column for name, column in answers.items())
    has_turns = isinstance(fields[question], list)
    prompt, family = take_prompt(fields, question, as_messages=is_chat or not has_trl_names)
    values = {name: fields.take(column) for name, column in answers.items()}

    if isinstance(prompt, str) or (has_trl_names and has_turns):
        return Rewritten({"prompt": prompt, **values}, family)
    if not (has_template or is_chat or has_turns):
        return Rewritten({"prompt": as_text(prompt), **values}, family)
    for name, value in values.items():
        if isinstance(value, str | int):
            values[name] = [turn("assistant", value)]
    return Rewritten({"prompt": prompt, **values}, family)


def take_prompt(fields: Fields, question: str, *, as_messages: bool = False) -> tuple[Content, str | None]:
    """Takes the question with all that belongs before the answer.

    Args:
        fields: The record's fields.
        question: The field that asks.
        as_messages: Whether even a lone `prompt` of plain text becomes a user's message.

    Returns:
        The prompt, and the family of shapes whose parts it was made from, if it had parts.
    """
    history = earlier_turns(fields.record, fields.take("history")) if "history" in fields else []
    if isinstance(fields[question], list):
        turns = fields.take(question)
        return add_system(fields, turns if holds(turns, history) else history + turns), None

    parts = _take_question_and_material(fields, question)
    has_system = fields.pick(SYSTEMS) is not None
    if question == "prompt" and len(parts) == 1 and not (as_messages or history or has_system):
        return parts[0], None
    messages = add_system(fields, [*history, turn("user", "\n\n".join(part for part in parts if part))])
    if question == "instruction":
        return messages, "Alpaca"
    return messages, "Orca" if has_system else "Q&A"


def add_system(fields: Fields, turns: Any) -> Any:
    """Takes the system field, if there is one, and puts it before `turns`. What is no list stays as it is."""
    name = fields.pick(SYSTEMS) if isinstance(turns, list) else None
    if name is None:
        return turns
    if not fields.is_filled(name):
        fields.take(name)
        return turns
    return with_system(fields.record, name, fields.take_text(name), turns)


def as_text(prompt: Content) -> str:
    """A prompt for a model with no chat template: each message's text, followed by a blank line."""
    return prompt if isinstance(prompt, str) else "".join(f"{message['content']}\n\n" for message in prompt)


def _take_question_and_material(fields: Fields, question: str) -> list[Any]:
    """The question's text, and then what it is to be carried out on, such as Alpaca's `input`."""
    text = fields.take_text(question)
    material = None if question in MATERIALS else fields.pick(MATERIALS)
    if material is None:
        return [text]
    if question != "prompt" or material in fields.mapped:
        return [text, fields.take_text(material) if fields.is_filled(material) else fields.take(material)]
    # TRL's `prompt` is usually whole already.
    if question not in fields.mapped and not holds(text, fields[material]):
        remedy = "{prompt: prompt} to read it alone, or to {instruction: prompt} to join the two"
        raise fields.ambiguous(question, material, remedy)
    return [text]
