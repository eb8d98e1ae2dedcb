"""Compiled code, kept on disk between processes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from graphc.errors import Error
from graphc.files import replacing


def directory() -> Path:
    return Path(os.environ.get("GRAPHC_CACHE_DIR") or platformdirs.user_cache_dir("graphc"))


def remember(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` gave for this key before, or else what it gives now.

    An entry begins with its own checksum. If the cache is damaged or cannot be written, the only
    cost is building again.
    """
    path = directory() / hashlib.sha256("\0".join(key).encode()).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    content = build()
    with suppress(Error), replacing(path) as scratch:
        scratch.write_bytes(hashlib.sha256(content).digest() + content)
    return content
