"""Dealing tasks out to streams, and finding the fewest waits that order them."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphc.artifact import MAIN_STREAM, STREAM_COUNT, TRANSFER_STREAM, Queue
from graphc.schedule.cost import Target
from graphc.schedule.tasks import Task

_SIDE_STREAMS = range(2, STREAM_COUNT)
_FILLING_TILES = 4  # for each multiprocessor. Nothing is gained by overlapping a larger kernel.
_LEAST_GAIN = 2  # launches' worth of time, for which a kernel goes to another stream


class VectorClocks:
    """Which steps are known to have finished before which: a vector clock for each step."""

    def __init__(self) -> None:
        self._queues: list[Queue] = []
        self._clocks: list[dict[Queue, int]] = []
        self._latest: dict[Queue, int] = {}

    def add(self, queue: Queue, after: Iterable[int]) -> tuple[int, ...]:
        """Append a step. Returns those of `after` that its stream and the others do not imply."""
        clock = dict(self._clocks[self._latest[queue]]) if queue in self._latest else {}
        waits = []
        for step in sorted(after, reverse=True):
            if clock.get(self._queues[step], -1) < step:
                waits.append(step)
                for other, seen in self._clocks[step].items():
                    clock[other] = max(clock.get(other, -1), seen)
        clock[queue] = self._latest[queue] = len(self._queues)
        self._queues.append(queue)
        self._clocks.append(clock)
        return tuple(reversed(waits))

    def precedes(self, early: int, late: int) -> bool:
        return early != late and self._clocks[late].get(self._queues[early], -1) >= early

    def compared(self, groups: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Return two tables of steps, with a row for each queue and a column for each group.

        One has the group's last step, and the other the last that precedes the group's first.
        """
        queues = {queue: n for n, queue in enumerate({self._queues[x] for y in groups for x in y})}
        last, known = np.full((2, len(queues), len(groups)), -1, np.int32)
        for number, steps in enumerate(groups):
            clock = self._clocks[first := steps[0]]
            known[:, number] = [min(clock.get(queue, -1), first - 1) for queue in queues]
            for step in sorted(steps):
                last[queues[self._queues[step]], number] = step
        return last, known


@dataclass(frozen=True)
class Slot:
    """A task's place in the timeline. A slot without one opens or closes a context's call."""

    task: Task | None
    queue: Queue
    waits: tuple[int, ...]


class Timeline:
    """The tasks on their streams. A context's first and last slot enclose all use of its memory."""

    def __init__(
        self, tasks: Sequence[Task], targets: Sequence[Target], used: Sequence[int], overlaps: bool
    ) -> None:
        self.slots: list[Slot] = []
        self.clocks = VectorClocks()
        self._targets, self._overlaps = targets, overlaps
        self._finish: dict[Task, float] = {}
        self._free_at: dict[Queue, float] = defaultdict(float)
        self._busy_until: dict[int, float] = defaultdict(float)
        numbers: dict[Task, int] = {}
        users = {context: [self._append(None, Queue(context, MAIN_STREAM), [])] for context in used}
        # Kernels on one stream make one submission between two exchanges.
        self._has_side_streams = overlaps and not any(task.exchanges for task in tasks)
        following, last_kernel = dict(itertools.pairwise(tasks)), list[Task]()
        for task in self._in_order(tasks, by_readiness=len(used) > 1):
            touched = {each.context for each in task.reads + task.writes}
            # An exchange that ran ahead of its place could reuse none of the kernels' memory.
            earlier = task.after + (last_kernel if task.exchanges else [])
            after = [*map(numbers.__getitem__, earlier), *(users[each][0] for each in touched)]
            is_awaited = bool(task.exchanges) and _awaits(following.get(task), task)
            numbers[task] = self._append(task, self._simulate(task, earlier, is_awaited), after)
            last_kernel = last_kernel if task.is_transfer else [task]
            for context in touched:
                users[context].append(numbers[task])
        for context in used:
            self._append(None, Queue(context, MAIN_STREAM), users[context])
        enqueueing = sum(2 * targets[context].speed.handoff for context in used[1:])
        self.seconds = max(self._finish.values(), default=0) + enqueueing

    def _append(self, task: Task | None, queue: Queue, after: Iterable[int]) -> int:
        self.slots.append(Slot(task, queue, self.clocks.add(queue, after)))
        return len(self.slots) - 1

    def _ready(self, earlier: Iterable[Task]) -> float:
        return max((self._finish[each] for each in earlier), default=0)

    def _in_order(self, tasks: Sequence[Task], by_readiness: bool) -> Iterator[Task]:
        """Yield the tasks in order. `by_readiness` lets them pass one that awaits a transfer."""
        waiting = {task: len(task.after) for task in tasks}
        followers = defaultdict(list)
        for number, task in enumerate(tasks):
            for each in task.after:
                followers[each].append(number)
        heap = [(0.0, number) for number, task in enumerate(tasks) if not task.after]
        while heap:
            yield (task := tasks[heapq.heappop(heap)[1]])
            for number in followers[task]:
                waiting[tasks[number]] -= 1
                if not waiting[tasks[number]]:
                    heapq.heappush(heap, (self._ready(tasks[number].after) * by_readiness, number))

    def _simulate(self, task: Task, earlier: Iterable[Task], is_awaited: bool) -> Queue:
        """Choose the task's stream, and advance the predicted times."""
        target, ready = self._targets[task.context], self._ready(earlier)
        is_aside = task.is_transfer and self._overlaps and not is_awaited
        queue = Queue(task.context, TRANSFER_STREAM if is_aside else MAIN_STREAM)
        share = min(task.tiles / (_FILLING_TILES * target.card.multiprocessors), 1)

        def start(queue: Queue) -> float:
            return max(ready, self._free_at[queue])

        # On one stream, grid-wide kernels cannot hold multiprocessors that another is waiting for.
        is_grid_wide = any(body.config.is_grid_wide for body in task.bodies)
        if self._has_side_streams and 0 < share < 1 and not is_grid_wide:
            # Among equals, the stream that was busy longest: it is the one that feeds this task.
            sides = (Queue(task.context, stream) for stream in _SIDE_STREAMS)
            side = min(sides, key=lambda each: (start(each), -self._free_at[each]))
            if start(side) + _LEAST_GAIN * target.speed.launch <= start(queue):
                queue = side
        finish = start(queue) + task.seconds
        if not task.is_transfer:  # streams share the context's arithmetic
            working = task.seconds - target.speed.launch
            self._busy_until[task.context] = (
                max(self._busy_until[task.context], start(queue)) + working
            )
            finish = max(finish, self._busy_until[task.context])
        self._finish[task] = self._free_at[queue] = finish
        return queue


def _awaits(following: Task | None, exchange: Task) -> bool:
    """Whether the very next kernel needs an exchange, so that none could run beside it."""
    return following is None or (not following.is_transfer and exchange in following.after)
