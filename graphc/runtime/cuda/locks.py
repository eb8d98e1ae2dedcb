"""Advisory locks on GPUs, shared by all the users of a machine."""

from __future__ import annotations

import getpass
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from graphc.errors import Error

if TYPE_CHECKING:
    import filelock

# Not $TMPDIR, which differs between users.
_DIRECTORY = "/tmp/graphc-locks"


class CardLock:
    """A `flock`, which the operating system releases if its holder dies."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._users: set[object] = set()
        self._held: filelock.BaseFileLock | None = None

    def try_acquire(self) -> bool:
        if self._held is None:
            self._held = self._try_lock()
            if self._held is not None:
                with suppress(OSError):  # the note is a courtesy
                    self._note.unlink(missing_ok=True)
                    self._note.write_text(_this_process())
                    self._note.chmod(0o644)
        return self._held is not None

    def add_user(self, user: object) -> None:
        self._users.add(user)

    def remove_user(self, user: object) -> None:
        """Remove a user, and release the lock if it was the last."""
        self._users.discard(user)
        if self._held is not None and not self._users:
            self._held.release()
            self._held = None

    def holder(self) -> str | None:
        if self._held is None and (probe := self._try_lock()):
            probe.release()
            return None
        try:
            return "".join(filter(str.isprintable, self._note.read_text(errors="replace")))[:200]
        except OSError:
            return "an unknown process"

    @property
    def _note(self) -> Path:
        return _directory() / f"{self._uuid}.holder"

    def _try_lock(self) -> filelock.BaseFileLock | None:
        import filelock  # slow to import

        try:
            lock = filelock.FileLock(
                _directory() / f"{self._uuid}.lock", mode=0o666, thread_local=False
            )
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return None
        except OSError as error:
            raise Error(
                f"cannot use the lock folder: {error}; GRAPHC_LOCK_DIR names another"
            ) from None
        return lock


def claim_first(locks: Mapping[int, CardLock]) -> int:
    """Return the number of the first card whose lock this process has, or could take."""
    for ordinal, lock in locks.items():
        if lock.try_acquire():
            return ordinal
    holders = "".join(f"\n  cuda:{n} is held by {lock.holder()}" for n, lock in locks.items())
    raise Error(f"no GPU is free:{holders}" if holders else "there are not so many GPUs")


def _directory() -> Path:
    path = Path(os.environ.get("GRAPHC_LOCK_DIR") or _DIRECTORY)
    with suppress(FileExistsError):
        path.mkdir(parents=True)
        path.chmod(0o777)  # not sticky, or Linux would not let one user open another's lock
    return path


def _this_process() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"user {os.getuid()}"
    return f"{user}, in process {os.getpid()} ({os.path.basename(sys.argv[0]) or 'python'})"
