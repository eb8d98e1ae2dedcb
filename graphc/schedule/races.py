"""The static race check, which every plan passes before it is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from graphc.schedule.plan import Plan, Step
from graphc.schedule.streams import Clocks


class Accesses:
    """Which steps have touched which bytes."""

    def __init__(self) -> None:
        self._history: dict[int, list[tuple[int, int, int, bool]]] = defaultdict(list)

    def conflicts(self, step: Step) -> set[int]:
        """The steps so far that touch some of its bytes, with one of the two writing them."""
        return {
            earlier
            for region, start, end, is_write in _accesses_of(step)
            for other_start, other_end, earlier, was_write in self._history[region]
            if other_start < end and start < other_end and (is_write or was_write)
        }

    def add(self, number: int, step: Step) -> None:
        for region, start, end, is_write in _accesses_of(step):
            history = self._history[region]
            if is_write:  # whatever must follow an access within it now has to follow this write
                history[:] = [x for x in history if x[0] < start or end < x[1]]
            history.append((start, end, number, is_write))


def find_race(plan: Plan) -> str | None:
    """Two steps that touch the same bytes, one of them writing, and that nothing orders."""
    clocks, accesses = Clocks(), Accesses()
    for number, step in enumerate(plan.steps):
        clocks.add(step.lane, step.waits)
        for earlier in sorted(accesses.conflicts(step)):
            if not clocks.precedes(earlier, number):
                return f"steps #{earlier} and #{number} race"
        accesses.add(number, step)
    return None


def _accesses_of(step: Step) -> Iterator[tuple[int, int, int, bool]]:
    for spans, is_write in ((step.reads, False), (step.writes, True)):
        yield from ((span.region, span.offset, span.end, is_write) for span in spans)
