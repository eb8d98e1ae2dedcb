"""The static race check, which every plan passes before it is used."""

from __future__ import annotations

from collections import defaultdict

from graphc.schedule.plan import Plan, Span
from graphc.schedule.streams import Clocks


def find_race(plan: Plan) -> str | None:
    """Two steps that touch the same bytes, one of them writing, and that nothing orders."""
    clocks = Clocks()
    history: dict[int, list[tuple[Span, int, bool]]] = defaultdict(list)
    for number, step in enumerate(plan.steps):
        clocks.add(step.lane, step.waits)
        accesses = [
            *((span, False) for span in step.reads),
            *((span, True) for span in step.writes),
        ]
        for span, is_write in accesses:
            start, end, kept = span.offset, span.offset + span.nbytes, []
            for entry in history[span.region]:
                other, earlier, was_write = entry
                overlaps = other.offset < end and start < other.offset + other.nbytes
                if (
                    overlaps
                    and (is_write or was_write)
                    and earlier != number
                    and not clocks.precedes(earlier, number)
                ):
                    return f"steps #{earlier} and #{number} race on {plan.regions[span.region].key}"
                # Whatever must follow the old access now has to follow this write.
                if not (is_write and start <= other.offset and other.offset + other.nbytes <= end):
                    kept.append(entry)
            history[span.region] = [*kept, (span, number, is_write)]
    return None
