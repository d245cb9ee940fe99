"""Records whose answers are only marked as good or bad."""

from collections.abc import Iterable
from typing import Any

from jaxrl.data.records.columns import plain_name
from jaxrl.data.records.pairs import read_pair, refuse_a_misnamed_prompt
from jaxrl.data.records.record import Content, Record
from jaxrl.errors import UserError

LABELS = ("label", "kto_tag")
# pandas writes a column of integers as floats once one of its cells is empty.
_SPELLINGS = dict.fromkeys(["true", "1", "1.0"], True) | dict.fromkeys(["false", "0", "0.0"], False)


def label_columns(columns: Iterable[str]) -> list[str]:
    """Those that hold a label, in whatever letter case."""
    return [column for column in columns if plain_name(column) in LABELS]


def parse_label(value: Any) -> bool | None:
    """Whether it marks an answer as good, or None if it is no label.

    >>> [parse_label(value) for value in (True, "FALSE", 1, 0.0, 0.5, "good")]
    [True, False, True, False, None, None]
    """
    return _SPELLINGS.get(str(value).strip().lower())


def read_labelled(record: Record) -> tuple[Content, dict[str, Content], list[bool]]:
    """Reads an answer with its label, or a pair as a good answer and a bad one.

    Args:
        record: A record with TRL's fields, or with `messages` and `label`.

    Returns:
        The prompt, each answer under the name of its field, and whether each is good.
    """
    if record.has("chosen") or record.has("rejected") or ("chosen" in record.fields and "label" not in record.fields):
        return *read_pair(record), [True, False]
    names = [name for name in ("completion", "messages") if name in record.fields]
    if not names:
        raise UserError(
            f"{record.place}: KTO needs the fields 'prompt', 'completion' and 'label', or 'messages' and 'label', or a "
            f"pair, but found {list(record.fields)}. Name the columns in data.columns, as in {{completion: NAME}}."
        )
    name, label = next(filter(record.has, names), names[0]), _label(record)
    prompt, answer = _last_exchange(record) if name == "messages" else (record.content("prompt"), record.content(name))
    return prompt, {name: answer}, [label]


def _label(record: Record) -> bool:
    if "label" not in record.fields:
        remedy = f"Add it, or name one of {list(record.fields)} in data.columns: {{label: NAME}}."
        raise record.error("label", f"it is missing. {remedy}")
    if (label := parse_label(value := record.take("label"))) is None:
        found = "nothing" if str(value) in ("None", "", "nan") else f"{value!r:.60}"
        raise record.error("label", f"found {found}. Write true or 1 for a good answer, and false or 0 for a bad one.")
    return label


def _last_exchange(record: Record) -> tuple[Content, Content]:
    """The label is about all that follows the user's last turn, which may include calls of tools."""
    messages = record.content("messages")
    if isinstance(messages, str):
        raise record.error("messages", "it is plain text. Give a list of messages, or 'prompt' and 'completion'.")
    refuse_a_misnamed_prompt(record, messages, "Put it into 'messages', or use 'prompt' and 'completion'.")
    roles = [message["role"] for message in messages]
    asked = max((at for at, role in enumerate(roles) if role == "user"), default=0)
    if "assistant" not in roles[asked + 1 :]:
        raise record.error("messages", "it must end with the answer that the label is about. Add that turn.")
    start = roles.index("assistant", asked + 1)
    return messages[:start], messages[start:]
