"""The ranks of a job, and how they keep in step.

Whatever they do together begins with a meeting, at which each says what it has come for. So ranks
that are out of step get an error, and never each other's data.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import numpy as np

from graphc.errors import Error
from graphc.ir.site import user_line
from graphc.runtime import forks
from graphc.runtime.ranks import job
from graphc.runtime.ranks.tripwire import LAST_WORDS_SECONDS, Tripwire
from graphc.runtime.ranks.watchdog import Watchdog

_T = TypeVar("_T")
_NUMBERS = 3  # that a rank can bring to a meeting
_LEAVING = "has exited"
_SPIN_SECONDS = 200e-6
_LONGEST_NAP = 0.02


class Alone:
    """The group of a process that no launcher has started."""

    rank, size = 0, 1

    def on_first(self, purpose: str, function: Callable[[], _T]) -> _T:
        return function()

    def meet(self, purpose: str, *numbers: int) -> list[list[int]]:
        return [[number] for number in numbers]

    def end_job(self, problem: str, status: int = 1) -> NoReturn:
        job.report(problem)
        sys.exit(status)


class ProcessGroup:
    """A job's ranks. A `purpose` completes the sentence "rank 1 ...", and is the same on all."""

    def __init__(self, seat: job.Seat) -> None:
        timeout = job.timeout()
        self.mpi = _started_mpi(seat, timeout)
        self.rank, self.size = seat.rank, seat.size
        self.before_leaving = ExitStack()
        self._process, self._has_left = os.getpid(), False
        os.environ[job.OWNER_VARIABLE] = str(self._process)
        # srun names a task that dies, and ends the others in a way that would trip their wires.
        words = f"rank {self.rank} was killed, or has crashed"
        self._tripwire = None if seat.launcher == job.SLURM else Tripwire.obituary(words)
        with _starting(seat, timeout):
            # Copies, so that the user's own messages do not meet ours. pkl5's may exceed 2 GiB.
            self._comm = job.distributed("mpi4py.util.pkl5").Intracomm(self.mpi.COMM_WORLD.Dup())
            self.watchdog = Watchdog(self.mpi.COMM_WORLD.Dup(), timeout, self.end_job)
        self._lock = threading.RLock()
        atexit.register(self._leave)
        # MPI calls this first if the user finalizes it.
        finalizing = self.mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        self.mpi.COMM_SELF.Set_attr(finalizing, None)

    def meet(self, purpose: str, *numbers: int) -> list[list[int]]:
        """Wait for all the ranks. Returns, for each of the numbers, what every rank has brought."""
        brought = np.zeros(1 + _NUMBERS, np.int64)
        brought[: 1 + len(numbers)] = zlib.crc32(purpose.encode()), *numbers
        table = np.empty((self.size, brought.size), np.int64)
        # A rank that has finished waits as long as the others have work of their own.
        with self._lock, nullcontext() if purpose == _LEAVING else self.watchdog.waiting(purpose):
            self.watchdog.meetings += 1
            _wait_politely(self._comm.Iallgather(brought, table))
            purposes, *columns = table.T.tolist()
            if len(set(purposes)) > 1:
                self._disagree(purpose)
        return columns[: len(numbers)]

    @contextmanager
    def together(self, purpose: str) -> Iterator[Any]:
        """Yield the communicator, for a block that all the ranks enter."""
        with self._lock:
            self.meet(purpose)
            with self.watchdog.waiting(purpose):
                yield self._comm

    def share(self, purpose: str, value: _T) -> list[_T]:
        """Return every rank's value: an all-gather."""
        with self.together(purpose) as comm:
            return comm.allgather(value)

    def on_first(self, purpose: str, function: Callable[[], _T]) -> _T:
        """Call `function` on rank 0 alone, and give all ranks its result or its `Error`."""
        self.meet(purpose)
        try:
            outcome: _T | Error | None = None if self.rank else function()
        except Error as error:
            outcome = error
        with self.together(purpose) as comm:
            shared = comm.bcast(outcome)
        if isinstance(shared, Error):
            raise shared
        return shared

    def on_each(self, purpose: str, function: Callable[[], object]) -> None:
        """Call `function` on every rank. If any raises an `Error`, all raise the first."""
        self.meet(purpose)
        failure = None
        try:
            function()
        except Error as error:
            failure = error
        for each in filter(None, self.share(purpose, failure)):
            raise each

    def end_job(self, problem: str, status: int = 1) -> NoReturn:
        """End every rank, from any thread."""
        job.report(problem)
        if self._process == os.getpid() and not self._has_left:
            time.sleep(LAST_WORDS_SECONDS)
            self._disarm()
            self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _disagree(self, purpose: str) -> NoReturn:
        visits = self._comm.allgather((purpose, user_line()))
        gone = [rank for rank, (each, _) in enumerate(visits) if each == _LEAVING]
        here = next(rank for rank in range(self.size) if rank not in gone)
        other = next(rank for rank, (each, _) in enumerate(visits) if each != visits[here][0])
        first, second = (f"rank {n} {visits[n][0]} at {visits[n][1]}" for n in (here, other))
        if not gone:
            raise Error(f"the ranks are out of step: {first}, but {second}")
        if self.rank != here:
            time.sleep(10 * LAST_WORDS_SECONDS)  # one rank's word is enough
        self.end_job(f"rank {gone[0]} has exited, but {first}")

    def _leave(self) -> None:
        if self._process == os.getpid() and not self._has_left:
            self.meet(_LEAVING)
            self.before_leaving.close()
            self._has_left = True
            self.watchdog.stop()
            self._disarm()

    def _disarm(self) -> None:
        if self._tripwire is not None:
            self._tripwire.disarm()


_joined: ProcessGroup | None = None
_joining = forks.brief_lock()


def current() -> ProcessGroup | Alone:
    """Return this process's group. The first call under a launcher starts MPI, collectively."""
    global _joined
    with _joining:
        if _joined is None and (seat := job.seat()).size > 1:
            _joined = ProcessGroup(seat)
    return _joined or Alone()


def joined() -> ProcessGroup | None:
    """Return this process's group, if it has started MPI already."""
    return _joined


def rank() -> int:
    """Return the number of this process in its job, from 0."""
    return current().rank


def world_size() -> int:
    """Return the number of processes in the job: 1, unless a launcher has started it."""
    return current().size


def raised(rank: int, error: BaseException) -> str:
    """Return the line that blames a rank for an exception."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    return f"rank {rank} raised {' '.join(summary.split())}"


def _starting(seat: job.Seat, timeout: float) -> Tripwire:
    """Return a deadline for starting MPI, which lets no thread run, not even a watchdog."""
    words = f"rank {seat.rank} has waited {timeout:g} s for the others to start (GRAPHC_TIMEOUT)"
    return Tripwire.deadline(words, timeout)


def _started_mpi(seat: job.Seat, timeout: float) -> Any:
    mpi = job.load_mpi()
    library = mpi.get_vendor()[0]
    mismatch = Error(
        f"{seat.launcher} has started {seat.size} processes, but mpi4py uses {library}, which does"
        " not see them. Use `graphc launch` or that MPI's own mpiexec, set MPI4PY_LIBMPI to the"
        " launcher's libmpi, or give srun its --mpi option"
    )
    if seat.launcher == job.OPEN_MPI and library == "MPICH":  # which would crash as it starts
        raise mismatch
    if not mpi.Is_initialized():
        with _starting(seat, timeout):
            mpi.Init_thread(mpi.THREAD_MULTIPLE)
    if mpi.COMM_WORLD.size != seat.size:
        raise mismatch
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise Error(f"graphc needs MPI_THREAD_MULTIPLE, and {library} was started without it")
    return mpi


def _wait_politely(request: Any) -> None:
    """Wait for a request with naps. MPI's own wait would take a core from the awaited work."""
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 16, _LONGEST_NAP))


def _end_job_on_exceptions(seat: job.Seat) -> None:
    print_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        print_traceback(kind, error, trace)
        if _joined is not None:
            _joined.end_job(raised(seat.rank, error))
        job.report(raised(seat.rank, error))
        if seat.launcher == job.HYDRA:  # which overlooks a plain exit before MPI has started
            time.sleep(LAST_WORDS_SECONDS)
            signal.raise_signal(signal.SIGKILL)

    sys.excepthook = hook


if job.seat().size > 1:  # on import, since a rank may fail before it has joined the others
    _end_job_on_exceptions(job.seat())
