"""What the contexts that live in host memory share."""

from __future__ import annotations

import numpy as np

from graphc.card import H100
from graphc.errors import Error, byte_count
from graphc.runtime.context import Buffer, Context, Event
from graphc.schedule.arena import ALIGNMENT


class Finished(Event):
    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


def bytes_of(buffer: Buffer) -> np.ndarray:
    assert buffer.host is not None
    return buffer.host


class HostContext(Context):
    """Does its work as it is enqueued. It plans for an H100, so its plans are a GPU's."""

    card = H100
    margin = 0  # spare bytes on either side of a buffer

    def __init__(self, name: str) -> None:
        self.name = name

    def allocate(self, nbytes: int) -> Buffer:
        try:
            whole = np.empty(nbytes + 2 * self.margin + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise Error(f"{self} has no room for {byte_count(nbytes)}") from None
        address = whole.__array_interface__["data"][0]
        start = self.margin + -address % ALIGNMENT
        return Buffer(self, address + start, nbytes, whole, whole[start : start + nbytes])

    def allocate_signal(self) -> Buffer:
        return self.upload(np.zeros((), np.int32))

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        bytes_of(buffer).view(array.dtype).reshape(array.shape)[...] = array
        return buffer

    def download(self, buffer: Buffer, after: Event) -> np.ndarray:
        after.wait()
        return bytes_of(buffer).copy()

    def duplicate(self, buffer: Buffer) -> Buffer:
        return self.upload(bytes_of(buffer))

    def record(self) -> Event:
        return Finished()

    def free_bytes(self) -> None:
        return None
