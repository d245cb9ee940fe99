"""A KTO step with AdamW, with the reference and the KL estimate: on labelled answers, and on pairs."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.dpo import REAL_DATA, how_to_supply, read_pairs
from benchmarks.harness import Case, Options, Rows, Timing
from benchmarks.trainers import on_torch, split_batch, time_jaxrl, time_trl

SHORT, LONG = REAL_DATA["dpo-short"], REAL_DATA["dpo-long"]


def cases(options: Options) -> Iterator[Case]:
    # One answer of each pair, so that few in a batch share a prompt.
    answers = [labelled(pair)[number % 2] for number, pair in enumerate(read_pairs(options, SHORT))]
    short = partial(make_case, options, SHORT, shuffled(answers, warm_up=8), batch=8, max_length=512)
    # Two at once are the fewest that TRL allows, and pad least. But only unsplit is its KL estimate the batch's.
    yield short("kto", "8 real labelled answers", at_once=2)
    yield short("kto-unsplit", "8 real labelled answers, with TRL's KL estimate over all", at_once=8)

    pairs = shuffled(read_pairs(options, LONG), warm_up=2)
    work = "2 real pairs with passages in the prompt"
    yield make_case(options, LONG, pairs, "kto-pairs", work, batch=4, max_length=2048, at_once=2)


def make_case(
    options: Options, file: str, rows: Rows, name: str, work: str, *, batch: int, max_length: int, at_once: int
) -> Case:
    """jaxrl gets all `rows`, since the longest bears on the width of its rows. `max_length` cuts nothing."""
    config = {
        "model": {"name": options.model},
        "objective": {"name": "kto"},
        "data": {"max_length": max_length},
        "train": {"steps": options.steps, "batch_size": batch},
    }
    # By default TRL pads to a multiple of 128, which helps only a GPU.
    settings = {"max_length": max_length, "pad_to_multiple_of": None, "max_steps": options.steps}
    answers = [answer for row in rows for answer in labelled(row)][: batch * options.steps]
    theirs = partial(time_trl_in_order, options.model, settings | split_batch(batch, at_once), answers)
    peers = on_torch("TRL's `KTOTrainer`", theirs, options, f"{at_once} at once")
    skip = "" if rows else how_to_supply(file)
    return Case(name, f"KTO, {work}", partial(time_jaxrl, config, rows), peers, skip=skip)


def labelled(row: dict[str, Any]) -> Rows:
    """A labelled answer as it is, or the halves of a pair."""
    if "label" in row:
        return [row]
    return [{"prompt": row["prompt"], "completion": row[x], "label": x == "chosen"} for x in ("chosen", "rejected")]


def shuffled(rows: Rows, warm_up: int) -> Rows:
    """After that many of the shortest, on which the warm-up is quickest."""
    random.Random(0).shuffle(rows)
    return sorted(rows, key=lambda row: len(str(row)))[:warm_up] + rows


def time_trl_in_order(model: str, settings: dict[str, Any], rows: Rows) -> Timing:
    """`KTOTrainer` has no switch for its shuffle, and each step must have the answers that jaxrl's has."""
    with mock.patch("datasets.Dataset.shuffle", lambda dataset, **_: dataset):
        return time_trl("KTO", model, settings, rows)
