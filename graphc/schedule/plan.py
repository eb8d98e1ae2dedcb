"""The plan: all that a call does, as data. The runtime replays it and decides nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from graphc import schedule
from graphc.fusion.fusion import Fusion
from graphc.ir.sharding import Split
from graphc.kernels.source import DeviceFunction, KernelCode
from graphc.public import Public
from graphc.schedule.cost import Target
from graphc.schedule.streams import Lane


class Use(Enum):
    INPUT = "inputs"
    STATE = "state"
    OUTPUT = "outputs"
    CONSTANTS = "constants"
    SCRATCH = "scratch"


@dataclass(frozen=True)
class Region:
    """A block of memory that each call supplies."""

    use: Use
    key: str
    context: int
    nbytes: int


class Span(NamedTuple):
    region: int
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class Binding:
    """The regions that hold an input, a piece of state or an output: its pieces, or its copies."""

    regions: tuple[int | None, ...]  # None for a piece that nothing touches
    contexts: tuple[int, ...]
    split: Split | None


@dataclass(frozen=True, eq=False)
class Step:
    """Runs after the earlier steps of its stream, and after the steps that it `waits` for."""

    lane: Lane
    context: str
    waits: tuple[int, ...]
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]


class Boundary(Step):
    """Opens or closes the call on a context. It stands for what other calls do to the memory."""


@dataclass(frozen=True, eq=False)
class Transfer(Step):
    """Copies `reads[0]`, on another context, to `writes[0]`."""

    label: str
    source: str


@dataclass(frozen=True, eq=False)
class Exchange(Step):
    """Sends each of `reads` to another rank, and at once receives each of `writes` from one."""

    destinations: tuple[int, ...]
    sources: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Step, Public):
    _public = "context name source"
    code: KernelCode
    bodies: tuple[DeviceFunction, ...]
    spans: Mapping[int, Span]  # of each node that the bodies read or write
    arguments: tuple[Span, ...]

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def source(self) -> str:
        """The CUDA, which includes graphc.cuh."""
        return self.code.source

    def __repr__(self) -> str:
        return f"Kernel({self.name} on {self.context})"


POSITION_BYTES = 4  # of a step's number in a loop


class Round(NamedTuple):
    """So many `times`, the `steps` that make `length` turns of a loop."""

    times: int
    length: int
    steps: tuple[Kernel | Repeat, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Step):
    """A replayed loop. Before each round, its next `positions` are copied to the `window`."""

    fusion: Fusion
    copies: tuple[tuple[Span, Span], ...]  # to and from, for the first carries
    positions: Span
    window: Span
    rounds: tuple[Round, ...]

    @property
    def turn(self) -> tuple[Kernel | Repeat, ...]:
        """The first."""
        _, length, steps = self.rounds[0]
        return steps[: len(steps) // length]


def _kernels_in(steps: Iterable[Step]) -> Iterator[Kernel]:
    for step in steps:
        if isinstance(step, Kernel):
            yield step
        elif isinstance(step, Repeat):
            yield from _kernels_in(step.turn)


@dataclass(frozen=True, eq=False)
class Plan(Public):
    """The kernels, transfers and memory of a program at one set of sizes."""

    _public = "kernels peak_bytes scratch_bytes"
    targets: tuple[Target, ...]
    steps: tuple[Step, ...]
    regions: tuple[Region, ...]
    inputs: Mapping[str, Binding]
    states: Mapping[str, Binding]
    outputs: tuple[Binding, ...]
    updated: frozenset[str]
    constants: Mapping[int, np.ndarray]  # the bytes of those regions
    faults: Mapping[int, str]  # see `passes.guard`
    predicted_seconds: float

    @property
    def kernels(self) -> list[Kernel]:
        """Those of a replayed loop come once."""
        return list(_kernels_in(self.steps))

    @property
    def transfers(self) -> list[Transfer]:
        return [step for step in self.steps if isinstance(step, Transfer)]

    @property
    def codes(self) -> list[KernelCode]:
        """The distinct functions that the kernels launch."""
        return list(dict.fromkeys(kernel.code for kernel in self.kernels))

    @property
    def peak_bytes(self) -> int:
        """The memory that one call needs on all its contexts, with inputs, params and outputs."""
        return self.nbytes()

    @property
    def scratch_bytes(self) -> int:
        return self.nbytes(use=Use.SCRATCH)

    def nbytes(self, context: int | None = None, use: Use | None = None) -> int:
        return sum(
            region.nbytes
            for region in self.regions
            if context in (None, region.context) and use in (None, region.use)
        )

    def __str__(self) -> str:
        return schedule.text.describe(self)
