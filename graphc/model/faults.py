"""Faults that hold back a graph's updates: the flag of `passes.guard`, and failed kernels."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from graphc.errors import Error
from graphc.ir.state import FAULT_FLAG
from graphc.runtime.array import Array
from graphc.runtime.context import Buffer, Context, Event
from graphc.runtime.host import bytes_of


class _Watched(Protocol):
    """What a `FaultWatch` needs of its store."""

    lock: threading.RLock

    def sync(self) -> None: ...

    def drop(self, name: str) -> None: ...


class FaultWatch:
    """Raises a fault at the next call, read or save, and then lowers the flag."""

    def __init__(self, store: _Watched) -> None:
        self._store = store
        # All the state's buffers share this list, so one failed update holds back the later ones.
        self.failed_updates: list[Error] = []
        self._messages: dict[int, dict[str, None]] = defaultdict(dict)
        self._signal: Buffer | None = None
        self._wait: Callable[[], None] | None = None  # for the last call that can raise the flag
        self.clearings = 0

    @property
    def is_raised(self) -> bool:
        """Whether `check` would raise without waiting."""
        return bool(self.failed_updates or self._code())

    def learn(self, messages: Mapping[int, str]) -> None:
        for code, message in messages.items():
            self._messages[code][message] = None

    def signal(self, context: Context) -> Buffer:
        """Return the buffer to which a call on `context` copies the flag, for `check` to see."""
        if self._signal is None or self._signal.context is not context:
            self.check(wait=True)
            self._signal = context.allocate_visible()
        self._wait = self._store.sync  # in case the call is interrupted before `follow`
        return self._signal

    def follow(self, verdict: Array, signalled: Event) -> Callable[..., None]:
        """Note a call that leaves the flag in `verdict`. Its results run the returned check."""
        self._wait = signalled.wait
        return functools.partial(self._check_result, verdict, self.clearings)

    def check(self, wait: bool) -> None:
        """Raise the fault of an earlier call. Without `wait`, only one that has happened by now."""
        if self.failed_updates:
            self._raise_failed_update()
        if self._wait is None or self._signal is None:
            return
        if wait:
            self._wait()
        if code := self._code():
            self._clear()
            raise self._error(code)
        if wait:
            self._wait = None

    def _code(self) -> int:
        return 0 if self._signal is None else int(bytes_of(self._signal).view(np.int32)[0])

    def _raise_failed_update(self) -> None:
        self._store.sync()
        failure = self.failed_updates.pop()
        raise Error(f"{failure}. That call's updates are incomplete, and no later one was applied.")

    def _check_result(self, verdict: Array, clearings: int, clear: bool = True) -> None:
        if code := int(verdict):
            with self._store.lock:
                if clear and clearings == self.clearings:
                    self._clear()
            raise self._error(code)

    def _clear(self) -> None:
        if self._wait is not None:
            self._wait()
        self._store.drop(FAULT_FLAG)
        self._signal = self._wait = None
        self.clearings += 1

    def _error(self, code: int) -> Error:
        places = "\nor ".join(self._messages[code])
        return Error(f"{places}. No update has been applied from that call on.")
