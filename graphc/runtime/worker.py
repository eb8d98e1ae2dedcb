"""A thread that does work in the order that it was given.

Python interrupts the main thread alone. So work that is handed over is done whole, and handing it
over is one `append`. Nothing here holds a lock that an interrupt could leave held.
"""

from __future__ import annotations

import _thread
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from graphc.runtime.context import Event
from graphc.runtime.stopping import stop_loops

_MOST_PENDING = 256  # a caller who is this far ahead waits, which bounds the memory in flight
_LINGER_SECONDS = 0.02  # for more work, since a thread takes longer to start than to wake

_T = TypeVar("_T")
_workers: set[weakref.ref[Worker]] = set()


class Future(Event, Generic[_T]):
    """A piece of work that was submitted. As an event, it is the point after that work."""

    __slots__ = ("_error", "_result", "_waiters", "_work", "worker")

    def __init__(self, worker: Worker | None, work: Callable[[], _T] | None) -> None:
        self.worker, self._work = worker, work
        self._error: BaseException | None = None
        self._waiters: list[SimpleQueue[None]] = []

    def is_done(self) -> bool:
        if self._work is not None and self.worker is not None:
            self.worker.wake()  # which `submit` may have been interrupted before
        return self._work is None

    def wait(self) -> None:
        if self._work is not None:
            bell: SimpleQueue[None] = SimpleQueue()
            self._waiters.append(bell)
            try:
                if not self.is_done():
                    bell.get()
            except BaseException:
                stop_loops()
                raise

    def result(self) -> _T:
        """Return what the work has returned, or raise what it has raised. Ask only once."""
        self.wait()
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # its traceback refers to this task

    def run(self) -> None:
        try:
            if self._work is not None:
                self._result = self._work()
        except BaseException as error:
            self._error = error
        self._work = None
        for bell in self._waiters:
            bell.put(None)


_FINISHED = Future[None](None, None)


class Worker:
    """A queue of work, whose thread lives only while there is some: exiting has none to stop."""

    def __init__(self, name: str, most_pending: int = _MOST_PENDING) -> None:
        self._name, self._most_pending = name, most_pending
        self._pending: deque[Future[Any]] = deque()  # the first is being done
        self.forget_thread()
        _workers.add(weakref.ref(self, _workers.discard))

    @staticmethod
    def all() -> list[Worker]:
        return [worker for each in _workers.copy() if (worker := each())]

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        if len(self._pending) >= self._most_pending:
            with suppress(IndexError):  # it has caught up meanwhile
                self._pending[-self._most_pending].wait()
        self._pending.append(future := Future(self, work))
        self.wake()
        return future

    def shielded(self, work: Callable[[], _T]) -> _T:
        """Return what `work` returns. An interrupt ends the wait for it, and the work goes on."""
        if threading.get_ident() != threading.main_thread().ident:
            return work()
        return self.submit(work).result()

    def mark(self) -> Future[Any]:
        """Return an event that follows all the work so far."""
        try:
            return self._pending[-1]
        except IndexError:
            return _FINISHED

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)
        if not self._running.locked() and not _start_thread(self._run, f"graphc {self._name}"):
            self._run()

    def forget_thread(self) -> None:
        """Note that no thread is running, as in a forked process."""
        self._running, self._bell = threading.Lock(), SimpleQueue[None]()

    def _run(self) -> None:
        while self._pending and self._running.acquire(blocking=False):
            with suppress(Empty):
                while True:
                    while self._pending:
                        self._pending[0].run()
                        self._pending.popleft()
                    self._bell.get(timeout=_LINGER_SECONDS)
            self._running.release()


def is_worker_thread() -> bool:
    return isinstance(threading.current_thread(), _Thread)


class _Thread(threading.Thread):
    """A worker's thread."""


def _start_thread(run: Callable[[], None], name: str) -> bool:
    """Start a thread, and return whether it did: an interpreter that is exiting starts none.

    An interrupt in `Thread.start` can leave the new thread blocked for good, so a bare thread,
    which takes one instruction to start, calls it.
    """
    has_started = SimpleQueue[bool]()

    def start() -> None:
        try:
            _Thread(target=run, name=name, daemon=False).start()
        except RuntimeError:
            has_started.put(False)
        else:
            has_started.put(True)

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError:
        return False
    return has_started.get()
