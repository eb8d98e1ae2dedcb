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


class State(Protocol):
    """What threads use in turn, for as long as a call takes."""

    lock: threading.RLock

    def abandon(self) -> None:
        """Called in the child, if the fork has not got the lock."""


_states: set[weakref.ref[State]] = set()
_brief_locks: list[threading.RLock] = []


def guard(state: State) -> None:
    _states.add(weakref.ref(state, _states.discard))


def brief_lock() -> threading.RLock:
    """For a module's globals. Its holder must not wait for a state or a worker."""
    _brief_locks.append(lock := threading.RLock())
    return lock


class _Fork(threading.local):
    def prepare(self) -> None:
        self._held, self._missed = ExitStack(), list[State]()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for state in filter(None, (each() for each in _states.copy())):
            if state.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                self._held.callback(state.lock.release)
            else:
                self._missed.append(state)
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
        for state in self._missed:
            state.abandon()
        self.resume()


_fork = _Fork()
os.register_at_fork(
    before=_fork.prepare, after_in_parent=_fork.resume, after_in_child=_fork.resume_in_child
)
