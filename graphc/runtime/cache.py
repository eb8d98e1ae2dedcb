"""Compiled code, kept on disk between processes."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from graphc.errors import Error
from graphc.files import replacing

_DEFAULT_MIB = 1024
# Nothing else is ever deleted, since the folder may be one that the user has other files in.
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.[0-9a-f]+\.partial")
_ABANDONED_SECONDS = 3600


def directory() -> Path:
    return Path(os.environ.get("GRAPHC_CACHE_DIR") or platformdirs.user_cache_dir("graphc"))


def remember(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """Return what `build` gave for this key before, or else what it gives now.

    An entry begins with a checksum of its name and content. If the cache is damaged or cannot be
    written, the only cost is building again.
    """
    path, limit = directory() / hashlib.sha256("\0".join(key).encode()).hexdigest(), _limit()
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(path, entry[32:]):
            with suppress(OSError):
                os.utime(path)
            return entry[32:]
    content = build()
    with suppress(Error, OSError):
        with replacing(path) as scratch:
            scratch.write_bytes(_checksum(path, content) + content)
        _shrink(path.parent, limit)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _limit() -> int:
    text = os.environ.get("GRAPHC_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise Error(f"GRAPHC_CACHE_MIB must be a whole number of mebibytes, not {text!r}")
    return int(text) << 20


def _shrink(folder: Path, limit: int) -> None:
    """Delete the entries that were used longest ago. Other processes may be doing the same."""
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):
            stat = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((stat.st_mtime_ns, stat.st_size, path))
            elif _UNFINISHED.fullmatch(path.name) and _is_abandoned(stat):
                path.unlink()
    for _, nbytes, path in sorted(entries, reverse=True):
        if (limit := limit - nbytes) < 0:
            with suppress(OSError):
                path.unlink()


def _is_abandoned(stat: os.stat_result) -> bool:
    return time.time() - stat.st_mtime > _ABANDONED_SECONDS
