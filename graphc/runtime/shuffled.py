"""The emulator's streams, which run in a seeded random order that only their waits constrain."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from graphc.runtime import forks
from graphc.runtime.context import Event
from graphc.runtime.host import wait_quietly
from graphc.runtime.worker import Worker

_MOST_PENDING = 64  # in one stream
_TURN_SECONDS = 0.05  # for so long, and one kernel more, the streams run on after an interrupt

_T = TypeVar("_T")

order = random.Random(0)
_lock, _worker = forks.brief_lock(), Worker("emulator")
_waiting: dict[Stream, None] = {}  # the streams that have something pending


class Stream:
    """A stream that puts work off until it is awaited, so that all that could overtake it may."""

    def __init__(self) -> None:
        self.pending: deque[Callable[[], object] | Event] = deque()
        self.finished = 0

    def append(self, work_or_awaited: Callable[[], object] | Event) -> None:
        def add() -> None:
            self.pending.append(work_or_awaited)
            _waiting[self] = None

        _atomically(add)
        if len(self.pending) > _MOST_PENDING:
            self.mark().wait()

    def mark(self) -> Mark:
        if not self.pending:
            return Mark(self, 0)
        return Mark(self, _atomically(lambda: self.finished + len(self.pending)))

    @property
    def obstacle(self) -> Event | None:
        if not isinstance(head := self.pending[0], Event):
            return None
        return None if (head.has_passed if isinstance(head, Mark) else head.is_done()) else head

    def advance(self) -> None:
        if not isinstance(head := self.pending[0], Event):
            head()
        self.pending.popleft()
        self.finished += 1
        if not self.pending:
            del _waiting[self]


class Mark(Event):
    def __init__(self, stream: Stream, count: int) -> None:
        self.stream, self._count = stream, count

    @property
    def has_passed(self) -> bool:
        return self.stream.finished >= self._count

    def is_done(self) -> bool:
        """Return whether the mark has passed. Each look runs a little, so that polling ends."""
        return self.has_passed or (_atomically(_advance_any) and self.has_passed)

    def wait(self) -> None:
        while not self.has_passed:
            if obstacle := _atomically(self._approach):  # it may need our lock
                wait_quietly(obstacle)

    def _approach(self) -> Event | None:
        """Run the streams for a turn. Returns the other device's event that stops them, if any."""
        end = time.monotonic() + _TURN_SECONDS
        while not self.has_passed and time.monotonic() < end:
            if not _advance_any():
                obstacle = self.stream.obstacle
                while isinstance(obstacle, Mark):
                    obstacle = obstacle.stream.obstacle
                return obstacle
        return None


def _atomically(work: Callable[[], _T]) -> _T:
    """Do work beyond an interrupt's reach: a kernel would run again, and update twice."""

    def locked() -> _T:
        with _lock:
            return work()

    return _worker.shielded(locked)


def _advance_any() -> bool:
    ready = [stream for stream in _waiting if stream.obstacle is None]
    if ready:
        order.choice(ready).advance()
    return bool(ready)
