"""Sharing a host among workloads: all compile at once, and each is timed while the others wait."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_locks: list[IO[bytes]] = []


@contextmanager
def sharing(lock: Path) -> Iterator[None]:
    """Keep other processes from timing until this one is ready to time, or has ended."""
    with lock.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        _locks.append(file)
        try:
            yield
        finally:
            _locks.pop()


def take_turn() -> None:
    """Wait until the other processes are idle. They stay so until this one's `sharing` ends."""
    for file in _locks:
        fcntl.flock(file, fcntl.LOCK_EX)
