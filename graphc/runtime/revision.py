"""A digest of graphc's own source, by which one revision's plans are kept from another's."""

from __future__ import annotations

import functools
import hashlib
import time
from contextlib import suppress
from pathlib import Path

_IMPORTED_NS = time.time_ns()  # `graphc` imports this module before any part of the compiler
_SUFFIXES = ".py", ".j2", ".cuh"


def digest(*folders: Path) -> str | None:
    """Return a hash of the source files in these folders.

    None if any has changed since graphc was imported, as by an upgrade under a running notebook.
    The files then need not be the code that runs.
    """
    with suppress(OSError):
        paths, found = _hashed(folders)
        if paths and all(path.stat().st_ctime_ns < _IMPORTED_NS for path in paths):
            return found
    return None


@functools.cache
def _hashed(folders: tuple[Path, ...]) -> tuple[list[Path], str]:
    paths = [x for folder in folders for x in sorted(folder.rglob("*")) if x.suffix in _SUFFIXES]
    digests = (hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return paths, hashlib.sha256(b"".join(digests)).hexdigest()
