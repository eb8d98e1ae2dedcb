"""The cache on disk, which keeps kernels and plans between processes.

An entry begins with a checksum of its name and content. If the cache is damaged or cannot be
written, the only cost is building again.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs

from graphc.errors import Error
from graphc.files import replacing

_DEFAULT_MIB = 1024
_LEAST_BYTES = 64 << 10  # that an entry counts as, so that the folder stays quick to list
# Nothing else is ever deleted, since the folder may be one that the user has other files in.
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"\.[0-9a-f]{8}\.[0-9a-f]+\.partial")
_ABANDONED_SECONDS = 3600


def directory() -> Path:
    return Path(os.environ.get("GRAPHC_CACHE_DIR") or platformdirs.user_cache_dir("graphc"))


def name_of(key: Iterable[str]) -> str:
    """Return the name of the entry for `key`."""
    return hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()


def remember(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """Return what `build` gave for this key before, or else what it gives now."""
    if (content := read(name := name_of(key))) is None:
        write({name: (content := build())})
    return content


def read(name: str) -> bytes | None:
    """Return an entry's content, or None if it is missing or damaged."""
    path = directory() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(name, content := entry[32:]):
            with suppress(OSError):
                os.utime(path)
            return content
    return None


def write(entries: Mapping[str, bytes]) -> None:
    """Add these entries, and evict others. One that would take half the cache is left out."""
    folder, limit = directory(), _limit()
    with suppress(Error, OSError):
        for name, content in entries.items():
            if len(content) < limit // 2:
                with replacing(folder / name, is_durable=False) as scratch:
                    scratch.write_bytes(_checksum(name, content) + content)
    with suppress(OSError):
        _shrink(folder, limit)


def _checksum(name: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(content)
    return checksum.digest()


def _limit() -> int:
    text = os.environ.get("GRAPHC_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise Error(f"GRAPHC_CACHE_MIB must be a whole number of mebibytes, not {text!r}")
    return int(text) << 20


def _shrink(folder: Path, limit: int) -> None:
    """Delete the entries that were used longest ago. Other processes may be doing the same."""
    entries = []
    for file in list(os.scandir(folder)):
        with suppress(OSError):
            stat = file.stat()
            if _ENTRY.fullmatch(file.name):
                entries.append((stat.st_mtime_ns, max(stat.st_size, _LEAST_BYTES), file.path))
            elif _UNFINISHED.fullmatch(file.name) and _is_abandoned(stat):
                os.unlink(file)
    for _, nbytes, path in sorted(entries, reverse=True):
        if (limit := limit - nbytes) < 0:
            with suppress(OSError):
                os.unlink(path)


def _is_abandoned(stat: os.stat_result) -> bool:
    return time.time() - stat.st_mtime > _ABANDONED_SECONDS
