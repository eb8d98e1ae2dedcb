"""Noting when a stream gets to a point, on contexts that live in host memory."""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeAlias

from graphc.artifact import MAIN_STREAM
from graphc.runtime.context import Closing, Context
from graphc.runtime.host import HostContext

_MOST_SECONDS_HELD = 0.2  # a caller whose queue is full is waiting for the worker

Stamp: TypeAlias = Callable[[], float]  # as by `time.perf_counter`, once the stream has passed it


class Clock(Closing):
    @abstractmethod
    def holding(self) -> AbstractContextManager[None]:
        """Hold back what the block enqueues until it ends, so that no time includes the host's.

        It ends the life of earlier stamps.
        """

    @abstractmethod
    def stamp(self, stream: int) -> Stamp: ...

    def close(self) -> None:
        pass


class WorkerClock(Clock):
    def __init__(self, context: HostContext) -> None:
        self._context = context

    @contextmanager
    def holding(self) -> Iterator[None]:
        released = threading.Event()
        self._context.enqueue(lambda: released.wait(_MOST_SECONDS_HELD), MAIN_STREAM)
        try:
            yield
        finally:
            released.set()

    def stamp(self, stream: int) -> Stamp:
        noted: list[float] = []
        self._context.enqueue(lambda: noted.append(time.perf_counter()), stream)
        return lambda: noted[0]


class WaitingClock(Clock):
    """A clock that waits at each stamp, since streams on one thread would count others' work."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def holding(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stamp(self, stream: int) -> Stamp:
        self._context.record(stream).wait()
        now = time.perf_counter()
        return lambda: now
