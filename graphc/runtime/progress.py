"""A status line on the terminal for work that takes more than a moment, such as compiling."""

from __future__ import annotations

import _thread
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_QUIET_SECONDS = 2.0
_SECONDS_A_FRAME = 0.2
_ERASE_LINE = "\r\x1b[K"

other_displays = weakref.WeakSet[object]()  # while there is one, the terminal is left to it


class _StatusLine:
    """The line of one wait. Its thread ends with `running`, which no interrupt can leave held."""

    def __init__(self, activity: str) -> None:
        self.activity, self.running = activity, threading.Lock()
        self._started, self._writing, self._is_drawn = time.monotonic(), threading.Lock(), False

    def watch(self) -> None:
        while self.running.locked():
            seconds = time.monotonic() - self._started
            with self._writing:
                if seconds >= _QUIET_SECONDS and self.running.locked():
                    self._is_drawn = True
                    _write(f"graphc: {self.activity}... {seconds:.0f} s")
            time.sleep(_SECONDS_A_FRAME)
        self.erase()

    def erase(self) -> None:
        with self._writing:
            if self._is_drawn:
                _write("")
                self._is_drawn = False


_latest = _StatusLine("")


def shown_as(activity: str) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Decorate a function whose long calls show `activity`. Nested ones share the line."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            return _shown(activity, lambda: function(*args, **kwargs))

        return call

    return decorate


def report(activity: str) -> None:
    """Say more exactly what the present wait is for. Any thread may."""
    _latest.activity = activity


def _shown(activity: str, work: Callable[[], _T]) -> _T:
    global _latest
    if other_displays or threading.current_thread() is not threading.main_thread():
        return work()
    if (line := _latest).running.locked():
        outer, line.activity = line.activity, activity
        try:
            return work()
        finally:
            line.activity = outer
    if not _is_terminal():
        return work()
    line = _latest = _StatusLine(activity)
    try:
        with line.running:
            with suppress(RuntimeError):  # an interpreter that is exiting starts no thread
                _thread.start_new_thread(line.watch, ())
            return work()
    finally:
        line.erase()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, or closed
        return False


def _write(text: str) -> None:
    with suppress(OSError, ValueError):  # the work outlives its terminal
        print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)
