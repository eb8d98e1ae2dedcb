"""The protocol that every device implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np

from graphc.card import Card, Speed
from graphc.errors import Error, byte_count
from graphc.public import Public
from graphc.runtime.autotune_cache import AutotuneCache
from graphc.runtime.interrupts import entry_point
from graphc.schedule.cost import Target
from graphc.schedule.plan import Step
from graphc.schedule.streams import MAIN_STREAM

VECTOR_ALIGNMENT = 16  # kernels take it of every buffer

Batch: TypeAlias = Mapping[int, Step]  # steps that are enqueued as one, by their numbers


class Closing(ABC):
    """`with` calls `close`."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class NoRoom(Error):
    """A context's memory is full."""

    def __init__(self, context: Context, nbytes: int, remark: str = "") -> None:
        super().__init__(f"{context} has no room for {byte_count(nbytes)}{remark}")
        self.context = context

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args  # another process has no use for the context


class Buffer:
    """Bytes on a context. They are released with the last reference to `owner`."""

    __slots__ = ("__weakref__", "address", "context", "failures", "host", "nbytes", "owner")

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
        self.failures: list[Error] = []  # of work that should have written them

    def view(self, offset: int, nbytes: int) -> Buffer:
        host = None if self.host is None else self.host[offset : offset + nbytes]
        view = Buffer(self.context, self.address + offset, nbytes, self, host)
        view.failures = self.failures
        return view

    def reused(self) -> Buffer:
        """The same memory, for content that owes nothing to the old."""
        return Buffer(self.context, self.address, self.nbytes, self, self.host)


def attempt(work: Callable[[], object], reads: Iterable[Buffer], writes: Iterable[Buffer]) -> None:
    """Queued work has no caller to raise to, so a failure travels with the data that it spoils."""
    try:
        if not (failure := next((each.failures[0] for each in reads if each.failures), None)):
            work()
            return
    except Exception as error:
        failure = Error(str(error) if isinstance(error, Error) else repr(error))
    for buffer in writes:
        buffer.failures[:] = [failure]


class Event(ABC):
    """A point in one of a context's streams."""

    __slots__ = ()

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...


# Enqueues a loaded batch on a stream, given the plan's regions.
Launcher: TypeAlias = Callable[[int, Sequence[Buffer]], None]


class Context(Closing, Public):
    """A queue of work with its own memory. `graphc.contexts` makes them.

    A context equals its name. Programs are planned to stay within its `memory_limit`, in bytes.
    """

    _public = "close memory_limit name sync"
    name: str
    card: Card
    speed: Speed
    memory: str  # see `Target`
    memory_limit: int | None
    runs_cuda = True
    takes_whole_plans = True  # a batch may span streams, and orders them itself

    @property
    def target(self) -> Target:
        if not isinstance(limit := self.memory_limit, Real | None):
            raise Error(f"the memory_limit of {self} must be a number of bytes, not {limit!r}")
        winners = AutotuneCache(self.card) if self.runs_cuda else None
        return Target(self.name, self.card, self.speed, self.memory, self.memory_limit, winners)

    def target_without(self, multiprocessors: int) -> Target:
        """For plans that leave so many to another library's kernels."""
        if not multiprocessors:
            return self.target
        card = replace(self.card, multiprocessors=self.card.multiprocessors - multiprocessors)
        return replace(
            self.target, card=card, speed=Speed.of_gpu(card), winners=AutotuneCache(card)
        )

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def allocate_signal(self) -> Buffer:
        """Four zero bytes that kernels can write, and the host can read without waiting."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """Enqueue a copy of `array`, which may be changed as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer) -> np.ndarray:
        """A copy of bytes that are finished. It waits for no other work."""

    @abstractmethod
    def copy(self, destination: Buffer, source: Buffer, stream: int = MAIN_STREAM) -> None:
        """Enqueue a copy from any context to this one."""

    @abstractmethod
    def record(self, stream: int = MAIN_STREAM) -> Event:
        """The point after all the stream's work so far."""

    @abstractmethod
    def wait_for(self, event: Event, stream: int = MAIN_STREAM) -> None:
        """Hold back the stream's later work until an event of any context. Returns at once."""

    @abstractmethod
    def load(self, batches: Sequence[Batch]) -> list[Launcher]: ...

    @abstractmethod
    def free_bytes(self) -> int | None:
        """The memory that is left, or None if it is the host's."""

    def discard(self, buffer: Buffer) -> None:
        """Note that no later work depends on what the buffer holds."""

    def hold(self, buffer: Buffer, until: Event) -> None:
        """Keep a buffer from being reused while another context reads it."""

    @entry_point
    def sync(self) -> None:
        """Wait for all the work so far."""
        self.record().wait()

    def trim(self) -> None:
        """Give back all memory that nothing refers to."""

    def close(self) -> None:
        """Give back unused memory and the card's lock. Arrays that are still held stay valid."""
        self.trim()

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name
