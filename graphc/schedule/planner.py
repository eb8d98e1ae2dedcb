"""Scheduling: of the placements that fit in memory, the one predicted to be fastest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from graphc.errors import Error, byte_count
from graphc.fusion.fuser import FusedGraph
from graphc.schedule.assemble import assemble
from graphc.schedule.cost import Target
from graphc.schedule.place import only_on, place
from graphc.schedule.plan import Plan
from graphc.schedule.races import find_race
from graphc.spmd.partition import Optimized

_WORTH_SPREADING = 0.9  # of the time on one context: the model is rough, and spreading has risks
_ATTEMPTS = 8


class DoesNotFit(Error):
    """No placement fits the contexts' memory."""


def schedule(
    optimized: Optimized, fused: FusedGraph, targets: Sequence[Target], first_number: int = 0
) -> Plan:
    """Place the fusions and assemble their plan. Its kernels' names count from `first_number`."""
    assembled = functools.partial(assemble, optimized, fused, targets, first_number)
    plan = _spread(assembled, fused, targets)
    if len(targets) > 1:
        fastest = max(range(len(targets)), key=lambda each: targets[each].speed.multiply_adds)
        together = assembled(place(fused, targets, only_on(fastest, len(targets))))
        is_worth_it = plan.predicted_seconds < _WORTH_SPREADING * together.predicted_seconds
        if not any(_excess(together)) and (any(_excess(plan)) or not is_worth_it):
            plan = together
    if any(excess := _excess(plan)):
        raise _too_large(plan, excess.index(max(excess)))
    race = find_race(plan)
    assert race is None, race
    return plan


def _spread(assembled: Callable[..., Plan], fused: FusedGraph, targets: Sequence[Target]) -> Plan:
    """Use all the contexts. Placement only estimates memory, so one that overflows gets less."""
    budgets = [math.inf if each.memory_limit is None else each.memory_limit for each in targets]
    attempts: list[Plan] = []
    for _ in range(_ATTEMPTS if len(targets) > 1 else 1):
        placement = place(fused, targets, budgets)
        for overlaps in (True, False):  # streams that overlap cannot share memory
            attempts.append(assembled(placement, overlaps))
            if not any(excess := _excess(attempts[-1])):
                return attempts[-1]
        for context, nbytes in enumerate(excess):
            if nbytes:
                budgets[context] = (
                    min(budgets[context], placement.estimated_bytes[context]) - nbytes / 2
                )
    return min(attempts, key=lambda plan: max(_excess(plan)))


def _excess(plan: Plan) -> list[int]:
    return [
        0 if target.memory_limit is None else max(plan.nbytes(number) - target.memory_limit, 0)
        for number, target in enumerate(plan.targets)
    ]


def _too_large(plan: Plan, context: int) -> Error:
    target = plan.targets[context]
    needed, limit = byte_count(plan.nbytes(context)), byte_count(target.memory_limit or 0)
    spread = f"even spread over {len(plan.targets)} contexts, " if len(plan.targets) > 1 else ""
    buffers = "".join(f"\n  {line}" for line in plan.largest_buffers(context))
    return DoesNotFit(
        f"{spread}the program needs {needed} on {target.name}, whose memory limit is {limit}."
        f" Its largest buffers are:{buffers}"
    )
