"""Where a record keeps its source and its target."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxrl.data.config import Seq2SeqKeys
from jaxrl.data.records.record import Dropped, Record
from jaxrl.errors import suggest
from jaxrl.ops.masking import IGNORE

TRANSLATION = "translation"


def is_tokenised(record: Record) -> bool:
    """Whether the record has token ids and no text."""
    return "input_ids" in record.fields and not (record.has("source") or record.has(TRANSLATION))


def is_translation(record: Record) -> bool:
    """Whether its texts are in a `translation` dict, by language."""
    return isinstance(record.fields.get(TRANSLATION), Mapping) and not record.has("source")


def read_texts(record: Record, keys: Seq2SeqKeys, *, needs_target: bool = True) -> list[str]:
    """The source, and the target if there is one."""
    if is_translation(record):
        texts = record.take(TRANSLATION)
        names = [_language_key(record, texts, "src_lang", keys.src_lang)]
        if needs_target or len(texts) > 1:
            names.append(_language_key(record, texts, "tgt_lang", keys.tgt_lang))
        inner = replace(record, fields={f"{TRANSLATION}.{name}": texts[name] for name in names})
        return [plain_text(inner, f"{TRANSLATION}.{name}") for name in names]

    names = ["source", "target"] if needs_target or "target" in record.fields else ["source"]
    for name in names:
        if name not in record.fields:
            raise record.error(name, f"it is missing. Add it, or name one of {list(record.fields)} for it in columns.")
    return [plain_text(record, name) for name in names]


def plain_text(record: Record, name: str) -> str:
    """Takes a field that must be text. An empty one drops the record."""
    text = record.content(name)
    if not isinstance(text, str):
        raise record.error(name, "an encoder-decoder reads plain text, not messages. Write it as one string.")
    if not text.strip():
        raise Dropped(f"{name} is empty")
    return text


def read_tokens(record: Record, *, needs_target: bool = True) -> list[list[int]]:
    """`input_ids`, and `labels` if there are any, without the padding that `attention_mask` and -100 mark."""
    source = _integers(record, "input_ids")
    if record.has("attention_mask"):
        if len(mask := _integers(record, "attention_mask")) != len(source):
            raise record.error("attention_mask", f"it has {len(mask)} entries for {len(source)} tokens. Mend it.")
        source = source[mask != 0]
    rows = {"input_ids": source}
    if needs_target or "labels" in record.fields:
        labels = _integers(record, "labels")
        rows["labels"] = labels[: np.flatnonzero(labels != IGNORE).max(initial=-1) + 1]
    for name, ids in rows.items():
        if not len(ids):
            raise Dropped(f"{name} is empty")
        if ids.min() < 0 or ids.max() >= 2**31:
            raise record.error(name, "it holds a number that is no token. Only the end of labels may be -100.")
    return [ids.tolist() for ids in rows.values()]


def _integers(record: Record, name: str) -> Int[np.ndarray, " tokens"]:
    if name not in record.fields:
        raise record.error(name, "it is missing. A row that is already tokenised needs input_ids and labels.")
    if (value := record.take(name)) is None:
        raise Dropped(f"{name} is null")
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise record.error(name, f"expected a flat list of integers, but found {value!r:.60}.")
    return array.astype(np.int64)


def _language_key(record: Record, texts: Mapping[str, object], key: str, code: str | None) -> str:
    """The key of `texts` for a language's code. mBART's `en_XX` also finds `en`."""
    if code is None:
        raise record.error(TRANSLATION, f"{key} must say which of {list(texts)} to take. Set it.")
    for name in (code, code.partition("_")[0]):
        if name in texts:
            return name
    raise record.error(TRANSLATION, f"it has no {code!r}, which is {key}. {suggest(code, map(str, texts))}")
