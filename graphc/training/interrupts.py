"""Putting off Ctrl-C and SIGTERM until a checkpoint is saved."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ECHO_SECONDS = 0.5  # `timeout` and some launchers send each signal twice


@contextmanager
def deferred(is_wanted: bool) -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM: the yielded list takes the first, which is raised after the block.

    A later one acts at once.
    """
    received: list[int] = []
    handlers: dict[int, Any] = {}
    received_at = 0.0

    def restore() -> None:
        while handlers:
            signal.signal(*handlers.popitem())

    def note(number: int, _: object) -> None:
        nonlocal received_at
        if not received:
            received_at = time.monotonic()
            received.append(number)
        elif time.monotonic() - received_at >= ECHO_SECONDS:
            received.clear()
            restore()
            signal.raise_signal(number)

    try:
        if is_wanted and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    handlers[number] = handler
                    signal.signal(number, note)
        yield received
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
