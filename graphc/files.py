"""Writing files so that a reader, or a crash, never sees half of one."""

from __future__ import annotations

import glob
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphc.errors import Error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path to write, which becomes `path` if the block succeeds."""
    with _scratch_for(path) as (scratch, target):
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        with suppress(OSError):
            shutil.copymode(target, scratch)
        scratch.replace(target)


def check_replaceable(path: str | os.PathLike[str]) -> None:
    with _scratch_for(path) as (scratch, _):
        scratch.touch()


def remove_leftovers(path: str | os.PathLike[str]) -> None:
    """The scratch files of writers that were killed. No other may be writing `path`."""
    for leftover in glob.glob(
        f"{glob.escape(_scratch_prefix(Path(os.path.realpath(path))))}*.partial"
    ):
        with suppress(OSError):
            os.unlink(leftover)


@contextmanager
def _scratch_for(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise Error(f"cannot write {path}: it is not a regular file")
        with suppress(FileExistsError):  # if that is no folder, writing will say so
            target.parent.mkdir(parents=True)
        scratch = Path(f"{_scratch_prefix(target)}{uuid.uuid4().hex}.partial")
        try:
            yield scratch, target
        finally:
            with suppress(OSError):
                scratch.unlink()
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def _scratch_prefix(target: Path) -> str:
    """It tells whose file it is, and is short however long that one's name."""
    return str(target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}."))
