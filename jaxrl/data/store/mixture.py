"""The stores of a split's sources, put together: a part held out, and the rest in its proportions."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxrl.data.store.dataset import Dataset, Pool
from jaxrl.data.store.report import Report
from jaxrl.data.store.selection import hold_out, hold_out_end, mix
from jaxrl.data.store.store import Store
from jaxrl.errors import UserError


@dataclass(frozen=True)
class Component:
    """One entry of `data.train` or `data.eval`."""

    name: str
    store: Store
    weight: float | None
    columns: Mapping[str, str | None]

    def __post_init__(self) -> None:
        if not len(self.store):
            report = Report.of(self.name, self.store.files)
            remedy = "Mend these, or raise data.max_length:" if report.read else "Add records to it."
            raise UserError("\n".join([f"{self.name} has no usable records. {remedy}", *report.warnings()]))


def combine(
    parts: Sequence[Component], eval_fraction: float | None = None, seed: int = 0, is_running_text: bool = False
) -> tuple[Dataset, Dataset | None]:
    """Joins sources into a dataset. The held-out part is taken first, so no repeat of an example is on both sides.

    Args:
        parts: The sources. With weights they are mixed, and otherwise they follow each other.
        eval_fraction: The share to hold out, if any.
        seed: What the choice of examples follows from.
        is_running_text: Whether examples must keep their order. Each source's end is then held out.

    Returns:
        The dataset, and the held-out one or None.
    """
    pool = Pool([part.store for part in parts], _source_digest(parts))
    name = " + ".join(part.name for part in parts)
    report = Report.of(name, pool.reports)
    members = pool.parts
    held_out = None
    if eval_fraction:
        if is_running_text:
            is_held = np.concatenate([hold_out_end(part.store.column("size"), eval_fraction) for part in parts])
        else:
            is_held = hold_out(pool.column("prompt_key"), eval_fraction, seed)
        numbers, files = pool.column("number")[is_held], pool.files[is_held]
        halves = [file.divide(set(numbers[files == index].tolist())) for index, file in enumerate(pool.reports)]
        report = Report.of(name, [kept for kept, _ in halves])
        held_out = pool.draw(np.flatnonzero(is_held), Report.of(f"{name} (held out)", [held for _, held in halves]))
        members = [member[~is_held[member]] for member in members]

    if not (weights := [part.weight for part in parts if part.weight]):
        return pool.draw(np.concatenate(members), report), held_out
    for part, member in zip(parts, members, strict=True):
        if not len(member):
            raise UserError(f"data.eval_fraction holds out all of {part.name}. Lower it, or set data.eval instead.")
    drawn, counts = mix(members, weights, None if is_running_text else seed)
    shares = [(part.name, len(member), count) for part, member, count in zip(parts, members, counts, strict=True)]
    return pool.draw(drawn, replace(report, mixture=shares)), held_out


def _source_digest(parts: Sequence[Component]) -> str:
    given = [[part.store.source_digest, part.weight, dict(part.columns)] for part in parts]
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()
