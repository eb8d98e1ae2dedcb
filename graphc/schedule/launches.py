"""Putting small, independent fusions side by side, so that they share one launch."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from graphc.kernels.source import arguments_of
from graphc.schedule.cost import Target
from graphc.schedule.tasks import Task

_LOOK_BACK = 8  # launches. Moving a fusion further would keep its results alive for long.
_LOOK_AHEAD = 4  # launches, during which a later one's weights may already be loading
_MOST_BODIES = 16
_MOST_ARGUMENTS = 256  # of the 512 pointers that a launch can take
_SMALL_TILES = 8  # for each multiprocessor. A larger fusion gains nothing by sharing a launch.
_OVERSUBSCRIPTION = 1.5


def share_launches(tasks: Sequence[Task], targets: Sequence[Target]) -> list[Task]:
    """Fold small tasks into earlier ones, and return all in an order that their waits allow."""
    shared: list[Task] = []
    position: dict[Task, int] = {}
    recent: dict[int, deque[Task | None]] = defaultdict(lambda: deque(maxlen=_LOOK_BACK))
    for task in tasks:
        target = targets[task.context]
        is_small = 0 < task.tiles <= _SMALL_TILES * target.card.multiprocessors
        is_small &= all(body.config.shares_launches for body in task.bodies)
        earlier = sorted({position[each] for each in task.after})
        task.after = [shared[each] for each in earlier]
        ready = max(earlier, default=-1)
        candidates = filter(None, recent[task.context] if is_small else ())
        host = next(
            (x for x in candidates if position[x] > ready and _admits(x, task, target)), None
        )
        if host is None:
            position[task] = len(shared)
            shared.append(task)
            if not task.is_transfer:
                recent[task.context].append(task if is_small else None)
        else:
            position[task] = position[host]
            host.bodies += task.bodies
            host.reads += task.reads
            host.writes += task.writes
            host.after += [each for each in task.after if each not in host.after]
            host.seconds += task.seconds - target.speed.launch
    for number, task in enumerate(shared):
        later = (body for x in shared[number + 1 : number + 1 + _LOOK_AHEAD] for body in x.bodies)
        task.triggers_early = any(body.config.prefetches for body in later)
    return shared


def _admits(host: Task, task: Task, target: Target) -> bool:
    # All the blocks get the registers of the hungriest fusion, and then few of them fit at once.
    limits = (body.config.resident_blocks for body in host.bodies + task.bodies)
    resident = min(filter(None, limits), default=_SMALL_TILES) * target.card.multiprocessors
    if host.tiles + task.tiles > _OVERSUBSCRIPTION * resident:
        return False
    # Neither may come to wait for another context on the other's account.
    transfers = [{each for each in x.after if each.is_transfer} for x in (host, task)]
    return (
        transfers[0] == transfers[1]
        and host.bodies[0].config.threads == task.bodies[0].config.threads
        and len(host.bodies) < _MOST_BODIES
        and len(arguments_of(host.bodies + task.bodies)) <= _MOST_ARGUMENTS
    )
