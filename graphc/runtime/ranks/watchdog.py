"""A thread that ends the job when this rank has waited too long, and says who is to blame."""

from __future__ import annotations

import bisect
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from graphc.runtime.context import Event

_DEVICE = object()  # the key of the wait for its oldest event
_TICK = 0.1
_ROLL_CALL_SECONDS = 2.0
_LIBRARIES = (f"{Path(__file__).parents[2]}/", sysconfig.get_path("stdlib"), "<frozen")


class _Wait(NamedTuple):
    purpose: str
    since: float


class _Answer(NamedTuple):
    meetings: int
    is_waiting: bool
    place: str


class Watchdog:
    """Times a rank's waits without its other threads, which may be stuck in MPI or the driver."""

    def __init__(self, comm: Any, timeout: float, end_job: Callable[[str], NoReturn]) -> None:
        self.meetings = 0  # that this rank has come to
        self._comm, self._timeout, self._end_job = comm, timeout, end_job
        self._peers = [rank for rank in range(comm.size) if rank != comm.rank]
        self._waits: dict[object, _Wait] = {}
        self._followed: list[Event] = []
        self._answers: dict[int, _Answer] = {}
        self._sending: list[Any] = []
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="graphc watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def waiting(self, purpose: str) -> Iterator[None]:
        """Time a block that depends on other ranks."""
        self._waits[key := object()] = _Wait(purpose, time.monotonic())
        try:
            yield
        finally:
            del self._waits[key]

    def follow(self, event: Event) -> None:
        """Time the device's work from the last such event to this one, which needs other ranks."""
        self._followed.append(event)

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_stopped.wait(_TICK):
                self._look_around()
                self._end_if_overdue()
        except Exception as error:  # of MPI or of the GPU. No wait could be trusted to end now.
            self._end_job(f"rank {self._comm.rank} failed: {error}")

    def _end_if_overdue(self) -> None:
        for key, wait in self._waits.copy().items():
            if time.monotonic() - wait.since > self._timeout:
                self._call_the_roll()
                if self._waits.get(key) is wait:
                    self._end_job(self._verdict(wait))

    def _look_around(self) -> None:
        self._follow_the_device()
        while message := self._comm.improbe():
            rank, answer = message.recv()
            if answer is None:
                self._send(rank, _Answer(self.meetings, bool(self._waits), _main_thread_line()))
            else:
                self._answers[rank] = answer
        self._sending = [request for request in self._sending if not request.Test()]

    def _follow_the_device(self) -> None:
        if done := bisect.bisect(self._followed, False, key=lambda event: not event.is_done()):
            del self._followed[:done]
            self._waits.pop(_DEVICE, None)
        if self._followed:
            self._waits.setdefault(_DEVICE, _Wait("runs a program", time.monotonic()))

    def _send(self, rank: int, answer: _Answer | None) -> None:
        """Send a rank an answer to its roll call; or with None, call its roll."""
        self._sending.append(self._comm.isend((self._comm.rank, answer), rank))

    def _call_the_roll(self) -> None:
        self._answers.clear()
        for rank in self._peers:
            self._send(rank, None)
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while len(self._answers) < len(self._peers) and time.monotonic() < deadline:
            time.sleep(_TICK)
            self._look_around()

    def _verdict(self, wait: _Wait) -> str:
        answers = sorted(self._answers.items())
        silent = [f"rank {n} does not respond" for n in self._peers if n not in self._answers]
        late = [
            f"rank {n} has not arrived, and is at {x.place}"
            for n, x in answers
            if x.meetings < self.meetings
        ]
        busy = [f"rank {n} is still computing" for n, x in answers if not x.is_waiting]
        causes = silent + late or busy or ["every rank is waiting, so a link may be down"]
        return (
            f"{'; '.join(causes)}. Rank {self._comm.rank} {wait.purpose}, and has waited for"
            f" {self._timeout:g} s (GRAPHC_TIMEOUT)"
        )


def _main_thread_line() -> str:
    """Return the main thread's innermost line that is the user's own."""
    stack = traceback.extract_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    own = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)] or stack
    return f"{own[-1].filename}:{own[-1].lineno}"
