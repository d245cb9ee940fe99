"""What a run of the benchmarks found, as JSON and as a Markdown table."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from benchmarks.harness import Timing

COLUMNS = ("case", "work", "jaxrl, s", "peer", "peer, s", "speed-up", "peak GiB, jaxrl and peer", "matrix rate")


@dataclass(frozen=True)
class Measured:
    """One side of a case, as a `Side` names it."""

    name: str
    settings: str
    timing: Timing

    @property
    def label(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name


@dataclass(frozen=True)
class Result:
    case: str
    title: str
    ours: Timing
    peers: Sequence[Measured]
    also: Sequence[Measured]

    def fastest_peers(self) -> list[Measured]:
        """Each peer with the settings under which it was fastest."""
        names = dict.fromkeys(peer.name for peer in self.peers)
        return [min((x for x in self.peers if x.name == name), key=lambda x: x.timing.mean) for name in names]

    def speed_up(self, peer: Measured) -> float:
        return peer.timing.mean / self.ours.mean

    def shown_speed_up(self, peer: Measured) -> str:
        """With its range. Real batches differ in size, so each step is set against the same step of the other side."""
        by_step = [theirs / own for theirs, own in zip(peer.timing.seconds, self.ours.seconds, strict=True)]
        return with_range(self.speed_up(peer), by_step)


@dataclass
class Results:
    cases: list[Result] = field(default_factory=list)
    matrix_rates: dict[str, float] = field(default_factory=dict)
    """FLOP/s of large products, for each library."""

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        def sides(stored: list[dict]) -> list[Measured]:
            return [Measured(x["name"], x["settings"], Timing(**x["timing"])) for x in stored]

        stored = json.loads(path.read_bytes())
        cases = [
            Result(x["case"], x["title"], Timing(**x["ours"]), sides(x["peers"]), sides(x["also"]))
            for x in stored["cases"]
        ]
        return cls(cases, stored["matrix_rates"])

    def markdown(self) -> str:
        rows = [COLUMNS, ["---"] * len(COLUMNS), *(row for result in self.cases for row in self._rows(result))]
        notes = [f"- `{result.case}`: {result.ours.note}" for result in self.cases if result.ours.note]
        if self.matrix_rates:
            rates = " and ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in self.matrix_rates.items())
            notes.insert(0, f"- Large float32 matrix products ran at {rates}.")
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n".join([table, "", *notes]).strip()

    def _rows(self, result: Result) -> Iterator[list[str]]:
        ours, share = result.ours, ""
        if ours.flops and self.matrix_rates:
            share = f"{ours.flops_a_second / max(self.matrix_rates.values()):.0%}"
        case = [f"`{result.case}`", result.title, seconds(ours)]
        if not result.peers:
            yield [*case, "", "", "", gibibytes(ours), share]
        for peer in result.fastest_peers():
            peaks = gibibytes(ours, peer.timing)
            yield [*case, peer.label, seconds(peer.timing), result.shown_speed_up(peer), peaks, share]
            case, share = ["", "the same", significant(ours.mean)], ""
        for side in result.also:
            yield ["", side.label, seconds(side.timing), "", "", "", gibibytes(side.timing), ""]


def significant(value: float) -> str:
    """Three digits, so that a ratio can be checked against the times that are shown."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def with_range(value: float, samples: Sequence[float]) -> str:
    if len(samples) == 1:
        return significant(value)
    return f"{significant(value)} ({significant(min(samples))} to {significant(max(samples))})"


def spread(samples: Sequence[float]) -> str:
    """The mean, and the range if there is one."""
    return with_range(statistics.fmean(samples), samples)


def seconds(timing: Timing) -> str:
    return spread(timing.seconds)


def gibibytes(*timings: Timing) -> str:
    return ", ".join(f"{timing.peak_bytes / 2**30:.1f}" for timing in timings)
