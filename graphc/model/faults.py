"""Faults that hold back a graph's updates: the flag of `passes.guard`, and failed kernels."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from graphc.errors import Error
from graphc.ir.state import FAULT_FLAG
from graphc.runtime.array import Array, Spread
from graphc.runtime.context import Buffer, Context, Event
from graphc.runtime.host import bytes_of


class FaultWatch:
    """Raises a fault at the next call, read or save, and then lowers the flag."""

    def __init__(
        self,
        lock: threading.RLock,
        state: dict[str, tuple[Spread, list[Buffer]]],
        unbind: Callable[[], None],
    ) -> None:
        self._lock, self._state, self._unbind = lock, state, unbind
        # All the state's buffers share this list, so one failed update holds back the later ones.
        self.failed_updates: list[Error] = []
        self._messages: dict[int, dict[str, None]] = defaultdict(dict)
        self._signal: Buffer | None = None
        self._latest: Event | None = None  # of the last call that could have raised the flag
        self.clearings = 0

    @property
    def is_raised(self) -> bool:
        """Whether `check` would raise without waiting."""
        return bool(self.failed_updates or self._code())

    def learn(self, messages: Mapping[int, str]) -> None:
        for code, message in messages.items():
            self._messages[code][message] = None

    def signal(self, context: Context) -> Buffer:
        """Where a call on `context` is to copy the flag, for `check` to see."""
        if self._signal is None or self._signal.context is not context:
            self.check(wait=True)
            self._signal = context.allocate_signal()
        return self._signal

    def follow(self, verdict: Array, signalled: Event) -> Callable[[], None]:
        """Note a call that leaves the flag in `verdict`. Its results run the returned check."""
        self._latest = signalled
        return functools.partial(self._check_result, verdict, self.clearings)

    def check(self, wait: bool) -> None:
        """Raise the fault of an earlier call. Without `wait`, only one that has happened by now."""
        if self.failed_updates:
            self._raise_failed_update()
        if self._latest is None or self._signal is None:
            return
        if wait:
            self._latest.wait()
        if code := self._code():
            self._clear()
            raise self._error(code)
        if wait:
            self._latest = None

    def _code(self) -> int:
        return 0 if self._signal is None else int(bytes_of(self._signal).view(np.int32)[0])

    def _raise_failed_update(self) -> None:
        for context in {each for spread, _ in self._state.values() for each in spread.contexts}:
            context.sync()
        failure = self.failed_updates.pop()
        raise Error(f"{failure}. That call's updates are incomplete, and no later one was applied.")

    def _check_result(self, verdict: Array, clearings: int) -> None:
        if code := int(verdict):
            with self._lock:
                if clearings == self.clearings:
                    self._clear()
            raise self._error(code)

    def _clear(self) -> None:
        if self._latest is not None:
            self._latest.wait()
        self._state.pop(FAULT_FLAG, None)
        self._unbind()
        self._signal = self._latest = None
        self.clearings += 1

    def _error(self, code: int) -> Error:
        places = "\nor ".join(self._messages[code])
        return Error(f"{places}. No update has been applied from that call on.")
