"""A thread that does work in the order that it was given."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from graphc.runtime.context import Event

_MOST_PENDING = 256  # a caller who is this far ahead waits, which bounds the memory in flight


class Worker:
    """The thread lives only while there is work, so exiting and forking find nothing to stop."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pending: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._submitted = self.finished = 0
        os.register_at_fork(
            before=lambda: self.mark().wait(),
            after_in_child=lambda: setattr(self, "_changed", threading.Condition()),
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def submit(self, work: Callable[[], object]) -> None:
        """`work` must not raise."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending) < _MOST_PENDING)
            self._pending.append(work)
            self._submitted += 1
            if len(self._pending) > 1:
                return
        try:
            threading.Thread(target=self._run, name=f"graphc {self._name}").start()
        except RuntimeError:  # an interpreter that is shutting down starts no threads
            self._run()

    def mark(self) -> Mark:
        """The point after all the work so far."""
        return Mark(self, self._submitted)

    def wait_until(self, finished: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.finished >= finished)

    def _run(self) -> None:
        while True:
            self._pending[0]()
            with self._changed:
                self._pending.popleft()
                self.finished += 1
                self._changed.notify_all()
                if not self._pending:
                    return


class Mark(Event):
    __slots__ = ("_count", "worker")

    def __init__(self, worker: Worker, count: int) -> None:
        self.worker, self._count = worker, count

    def is_done(self) -> bool:
        return self.worker.finished >= self._count

    def wait(self) -> None:
        if not self.is_done():
            self.worker.wait_until(self._count)
