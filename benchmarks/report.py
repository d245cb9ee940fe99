"""Runs cases, and prints their results as they come."""

import tempfile
import time
from collections.abc import Sequence

from benchmarks import rate
from benchmarks.harness import WARM_UP, Case, Side, SideError, measure
from benchmarks.results import Measured, Result, Results, gibibytes, seconds


class Report:
    def __init__(self) -> None:
        self.failed = False
        self.results = Results()

    def run(self, case: Case) -> None:
        say(f"{case.name}: {case.title}")
        if case.skip:
            say(f"  Skipped: {case.skip}\n")
            return
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            ours = self._measure([Side("jaxrl", case.ours)], case.warm_up, scratch)
            if not ours:
                return
            peers = self._measure(case.peers, case.warm_up, scratch)
            also = self._measure(case.also, case.warm_up, scratch)
            result = Result(case.name, case.title, ours[0].timing, peers, also)
            if result.ours.flops and not self.results.matrix_rates:
                rates = self._measure(rate.SIDES, WARM_UP, scratch)
                self.results.matrix_rates = {side.name: side.timing.flops_a_second for side in rates}
        self.results.cases.append(result)
        for peer in result.fastest_peers():
            say(f"  Speed-up over {peer.label}: {result.shown_speed_up(peer)}")
        say(f"  This case took {time.perf_counter() - started:.0f} s.\n")

    def _measure(self, sides: Sequence[Side], warm_up: int, scratch: str) -> list[Measured]:
        """Those of the sides that ran to their end."""
        finished = []
        for side in sides:
            start = f"  {side.name} {side.settings}".ljust(58)
            if side.skip:
                say(f"{start}skipped: {side.skip}")
                continue
            try:
                timing = measure(side, warm_up, scratch)
            except SideError as error:
                say(f"{start}failed: {error}")
                self.failed = True
                continue
            say(f"{start}{seconds(timing) + ' s':28}peak {gibibytes(timing)} GiB")
            finished.append(Measured(side.name, side.settings, timing))
        return finished


def say(line: str) -> None:
    print(line, flush=True)
