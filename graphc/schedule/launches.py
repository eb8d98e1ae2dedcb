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


def share_launches(
    tasks: Sequence[Task], targets: Sequence[Target], is_serial: bool = False
) -> list[Task]:
    """Fold small tasks into earlier ones, and return all in an order that their waits allow.

    If they run on one stream (`is_serial`), a tiny task also shares a launch with a large one.
    """
    shared: list[Task] = []
    position: dict[Task, int] = {}
    recent: dict[int, deque[Task | None]] = defaultdict(lambda: deque(maxlen=_LOOK_BACK))
    for task in tasks:
        target = targets[task.context]
        may_share = is_serial or task.tiles <= _SMALL_TILES * target.card.multiprocessors
        may_share &= task.tiles > 0 and all(body.config.shares_launches for body in task.bodies)
        earlier = sorted({position[each] for each in task.after})
        task.after = [shared[each] for each in earlier]
        ready = max(earlier, default=-1)
        hosts = (x for x in recent[task.context] if may_share and x and position[x] > ready)
        host = next((x for x in hosts if _admits(x, task, target, is_serial)), None)
        if host is None:
            position[task] = len(shared)
            shared.append(task)
            if not task.is_transfer:
                recent[task.context].append(task if may_share else None)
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


def _admits(host: Task, task: Task, target: Target, is_serial: bool) -> bool:
    # All the blocks get the registers of the hungriest fusion, and then few of them fit at once.
    limits = (body.config.resident_blocks for body in host.bodies + task.bodies)
    resident = min(filter(None, limits), default=_SMALL_TILES) * target.card.multiprocessors
    is_crowded = host.tiles + task.tiles > _OVERSUBSCRIPTION * resident
    if is_crowded and not (is_serial and (_is_tiny(host) or _is_tiny(task))):
        return False
    # Neither may come to wait for another context on the other's account.
    transfers = [{each for each in x.after if each.is_transfer} for x in (host, task)]
    return (
        transfers[0] == transfers[1]
        and host.bodies[0].config.threads == task.bodies[0].config.threads
        and len(host.bodies) < _MOST_BODIES
        and len(arguments_of(host.bodies + task.bodies)) <= _MOST_ARGUMENTS
    )


def _is_tiny(task: Task) -> bool:
    """Whether each fusion has at most an element for each thread of a block, and few registers."""
    return all(
        not body.config.resident_blocks and body.fusion.group.elements <= body.config.threads
        for body in task.bodies
    )
