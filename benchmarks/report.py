"""Runs cases, and prints their results as they come and as one table."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import cached_property

from benchmarks import rate
from benchmarks.harness import WARM_UP, Case, Side, SideError, Timing, measure

COLUMNS = ("work", "jaxrl, s", "peer", "peer, s", "speed-up", "peak GiB, jaxrl and peer", "share of the matrix rate")


class Report:
    def __init__(self) -> None:
        self.failed = False
        self._rows: list[Sequence[str]] = []
        self._notes: list[str] = []

    def run(self, case: Case) -> None:
        say(f"{case.name}: {case.title}")
        if case.skip:
            say(f"  Skipped: {case.skip}\n")
            return
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            ours = self._measure(Side("jaxrl", case.ours), case.warm_up, scratch)
            peers = [(side, timing) for side in case.peers if (timing := self._measure(side, case.warm_up, scratch))]
            also = [(side, timing) for side in case.also if (timing := self._measure(side, case.warm_up, scratch))]
        if ours:
            self._compare(case.title, ours, peers)
        self._rows += [[label(side), spread(x.seconds), "", "", "", gibibytes(x), ""] for side, x in also]
        say(f"  This case took {time.perf_counter() - started:.0f} s.\n")

    def summary(self) -> str:
        table = "\n".join(f"| {' | '.join(row)} |" for row in [COLUMNS, ["---"] * len(COLUMNS), *self._rows])
        return "\n\n".join([table, *self._notes])

    def _measure(self, side: Side, warm_up: int, scratch: str) -> Timing | None:
        start = f"  {label(side):43} "
        if side.skip:
            say(f"{start}skipped: {side.skip}")
            return None
        try:
            timing = measure(side, warm_up, scratch)
        except SideError as error:
            say(f"{start}failed: {error}")
            self.failed = True
            return None
        say(f"{start}{spread(timing.seconds) + ' s':28}peak {gibibytes(timing)} GiB")
        if timing.note:
            say(f"    {timing.note}")
        return timing

    def _compare(self, title: str, ours: Timing, peers: Sequence[tuple[Side, Timing]]) -> None:
        # Real batches differ in size, so each step is set against the same step of the other side.
        def speed_ups(peer: Timing) -> list[float]:
            return [theirs / own for theirs, own in zip(peer.seconds, ours.seconds, strict=True)]

        share = f"{flops_a_second(ours) / self._rate:.0%}" if ours.flops and self._rate else ""
        cells = []
        for name in dict.fromkeys(side.name for side, _ in peers):
            variants = [(side, timing) for side, timing in peers if side.name == name]
            side, best = min(variants, key=lambda variant: statistics.median(speed_ups(variant[1])))
            say(f"  Speed-up over {label(side)}: {spread(speed_ups(best))}")
            cells.append([label(side), spread(best.seconds), spread(speed_ups(best)), gibibytes(ours, best)])
        if share:
            say(f"  Share of the matrix-product rate: {share}, at {flops_a_second(ours) / 1e9:.0f} GFLOP/s")
        self._rows += [[title, spread(ours.seconds), *x, share] for x in cells or [["", "", "", gibibytes(ours)]]]
        self._notes += [ours.note] if ours.note else []

    @cached_property
    def _rate(self) -> float:
        """Measured when the first case needs it; 0 if that fails."""
        rates = {}
        with tempfile.TemporaryDirectory() as scratch:
            for side in rate.SIDES:
                try:
                    rates[side.name] = flops_a_second(measure(side, WARM_UP, scratch))
                except SideError as error:
                    say(f"  Matrix products in {side.name} failed: {error}")
                    self.failed = True
        if rates:
            each = " and ".join(f"{value / 1e9:.0f} GFLOP/s in {name}" for name, value in rates.items())
            self._notes.append(f"Large float32 matrix products run at {each}. Shares are of the higher rate.")
            say(f"  {self._notes[-1]}")
        return max(rates.values(), default=0.0)


def flops_a_second(timing: Timing) -> float:
    return statistics.median(flops / seconds for flops, seconds in zip(timing.flops, timing.seconds, strict=True))


def label(side: Side) -> str:
    return f"{side.name} ({side.settings})" if side.settings else side.name


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    median = statistics.median(values)
    digits = 1 if median >= 10 else 2
    whole_range = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median:.{digits}f}{whole_range}"


def gibibytes(*timings: Timing) -> str:
    return ", ".join(f"{timing.peak_bytes / 2**30:.2f}" for timing in timings)


def say(line: str) -> None:
    print(line, flush=True)
