"""Sharing a host among workloads: all compile at once, and each is timed while the others wait."""

from __future__ import annotations

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_EXIT_SECONDS = 1.0  # in which the last case's process ends, and the driver frees its memory
_waiting: list[IO[bytes]] = []


@contextmanager
def sharing(lock: Path) -> Iterator[None]:
    """Keep other processes from timing until this one is ready to time, or has ended."""
    with lock.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        _waiting.append(file)
        try:
            yield
        finally:
            _waiting.clear()


def take_turn() -> None:
    """Wait until the other processes are idle. They stay so until this one's `sharing` ends."""
    while _waiting:
        fcntl.flock(_waiting.pop(), fcntl.LOCK_EX)
        time.sleep(_EXIT_SECONDS)
