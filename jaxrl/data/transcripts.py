"""Conversations as the model would produce them: each answer after the prompt from which it is sampled.

Some templates write a turn differently once another follows it. Qwen3's drops an earlier answer's reasoning, and
Mistral's drops the system message from a user's turn that has an answer. Their text is put together piece by piece.
"""

from jaxrl.data.records import Messages, parts_of
from jaxrl.data.templates import Span, Template

# A noncharacter, which Unicode reserves for a program's own use.
_MARK = "\ufdd2"


def answer_text(template: Template, prompt: Messages, answer: Messages) -> str | None:
    """What `answer` adds to its prompt, or None if it does not follow on from the assistant's header."""
    return _added(template, prompt, answer, from_prompt=True)


def transcript(template: Template, messages: Messages) -> tuple[str, list[Span]] | None:
    """The text up to the last answer's end, and where the answers lie in it, or None if the pieces do not join."""
    text, spans, done = "", [], 0
    for turn in range(1, len(messages)):
        if messages[turn]["role"] != "assistant":
            continue
        if done:
            question = _added(template, messages[:done], messages[done:turn], from_prompt=False)
        else:
            question = template.render(messages[:turn], as_prompt=True)
        answer = answer_text(template, messages[:turn], [messages[turn]])
        if question is None or answer is None:
            return None
        text, done = text + question + answer, turn + 1
        spans.append((len(text) - len(answer), len(text)))
    return text, spans


def _added(template: Template, earlier: Messages, later: Messages, *, from_prompt: bool) -> str | None:
    """The text that takes a prompt to the end of its answer, or an answer to the end of the next prompt."""

    def both_texts(earlier: Messages) -> tuple[str, str]:
        short = template.render(earlier, as_prompt=from_prompt)
        return short, template.render(earlier + later, as_prompt=not from_prompt)

    short, long = both_texts(earlier)
    if not long.startswith(short):
        # Whatever was rewritten before the end of the last message is of no concern here.
        last = earlier[-1]
        parts = [*parts_of(last), {"type": "text", "text": _MARK}]
        marked = last | {"content": last["content"] + _MARK, "parts": parts}
        (_, in_short, short), (_, in_long, long) = (x.rpartition(_MARK) for x in both_texts([*earlier[:-1], marked]))
        if not (in_short and in_long and long.startswith(short)):
            return None
    return long[len(short) :]
