"""The static race check, which every plan passes before it is used, and the waits that pass it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from graphc.artifact import Exchange, Schedule, Step
from graphc.schedule.streams import VectorClocks

# Messages are matched by their order, so each exchange counts as a write to this region.
_LINK = -1


class _ByteRun(NamedTuple):
    """Bytes from `start` up to the next run's, with their last write and the reads since."""

    start: int
    writes: tuple[int, ...]
    reads: list[int]


class Accesses:
    """Which steps have touched which bytes. A write stands for all the accesses before it."""

    def __init__(self) -> None:
        self._runs: dict[int, list[_ByteRun]] = defaultdict(lambda: [_ByteRun(0, (), [])])

    def conflicts(self, step: Step) -> set[int]:
        """Return the earlier steps that share bytes with `step`, where one of the two writes."""
        found: set[int] = set()
        for region, start, end, is_write in _accesses_of(step):
            for run in self._runs[region][self._cut(region, start) : self._cut(region, end)]:
                found.update(run.writes, run.reads if is_write else ())
        return found

    def add(self, number: int, step: Step) -> None:
        for region, start, end, is_write in _accesses_of(step):
            runs, span = self._runs[region], slice(self._cut(region, start), self._cut(region, end))
            if not is_write:
                for run in runs[span]:
                    run.reads.append(number)
            elif start < end:
                runs[span] = [_ByteRun(start, (number,), [])]

    def _cut(self, region: int, offset: int) -> int:
        """Return the position of the run that starts at `offset`, making one if there is none."""
        runs = self._runs[region]
        position = bisect.bisect_right(runs, offset, key=lambda run: run.start)
        if (run := runs[position - 1]).start == offset:
            return position - 1
        runs.insert(position, _ByteRun(offset, run.writes, list(run.reads)))
        return position


def find_race(plan: Schedule) -> str | None:
    """Name two unordered steps that touch the same bytes, one of them writing, if there are any."""
    clocks, accesses = VectorClocks(), Accesses()
    for number, step in enumerate(plan.steps):
        clocks.add(step.queue, step.waits)
        for earlier in sorted(accesses.conflicts(step)):
            if not clocks.precedes(earlier, number):
                return f"steps #{earlier} and #{number} race"
        accesses.add(number, step)
    return None


def with_waits(steps: Iterable[Step]) -> Iterator[Step]:
    """Give each step the fewest waits that order it behind all that share its memory."""
    clocks, accesses = VectorClocks(), Accesses()
    for number, step in enumerate(steps):
        waits = clocks.add(step.queue, accesses.conflicts(step))
        accesses.add(number, step)
        yield replace(step, waits=waits)


def _accesses_of(step: Step) -> Iterator[tuple[int, int, int, bool]]:
    for spans, is_write in ((step.reads, False), (step.writes, True)):
        yield from ((span.region, span.offset, span.end, is_write) for span in spans)
    if isinstance(step, Exchange):
        yield _LINK, 0, 1, True
