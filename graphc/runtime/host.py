"""What the contexts that live in host memory share."""

from __future__ import annotations

import functools
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from graphc.artifact import ALIGNMENT, MAIN_STREAM, Launch, Schedule
from graphc.card import H100
from graphc.errors import Error
from graphc.runtime.context import Buffer, Context, Event, Launcher, NoRoom, Submission, attempt

Evaluator = Callable[[Sequence[Buffer]], None]  # runs a kernel on the plan's regions


def bytes_of(buffer: Buffer) -> np.ndarray:
    assert buffer.host is not None
    return buffer.host


def wait_quietly(event: Event) -> None:
    """Wait, ignoring errors: a context that has failed says so again when its memory is read."""
    with suppress(Error):
        event.wait()


class HostContext(Context):
    """A context in host memory. It plans for an H100, so that its kernels are a GPU's."""

    card = H100
    memory = "host"

    def __init__(self, name: str) -> None:
        self.name = name
        self.memory_limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @abstractmethod
    def enqueue(self, work: Callable[[], object], stream: int) -> None: ...

    @abstractmethod
    def evaluators(self, launches: Sequence[Launch], schedule: Schedule) -> list[Evaluator]: ...

    def allocate(self, nbytes: int) -> Buffer:
        try:
            whole = np.empty(nbytes + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise NoRoom(self, nbytes) from None
        address = whole.__array_interface__["data"][0]
        start = -address % ALIGNMENT
        return Buffer(self, address + start, nbytes, whole, whole[start : start + nbytes])

    def allocate_signal(self) -> Buffer:
        return self.upload(np.zeros((), np.int32))

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        bytes_of(buffer).view(array.dtype).reshape(array.shape)[...] = array
        return buffer

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        self.copy(buffer.view(0, array.nbytes), self.upload(array))

    def copy_rows(self, destination: Buffer, source: Buffer, rows: int) -> None:
        def work() -> None:
            to, data = (bytes_of(each).reshape(rows, -1) for each in (destination, source))
            to[:, : data.shape[1]] = data[:, : to.shape[1]]

        self.enqueue(lambda: attempt(work, [source], [destination]), MAIN_STREAM)

    def download(self, buffer: Buffer) -> np.ndarray:
        return bytes_of(buffer).copy()

    def copy(self, destination: Buffer, source: Buffer, stream: int = MAIN_STREAM) -> None:
        def work() -> None:
            data = source.context.download(source) if source.host is None else source.host
            bytes_of(destination)[:] = data

        self.enqueue(lambda: attempt(work, [source], [destination]), stream)

    def load(self, submissions: Sequence[Submission], schedule: Schedule) -> list[Launcher]:
        own = [[step for step in each.values() if isinstance(step, Launch)] for each in submissions]
        launches = [launch for each in own for launch in each]
        evaluators = dict(zip(launches, self.evaluators(launches, schedule), strict=True))

        def run(launches: Sequence[Launch], regions: Sequence[Buffer]) -> None:
            for launch in launches:
                attempt(
                    functools.partial(evaluators[launch], regions),
                    (regions[span.region] for span in launch.reads),
                    (regions[span.region] for span in launch.writes),
                )

        def submit(launches: Sequence[Launch], stream: int, regions: Sequence[Buffer]) -> None:
            self.enqueue(lambda: run(launches, regions), stream)

        return [functools.partial(submit, each) for each in own]

    def free_bytes(self) -> None:
        return None
