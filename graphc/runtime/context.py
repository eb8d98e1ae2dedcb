"""The protocol that every device implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphc.card import Card
from graphc.schedule.plan import Plan

VECTOR_ALIGNMENT = 16  # kernels take it of every buffer


class Closing(ABC):
    """`with` calls `close`."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Buffer:
    """Bytes on a context. They are released with the last reference to `owner`."""

    __slots__ = ("__weakref__", "address", "context", "host", "nbytes", "owner")

    def __init__(
        self,
        context: Context,
        address: int,
        nbytes: int,
        owner: Any,
        host: np.ndarray | None = None,
    ) -> None:
        self.context = context
        self.address = address
        self.nbytes = nbytes
        self.owner = owner
        self.host = host  # the same bytes, if the host can see them

    def view(self, offset: int, nbytes: int) -> Buffer:
        host = None if self.host is None else self.host[offset : offset + nbytes]
        return Buffer(self.context, self.address + offset, nbytes, self, host)


class Event(ABC):
    """A point in a context's queue."""

    __slots__ = ()

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...


class Executable(ABC):
    """A plan that is compiled and loaded."""

    @abstractmethod
    def run(self, regions: Sequence[Buffer]) -> Event:
        """Enqueue the plan's kernels."""


class Context(Closing):
    """A queue of work with its own memory. `graphc.contexts` makes them."""

    name: str
    card: Card

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def allocate_signal(self) -> Buffer:
        """Four zero bytes that kernels can write, and the host can read without waiting."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """Enqueue a copy of `array`, which may be changed as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer, after: Event) -> np.ndarray:
        """A copy of the bytes. It waits for `after`, and for no later work."""

    @abstractmethod
    def duplicate(self, buffer: Buffer) -> Buffer:
        """Enqueue a copy of one of this context's buffers."""

    @abstractmethod
    def record(self) -> Event:
        """The point after all the work so far."""

    @abstractmethod
    def load(self, plan: Plan) -> Executable: ...

    @abstractmethod
    def free_bytes(self) -> int | None:
        """The memory that is left, or None if it is the host's."""

    def sync(self) -> None:
        """Wait for all the work so far."""
        self.record().wait()

    def close(self) -> None:
        """Give back all memory that nothing refers to. Arrays that are still held stay valid."""

    def __repr__(self) -> str:
        return self.name
