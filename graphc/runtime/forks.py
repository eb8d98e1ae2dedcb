"""Forking at a moment when no other thread is in the runtime.

The child has only the thread that forked. Whatever another was doing stays half done there, and
its locks stay held. So a fork waits for the other threads' calls, and for the work in flight.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from contextlib import ExitStack
from typing import Protocol

from graphc.runtime.worker import Worker, is_worker_thread

_PATIENCE_SECONDS = 5.0  # a call may be waiting for the thread that forks


class Lockable(Protocol):
    """State that threads use in turn, for as long as a call takes."""

    lock: threading.RLock

    def abandon(self) -> None:
        """Give the state up, in the child of a fork that has not got the lock."""


_guarded: set[weakref.ref[Lockable]] = set()
_brief_locks: list[threading.RLock] = []


def guard(lockable: Lockable) -> None:
    _guarded.add(weakref.ref(lockable, _guarded.discard))


def brief_lock() -> threading.RLock:
    """Return a lock for a module's globals. Its holder must not wait for state or a worker."""
    _brief_locks.append(lock := threading.RLock())
    return lock


class _Fork(threading.local):
    def prepare(self) -> None:
        self._held, self._missed = ExitStack(), list[Lockable]()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for lockable in filter(None, (each() for each in _guarded.copy())):
            if lockable.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                self._held.callback(lockable.lock.release)
            else:
                self._missed.append(lockable)
        # The second round is for the work that the first has enqueued.
        for worker in [] if is_worker_thread() else 2 * Worker.all():
            worker.mark().wait()
        for lock in _brief_locks:
            self._held.enter_context(lock)

    def resume(self) -> None:
        self._held.close()
        self._missed.clear()

    def resume_in_child(self) -> None:
        for worker in Worker.all():
            worker.forget_thread()
        for lockable in self._missed:
            lockable.abandon()
        self.resume()


_fork = _Fork()
os.register_at_fork(
    before=_fork.prepare, after_in_parent=_fork.resume, after_in_child=_fork.resume_in_child
)
