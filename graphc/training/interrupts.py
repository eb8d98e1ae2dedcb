"""Putting off Ctrl-C and SIGTERM until a checkpoint is saved."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred(is_wanted: bool) -> Iterator[list[int]]:
    """The list takes the first signal, which is raised again when the block ends.

    A second one acts at once.
    """
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def restore() -> None:
        while handlers:
            signal.signal(*handlers.popitem())

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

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
