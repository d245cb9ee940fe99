"""Examples laid into rows of one of a few static widths."""

from collections.abc import Sequence

import numpy as np

from jaxrl.collate.rows import PADDING
from jaxrl.collate.seq2seq import Padded, Seq2SeqRows
from jaxrl.data.config import Widths
from jaxrl.data.example import Example, Ids


def longest(examples: Sequence[Example]) -> Widths:
    """The lengths of the longest source and of the longest target."""
    targets = [len(answer) for example in examples for answer in example.answers]
    return Widths(max(len(example.prompt) for example in examples), max(targets, default=0))


def narrowest(buckets: Sequence[Widths], examples: Sequence[Example]) -> Widths:
    """The first bucket that holds all of `examples`."""
    source, target = longest(examples)
    return next(bucket for bucket in buckets if source <= bucket.source and target <= bucket.target)


def widest_first(buckets: Sequence[Widths], examples: Sequence[Example]) -> list[int]:
    """An order in which neighbours need the same bucket. Filler rows then follow the shortest examples."""
    return sorted(range(len(examples)), key=lambda number: -buckets.index(narrowest(buckets, [examples[number]])))


def pad_tokens(rows: Sequence[Ids], width: int) -> Padded:
    """Sequences padded on the right with zeros to `width`, with their lengths."""
    tokens = np.zeros((len(rows), width), np.int32)
    for row, ids in zip(tokens, rows, strict=True):
        row[: len(ids)] = ids
    return Padded(tokens, np.array([len(ids) for ids in rows], np.int32))  # type: ignore[arg-type]


def pad_rows(examples: Sequence[Example], numbers: Sequence[int], widths: Widths) -> Seq2SeqRows:
    """Lays examples into rows, one to a row.

    Args:
        examples: All examples of the batch.
        numbers: The example of each row, where `PADDING` stands for filler.
        widths: The widths to pad to.

    Returns:
        Sources of `[rows, width]`, targets of `[rows, answers, width]`, and `numbers`.
    """
    nothing, answers = np.zeros(0, np.int32), len(examples[0].answers)
    chosen = [Example(nothing, (nothing,) * answers) if number == PADDING else examples[number] for number in numbers]
    tokens, lengths = pad_tokens([answer for example in chosen for answer in example.answers], widths.target)
    return Seq2SeqRows(
        pad_tokens([example.prompt for example in chosen], widths.source),
        Padded(tokens.reshape(len(chosen), answers, -1), lengths.reshape(-1, answers)) if answers else None,
        np.array(numbers, np.int32),  # type: ignore[arg-type]
    )
