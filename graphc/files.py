"""Writing files so that a reader, or a crash, never sees half of one."""

from __future__ import annotations

import errno
import fcntl
import glob
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from graphc.errors import Error


def as_path(given: Any, expectation: str) -> Path:
    """Return `given` as a path that a file can have. `expectation` begins the type's error."""
    if not isinstance(given, str | bytes | os.PathLike):
        raise Error(f"{expectation}, not {type(given).__name__}")
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(given):
            return Path(os.fsdecode(given))
    raise Error(f"no file can be called {given!r}")


@contextmanager
def replacing(path: str | os.PathLike[str], is_durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path to write, which becomes `path` if the block succeeds.

    A file that is not durable is quicker to write, but a power failure can damage it.
    """
    with _scratch_for(path) as (scratch, target):
        yield scratch
        if is_durable:
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
        with suppress(OSError):
            shutil.copymode(target, scratch)
        scratch.replace(target)


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise now the error that `replacing(path)` would raise later."""
    with _scratch_for(path) as (scratch, _):
        scratch.touch()


def remove_leftovers(path: str | os.PathLike[str]) -> None:
    """Remove the scratch files of writers that were killed. No other may be writing `path`."""
    for leftover in glob.glob(
        f"{glob.escape(_scratch_prefix(Path(os.path.realpath(path))))}*.partial"
    ):
        with suppress(OSError):
            os.unlink(leftover)


@contextmanager
def claiming(path: str | os.PathLike[str], refusal: str) -> Iterator[None]:
    """Be the only claimant of `path`, or raise `refusal`. A holder that dies loses its claim."""
    with _scratch_for(path) as (_, target):
        lock = Path(f"{_scratch_prefix(target)}lock")
        try:
            held = _locked(lock)
        except BlockingIOError:
            raise Error(refusal) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _locked(path: Path) -> IO[bytes]:
    """Open `path` with a `flock`. Its holder removes it, and a removed one does not count."""
    while True:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Some cluster file systems have no locks.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    stack.pop_all()
                    return file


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
    """Return how the scratch files of `target` begin: short, however long its own name is."""
    return str(target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}."))
