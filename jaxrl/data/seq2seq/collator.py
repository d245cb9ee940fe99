"""The collator on its own, for any training loop."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jaxtyping import Array

from jaxrl.collate.rows import PADDING
from jaxrl.collate.seq2seq import Padded, Seq2SeqRows, seq2seq_inputs
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example
from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.seq2seq.encoding import Seq2SeqEncoder
from jaxrl.data.seq2seq.padding import longest, narrowest, pad_rows
from jaxrl.data.text.drafts import Tokens
from jaxrl.errors import UserError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_FIELDS = ("source", "target", "translation", "input_ids", "attention_mask", "labels", "id")
_collate = jax.jit(seq2seq_inputs, static_argnums=(1, 2))


class Seq2SeqCollator:
    """Turns rows into `input_ids`, `attention_mask`, `decoder_input_ids`, `labels` (-100 on padding) and `ids`.

    A row has `source` and `target`, a `translation` dict, or `input_ids` and `labels`.
    Rows without targets give no `decoder_input_ids` and `labels`. `ids` has each row's integer `id`, or else its
    index in the batch. A text that is too long loses its end, but keeps its EOS and language tokens.

    Args:
        tokenizer: The model's tokenizer.
        max_source_length: The most tokens in a source, with its prefix and special tokens.
        max_target_length: The most tokens in a target.
        padding: `max_length` pads to the two limits, or to the narrowest of `length_buckets` that holds the batch.
            `longest` gives each batch its own shape, so whatever takes it compiles again: keep it out of training.
        length_buckets: Shorter widths to pad to, each a number or `(source, target)`.
        batch_size: Fills a shorter batch with rows that have no tokens and the id -1.
        prefix: Text that goes before every source, such as T5's `summarize: `.
        src_lang: The source's language: mBART's code, such as `en_XX`, and its key in a `translation` dict.
        tgt_lang: The target's language.
        columns: Where a field is read from, such as `{"source": "article", "target": "highlights"}`.
        add_prefix_space: Whether a space goes before each text, so that BART reads its first word like any other.
        decoder_start_token_id: By default the tokenizer decides. Where it puts one token round a text, as T5's
            does, the decoder starts with the pad token; otherwise with a target's last token, which is BART's
            EOS and mBART's rule.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        max_source_length: int = 512,
        max_target_length: int = 128,
        padding: Literal["max_length", "longest"] = "max_length",
        length_buckets: Sequence[int | tuple[int, int]] = (),
        batch_size: int | None = None,
        prefix: str = "",
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        columns: Mapping[str, str] | None = None,
        add_prefix_space: bool = False,
        decoder_start_token_id: int | None = None,
    ) -> None:
        if padding not in ("max_length", "longest"):
            raise UserError(f"padding must be 'max_length' or 'longest', but is {padding!r}.")
        if padding == "longest" and length_buckets:
            raise UserError("length_buckets has no effect with padding='longest'. Leave one of them out.")
        self._columns = dict(columns or {})
        if unknown := next((field for field in self._columns if field not in _FIELDS), None):
            raise UserError(f"columns has the key {unknown!r}, but the field comes first. {suggest(unknown, _FIELDS)}")
        self._config = DataConfig.of(
            max_source_length=max_source_length,
            max_target_length=max_target_length,
            length_buckets=tuple(length_buckets),
            prefix=prefix,
            src_lang=src_lang,
            tgt_lang=tgt_lang,
            add_prefix_space=add_prefix_space,
        )
        self._encoder = Seq2SeqEncoder(tokenizer, self._config)
        self._padding = padding
        self._batch_size = batch_size
        if decoder_start_token_id is None and len(self._encoder.target_frame.tokens) < 2:
            decoder_start_token_id = tokenizer.pad_token_id
        self._special_ids = tokenizer.pad_token_id, decoder_start_token_id
        self._noted: Counter[str] = Counter()

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
        """Collates one batch.

        Args:
            rows: A dict for each example.

        Returns:
            `input_ids` and `attention_mask` of `[batch, source]`, `decoder_input_ids` and `labels` of `[batch,
            target]`, and `ids` of `[batch]`.
        """
        if isinstance(rows, Mapping) or not len(rows) or not all(isinstance(row, Mapping) for row in rows):
            raise UserError(f"The collator takes a list of one dict or more, but got {rows!r:.60}.")
        size = len(rows) if self._batch_size is None else self._batch_size
        if len(rows) > size:
            raise UserError(f"The batch has {len(rows)} rows, but batch_size is {size}. Raise it, or leave it out.")
        records = [self._record(row, number) for number, row in enumerate(rows)]
        examples = [self._encode(record) for record in records]
        filler = [PADDING] * (size - len(rows))
        if len(has_target := {bool(example.answers): number for number, example in enumerate(examples)}) > 1:
            raise UserError(f"Row {has_target[False]} has no target, but row {has_target[True]} has. Give all one.")

        widths = longest(examples) if self._padding == "longest" else narrowest(self._config.widths, examples)
        sources, targets, _ = pad_rows(examples, [*range(len(rows)), *filler], widths)
        if targets is not None:
            targets = Padded(targets.tokens[:, 0], targets.lengths[:, 0])
        ids = np.array([*map(_id_of, records), *filler], np.int32)
        return _collate(Seq2SeqRows(sources, targets, ids), *self._special_ids)  # type: ignore[arg-type]

    def _record(self, row: Mapping[str, Any], number: int) -> Record:
        for column in self._columns.values():
            if column not in row:
                raise UserError(f"Row {number} has no column {column!r}. {suggest(column, map(str, row))}")
        return Record({**row, **{field: row[name] for field, name in self._columns.items()}}, number, f"Row {number}")

    def _encode(self, record: Record) -> Example:
        try:
            draft = self._encoder.pair(record, needs_target=False)
            example = draft.finish(self._encoder.tokenize(draft.texts[:1]) + self._tokenize_targets(draft.texts[1:]))
        except Dropped as reason:
            raise UserError(f"{record.place}: {reason}. Mend that row, or filter it out.") from None
        for note in record.notes:
            self._noted[note] += 1
            # At the 1st, 10th, 100th time and so on.
            if str(count := self._noted[note]).rstrip("0") == "1":
                logger.warning(f"In {count} row{'s' if count > 1 else ''} so far, {note}.")
        return example

    def _tokenize_targets(self, texts: Sequence[str]) -> list[Tokens]:
        """Some tokenizers have a second vocabulary for targets. Those with language tokens have one for all."""
        if self._encoder.languages:
            return self._encoder.tokenize(texts)
        tokenizer = self._encoder.tokenizer
        encoded = (tokenizer(text_target=text, add_special_tokens=False, verbose=False) for text in texts)
        return [Tokens(each.input_ids, None) for each in encoded]


def _id_of(record: Record) -> int:
    """The row's `id` if it is an int32, and otherwise its index. Corpora often name their rows with text."""
    id = record.fields.get("id")
    return int(id) if isinstance(id, int | np.integer) and 0 <= id < 2**31 else record.number
