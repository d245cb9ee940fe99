"""Which turns of a conversation are scored."""

from jaxrl.data.records.messages import is_trained, parts_of
from jaxrl.data.records.record import Content, Dropped, Messages, Record


def scored_turns(record: Record, messages: Messages, first: int | None = None) -> list[int]:
    """The assistant's turns that are not marked otherwise. Those before `first` are a prompt, if it is given."""
    scored = [turn for turn in range(first or 1, len(messages)) if is_trained(messages[turn])]
    if not scored:
        if any(message["role"] == "assistant" for message in messages[first or 1 :]):
            raise Dropped("no assistant turn is marked for training")
        raise Dropped("no assistant turn follows another turn")
    if scored[-1] < len(messages) - 1:
        record.notes.add("the turns after the last scored answer are left out")
    if first is None and is_trained(messages[0]):
        record.notes.add("the assistant speaks first, and that turn is not scored")
    if first is None and any(is_empty([messages[turn]]) for turn in scored):
        record.notes.add("an assistant turn is empty")
    for turn, message in enumerate(messages):
        if message.get("trained") and turn not in scored:
            record.notes.add("a turn is marked for training, but only the assistant's answers are scored")
    return scored


def is_empty(content: Content) -> bool:
    if isinstance(content, str):
        return not content or content.isspace()
    for message in content:
        if message["content"].strip() or "tool_calls" in message or "reasoning_content" in message:
            return False
        if any("text" not in part for part in parts_of(message)):
            return False
    return True
