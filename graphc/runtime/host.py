"""What the contexts that live in host memory share."""

from __future__ import annotations

import functools
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from graphc.card import H100
from graphc.errors import Error
from graphc.runtime.context import Batch, Buffer, Context, Event, Launcher, NoRoom, attempt
from graphc.schedule.arena import ALIGNMENT
from graphc.schedule.plan import Kernel
from graphc.schedule.streams import MAIN_STREAM

Evaluator = Callable[[Sequence[Buffer]], None]  # runs a kernel on the plan's regions


def bytes_of(buffer: Buffer) -> np.ndarray:
    assert buffer.host is not None
    return buffer.host


def wait_quietly(event: Event) -> None:
    """A context that has failed says so again to whatever reads its memory."""
    with suppress(Error):
        event.wait()


class HostContext(Context):
    """It plans its kernels for an H100, so they are a GPU's."""

    card = H100
    memory = "host"

    def __init__(self, name: str) -> None:
        self.name = name
        self.memory_limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @abstractmethod
    def enqueue(self, work: Callable[[], object], stream: int) -> None: ...

    @abstractmethod
    def evaluators(self, kernels: Sequence[Kernel]) -> list[Evaluator]: ...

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

    def download(self, buffer: Buffer) -> np.ndarray:
        return bytes_of(buffer).copy()

    def copy(self, destination: Buffer, source: Buffer, stream: int = MAIN_STREAM) -> None:
        def work() -> None:
            data = source.context.download(source) if source.host is None else source.host
            bytes_of(destination)[:] = data

        self.enqueue(lambda: attempt(work, [source], [destination]), stream)

    def load(self, batches: Sequence[Batch]) -> list[Launcher]:
        own = [[step for step in each.values() if isinstance(step, Kernel)] for each in batches]
        kernels = [kernel for each in own for kernel in each]
        evaluators = dict(zip(kernels, self.evaluators(kernels), strict=True))

        def run(kernels: Sequence[Kernel], regions: Sequence[Buffer]) -> None:
            for kernel in kernels:
                attempt(
                    functools.partial(evaluators[kernel], regions),
                    (regions[span.region] for span in kernel.reads),
                    (regions[span.region] for span in kernel.writes),
                )

        def launch(kernels: Sequence[Kernel], stream: int, regions: Sequence[Buffer]) -> None:
            self.enqueue(lambda: run(kernels, regions), stream)

        return [functools.partial(launch, each) for each in own]

    def free_bytes(self) -> None:
        return None
