"""How answers were judged: an answer's label as good or bad, and the margin between those of a pair."""

import re
import unicodedata
from typing import Any

import numpy as np

from jaxrl.data.records.columns import MARGIN
from jaxrl.data.records.pairs import read_pair, refuse_a_misnamed_prompt
from jaxrl.data.records.record import Content, Record
from jaxrl.errors import UserError

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LARGEST_MARGIN = float(np.finfo(np.float32).max)


def parse_number(value: Any) -> float | None:
    """A number, or one as a spreadsheet writes it. None for anything else, and where a comma may mark thousands.

    >>> [parse_number(value) for value in (2, "1.50", "1,5", "0,125", "1E+00", "1,500", "nan", True)]
    [2.0, 1.5, 1.5, 0.125, 1.0, None, None, None]
    """
    text = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("\N{MINUS SIGN}", "-")
    is_clear = _NUMBER.fullmatch(text) and not _THOUSANDS_OR_DECIMALS.fullmatch(text)
    return float(text.replace(",", ".")) if is_clear else None


def parse_label(value: Any) -> bool | None:
    """Whether it marks an answer as good, or None if it is no label.

    >>> [parse_label(value) for value in (True, "FALSE", 1, 0.0, 0.5, "good")]
    [True, False, True, False, None, None]
    """
    if (number := parse_number(value)) in (0, 1):
        return bool(number)
    return {"true": True, "false": False}.get(str(value).strip().lower())


def read_margin(record: Record) -> float:
    """The lead that a pair's chosen answer should have, which is 0 unless the record gives one."""
    value = record.take(MARGIN)
    if value is None or (isinstance(value, str) and not value.strip()):
        if MARGIN in record.fields:
            record.notes.add(f"{MARGIN} is empty, and counts as 0")
        return 0.0
    if (margin := parse_number(value)) is None or abs(margin) > _LARGEST_MARGIN:
        remedy = "Write it like -1234.5, or leave it empty."
        raise record.error(MARGIN, f"expected a finite number, but found {value!r:.60}. {remedy}")
    if margin < 0:
        record.notes.add(f"{MARGIN} is negative, so the rejected answer may win by that much")
    return margin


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
