"""The emulator's streams, which run in a seeded random order that only their waits constrain."""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Callable

from graphc.runtime.context import Event
from graphc.runtime.host import wait_quietly

_MOST_PENDING = 64  # in one stream

order = random.Random(0)
_lock = threading.RLock()
_waiting: dict[Stream, None] = {}  # the streams that have something pending


class Stream:
    """Work is put off until somebody waits for it, so that all that could overtake it may."""

    def __init__(self) -> None:
        self.pending: deque[Callable[[], object] | Event] = deque()
        self.finished = 0

    def append(self, work_or_awaited: Callable[[], object] | Event) -> None:
        with _lock:
            self.pending.append(work_or_awaited)
            _waiting[self] = None
        if len(self.pending) > _MOST_PENDING:
            self.mark().wait()

    def mark(self) -> Mark:
        with _lock:
            return Mark(self, self.finished + len(self.pending))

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
        """Each look lets a little time pass, so that polling ends."""
        with _lock:
            return self.has_passed or (_advance_any() and self.has_passed)

    def wait(self) -> None:
        while True:
            with _lock:
                if self.has_passed:
                    return
                obstacle = None if _advance_any() else self.stream.obstacle
                while isinstance(obstacle, Mark):
                    obstacle = obstacle.stream.obstacle
            if obstacle is not None:  # of another kind of context, which may need our lock
                wait_quietly(obstacle)


def _advance_any() -> bool:
    ready = [stream for stream in _waiting if stream.obstacle is None]
    if ready:
        order.choice(ready).advance()
    return bool(ready)
