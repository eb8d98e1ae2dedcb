"""Progress on standard error: a bar on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import math
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from graphc.runtime import progress
from graphc.runtime.context import Closing

_SECONDS_A_FRAME = 0.2
_SECONDS_BETWEEN_LINES = 1, 30  # at least, and at most
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINE = _BAR.replace("|{bar}|", ",")


def inert(text: object) -> str:
    """Escape control characters, so that no name from a file can command the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))


class Display(Closing):
    """A progress display. Its time left comes from the steps alone, not from `busy_with`."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown, self._is_terminal = is_shown, is_shown and sys.stderr.isatty()
        self._activity: tuple[str, float] | None = None
        self._title = self._remark = ""
        self._first = self._done = self._total = 0
        self._started = self._printed_at = time.monotonic()
        self._seconds, self._milestone_at = 0.0, -math.inf
        self._lock, self._is_closed = threading.RLock(), threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)
        self._clock.start()
        progress.other_displays.add(self)

    @contextmanager
    def busy_with(self, activity: str) -> Iterator[None]:
        """Show an activity, such as compiling, during the block. A long one stays on the screen."""
        self._activity = activity, (started := time.monotonic())
        try:
            yield
        finally:
            self._activity = None
            self._started += (seconds := time.monotonic() - started)
        if seconds >= 1:
            self.say(f"{activity} took {seconds:.1f} s")

    def begin(self, done: int, total: int) -> None:
        self._first, self._done, self._total, self._started = done, done, total, time.monotonic()

    def advance(self, title: str, done: int, remark: str, is_milestone: bool = False) -> None:
        with self._lock:
            self._title, self._done, self._remark = title, done, remark
            self._seconds = time.monotonic() - self._started
        is_due = time.monotonic() - self._milestone_at >= _SECONDS_BETWEEN_LINES[0]
        if is_milestone and (is_due or done >= self._total) and not self._is_terminal:
            self._milestone_at = time.monotonic()
            self.say(self._status())

    def say(self, text: str) -> None:
        self._write(f"{text}\n")

    def close(self) -> None:
        progress.other_displays.discard(self)
        self._is_closed.set()
        self._clock.join()
        if self._is_terminal:
            self._write(f"{self._status()}\n" if self._title else "")

    def _tick(self) -> None:
        announced = None
        while self._is_shown and not self._is_closed.wait(_SECONDS_A_FRAME):
            now, activity = time.monotonic(), self._activity
            if self._is_terminal:
                self._write(self._status())
            elif activity and activity is not announced and now - activity[1] >= 1:
                self.say(f"{(announced := activity)[0]}...")
            elif self._title and now - self._printed_at >= _SECONDS_BETWEEN_LINES[1]:
                self.say(self._status())

    def _status(self) -> str:
        if not self._is_shown:
            return ""
        from tqdm import tqdm  # slow to import

        with self._lock:
            if activity := self._activity:
                return f"{activity[0]}... {tqdm.format_interval(time.monotonic() - activity[1])}"
            if not self._title:
                return ""
            return tqdm.format_meter(
                self._done,
                self._total,
                self._seconds,
                ncols=shutil.get_terminal_size().columns - 1 if self._is_terminal else None,
                prefix=self._title,
                ascii=not (sys.stderr.encoding or "").lower().startswith("utf"),
                bar_format=_BAR if self._is_terminal else _LINE,
                postfix=self._remark,
                initial=self._first,
            )

    def _write(self, text: str) -> None:
        if self._is_shown:
            with self._lock, suppress(OSError):  # training outlives its terminal
                erase_line = "\r\x1b[K" if self._is_terminal else ""
                print(erase_line + inert(text), end="", file=sys.stderr, flush=True)
                self._printed_at = time.monotonic()
