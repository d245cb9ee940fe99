"""Conversations as the model would produce them: each answer after the prompt from which it is sampled.

Some templates write a turn differently once another follows it. Qwen3's drops an earlier answer's reasoning, and
Mistral's drops the system message from a user's turn that has an answer. So the text is put together step by step.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxrl.data.records.messages import END_THINK, THINK, Message, split_reasoning, with_content
from jaxrl.data.records.pairs import common_length
from jaxrl.data.records.record import Messages
from jaxrl.data.text.channels import ChannelTags
from jaxrl.data.text.coverage import left_out, missing
from jaxrl.data.text.dialects import TAG, Span, TemplateFailure
from jaxrl.data.text.templates import Template
from jaxrl.errors import UserError

# Noncharacters, which Unicode reserves for a program's own use.
_LAST_TURN, _ANSWER = "\ufdd3", "\ufdd4"
_CLOSING = re.compile(rf"({TAG.pattern})\s*")
_OPEN_REASONING = re.compile(rf"{THINK}\s*\Z")
_EMPTY_REASONING = re.compile(rf"({THINK}\s*)?({END_THINK}\s*)?\Z")
_LONGEST_TAG = 64

ENDS_DIFFERENTLY = "the chat template ends the prompt differently once it has an answer"


class Transcript(NamedTuple):
    """A conversation as text."""

    text: str
    spans: list[Span]
    """Where the scored turns lie, each from after its header to its end."""


class _Step(NamedTuple):
    """How the text changes at its end when messages are added."""

    removed: str
    added: str


def transcript(template: Template, messages: Messages, scored: Sequence[int]) -> Transcript:
    """The text up to the end of the last of the `scored` turns, each of which is whole in it."""
    text, done = template.render(messages[: scored[0]], as_prompt=True), 0
    spans: list[Span] = []
    for turn in scored:
        if done:
            removed, added = _step(*_endings(template, messages[:done], messages[done:turn], from_prompt=False))
            text = _without(template, text, removed)
            # gpt-oss closes a turn with another token once it is not the last, and GLM with the next turn's header.
            closing = _CLOSING.match(added) if removed == template.dialect.closing else None
            spans[-1] = spans[-1][0], len(text) + (len(closing[0] if removed else closing[1]) if closing else 0)
            text += added
        removed, added = _answer(template, messages[:turn], messages[turn])
        if removed:
            template.record.notes.add(ENDS_DIFFERENTLY)
        text, done = _without(template, text, removed) + added, turn + 1
        # Reasoning that does not go on as the prompt opened it is scored whole.
        reopened = THINK if removed and text.endswith(THINK + added) else ""
        spans.append((len(text) - len(reopened + added), len(text)))
    if header := template.dialect.next_header(messages[scored[-1]]):
        template.record.notes.add("the next turn's header is scored as an answer's end, and must be a stop token")
        text, spans[-1] = text + header, (spans[-1][0], len(text + header))
    return Transcript(text, spans)


def marked_transcript(template: Template, messages: Messages, scored: Sequence[int]) -> Transcript | None:
    """The text with the template's own `{% generation %}` marks, if it has some and they hold all that they should."""
    if not template.dialect.has_generation_marks:
        return None
    try:
        text, marks = template.dialect.render_with_marks(messages, template.options)
    except TemplateFailure:
        return None
    answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if len(marks) == len(answers):
        spans = [span for turn, span in zip(answers, marks, strict=True) if turn in scored]
        texts = [text[start:end] for start, end in spans]
    elif (
        marks and answers == scored and all(message["role"] in ("system", "user", "assistant") for message in messages)
    ):
        spans, texts = marks, ["".join(text[start:end] for start, end in marks)] * len(scored)
    else:
        return None
    if any(missing(messages[turn], own) for turn, own in zip(scored, texts, strict=True)):
        return None
    if any("text" in missing(message, text) for message in messages[: scored[0]]):
        return None
    if template.dialect.marks_other_roles:
        template.record.notes.add("the chat template's {% generation %} marks have the user's text scored too")
    header = template.dialect.header(template.options)
    spans = [(_after_header(text, start, header), end) for start, end in spans]
    # A little of what follows stays, since a token may reach into it.
    return Transcript(text[: spans[-1][1] + _LONGEST_TAG], spans)


def _after_header(text: str, start: int, header: str) -> int:
    """Some templates mark the assistant's header too, which is never sampled."""
    bare = _EMPTY_REASONING.sub("", header)
    if text.endswith(bare, 0, start):
        return start
    return start + next((len(own) for own in (header, bare) if text.startswith(own, start)), 0)


def _answer(template: Template, prompt: Messages, answer: Message) -> _Step:
    """What `answer` adds to its prompt, with whatever the template would drop of it."""
    notes = template.record.notes
    step = _step(*_endings(template, prompt, [answer], from_prompt=True))
    if tags := template.dialect.channel_tags:
        step = _in_channels(tags, step, answer)
    if not (lost := missing(answer, step.added)):
        return step
    if "calls" in lost:
        raise left_out(template, "its tool_calls, or some of them")
    reasoning, text = split_reasoning(answer)
    if "reasoning" in lost and "reasoning_content" not in answer:
        apart = with_content(answer, text) | {"reasoning_content": reasoning}
        other = _step(*_endings(template, prompt, [apart], from_prompt=True, is_a_probe=True))
        if not missing(answer, other.added):
            return other

    # The template frames a stand-in, which the answer then replaces.
    short, long = _endings(template, prompt, [with_content(answer, _ANSWER)], from_prompt=True, is_a_probe=True)
    before, found, after = long.partition(_ANSWER)
    if not found:
        if "tool_calls" not in answer:
            raise left_out(template, "the assistant's words")
        if "text" in lost:
            notes.add("the chat template leaves out the text beside a tool call, so it is not scored")
        if "reasoning" not in lost:
            return step
        short, _ = _endings(template, prompt, [answer], from_prompt=True)
        before, after, text = short.removesuffix(step.removed), step.added, ""
    if not reasoning:
        notes.add("the chat template would drop some of an answer's text, which is kept")
        return _step(short, before + answer["content"] + after)
    notes.add("the chat template would drop an answer's reasoning, which is kept between <think> tags")
    is_inline = found and "reasoning_content" not in answer
    whole = answer["content"] if is_inline else f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{text}"
    if _OPEN_REASONING.search(short[-_LONGEST_TAG:]):
        return _Step("", whole.lstrip().removeprefix(THINK).lstrip() + after)
    header = before[:-_LONGEST_TAG] + _EMPTY_REASONING.sub("", before[-_LONGEST_TAG:])
    return _step(short, header + whole + after)


def _in_channels(tags: ChannelTags, step: _Step, answer: Message) -> _Step:
    """`step` with what the template drops of `answer` put back, where the model writes it."""
    removed, added = step
    lost = missing(answer, added)
    if "text" in lost and "tool_calls" in answer:
        added = added.replace(tags.call, answer["content"].strip() + tags.call, 1)
    if "reasoning" in lost and "reasoning_content" in answer:
        return _step(removed, tags.around(answer["reasoning_content"]) + added)
    # Some of Gemma 4's prompts end with an empty thought, which its conversations lack.
    return _Step("" if removed == tags.around("") else removed, added)


def _endings(
    template: Template, earlier: Messages, later: Messages, *, from_prompt: bool, is_a_probe: bool = False
) -> tuple[str, str]:
    """The text before and after `later` is added, both from the same point.

    That takes a prompt to the end of its answer, or an answer to the end of the next prompt.
    """
    short = template.render(earlier, as_prompt=from_prompt)
    long = (template.probe if is_a_probe else template.render)(earlier + later, as_prompt=not from_prompt)
    if long.startswith(short):
        return short, long
    # Whatever was rewritten before the end of the last message is of no concern here.
    marked = [*earlier[:-1], with_content(earlier[-1], _LAST_TURN)]
    _, in_short, short_end = template.probe(marked, as_prompt=from_prompt).rpartition(_LAST_TURN)
    _, in_long, long_end = template.probe(marked + later, as_prompt=not from_prompt).rpartition(_LAST_TURN)
    if not (in_short and in_long):
        return short, long
    if not long.startswith(short.removesuffix(short_end)):
        template.record.notes.add("the chat template rewrites earlier turns, which are kept as they are sampled")
    return short_end, long_end


def _step(short: str, long: str) -> _Step:
    if long.startswith(short):
        return _Step("", long[len(short) :])
    shared = common_length(short, long)
    # Two different tags may start alike.
    for text in (short, long):
        for tag in TAG.finditer(text, max(shared - _LONGEST_TAG, 0), shared + _LONGEST_TAG):
            if tag.start() < shared < tag.end():
                shared = tag.start()
    return _Step(short[shared:], long[shared:])


def _without(template: Template, text: str, removed: str) -> str:
    """`text` without an ending that the template takes back, which may be no more than a header or a closing."""
    if not text.endswith(removed) or len(removed) > 4 * _LONGEST_TAG:
        raise UserError(
            f"{template.record.place}: the chat template rewrites a turn when another follows it, and the two do not "
            "join. Set model.chat_template_path to a template with {% generation %} marks."
        )
    return text.removesuffix(removed)
