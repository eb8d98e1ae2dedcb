"""A small process that outlives its parent, to say and do what a dead or stuck process cannot.

It runs this file as a script, so the file imports nothing of graphc's.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

LAST_WORDS_SECONDS = 0.5  # in which the launcher passes on what a rank has printed
_LONGEST_SECONDS = 1e9  # that `select` takes


class Tripwire:
    """A process that watches this one. `with` disarms it at the end of the block."""

    def __init__(self, *arguments: object) -> None:
        command = [sys.executable, "-I", "-S", __file__, *map(str, arguments)]
        # While it holds our connection to the launcher, the launcher does not end it with the job.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, close_fds=False)

    @staticmethod
    def obituary(words: str) -> Tripwire:
        """Return a tripwire that says so and fails the job, if this process dies."""
        return Tripwire("obituary", words)

    @staticmethod
    def deadline(words: str, seconds: float) -> Tripwire:
        """Return a tripwire that says so and kills this process, if it lasts so long."""
        return Tripwire("deadline", words, min(seconds, _LONGEST_SECONDS), os.getpid())

    @staticmethod
    def leash(child: int) -> Tripwire:
        """Return a tripwire that terminates a child, if this process dies."""
        return Tripwire("leash", child)

    def disarm(self) -> None:
        self._process.kill()
        self._process.communicate()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.disarm()


def _parent_dies(within: float | None = None) -> bool:
    return bool(select.select([sys.stdin], [], [], within)[0])


def _watch(arguments: list[str]) -> None:
    match arguments:
        case ["obituary", words] if _parent_dies():
            os.write(2, f"graphc: {words}\n".encode())
            if "PMI_FD" in os.environ:  # MPICH's mpiexec takes a rank's `_exit(0)` for success
                time.sleep(LAST_WORDS_SECONDS)
                os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")
        case ["deadline", words, seconds, parent] if not _parent_dies(float(seconds)):
            os.write(2, f"graphc: {words}\n".encode())
            os.kill(int(parent), signal.SIGKILL)
        case ["leash", child] if _parent_dies():
            os.kill(int(child), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(OSError):  # what it would write to or terminate is gone already
        _watch(sys.argv[1:])
