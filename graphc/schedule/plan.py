"""The plan: all that a call does, as data. The runtime replays it and decides nothing."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphc.card import Card
from graphc.errors import byte_count
from graphc.ir.types import TensorType
from graphc.kernels.source import Body, KernelCode


class Place(NamedTuple):
    """Where a buffer is: in which of a plan's regions, and how many bytes into it."""

    region: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch."""

    code: KernelCode
    context: str
    bodies: tuple[Body, ...]
    arguments: tuple[Place, ...]

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def source(self) -> str:
        """The CUDA, which includes graphc.cuh."""
        return self.code.source

    def __repr__(self) -> str:
        return f"Kernel({self.name} on {self.context})"


@dataclass(frozen=True, eq=False)
class Plan:
    """The kernels and memory of a program at one set of sizes.

    A call supplies its regions in this order: inputs, states, outputs, constants, scratch.
    """

    context: str
    card: Card
    kernels: tuple[Kernel, ...]
    inputs: Mapping[str, TensorType]
    states: Mapping[str, TensorType]
    updated: frozenset[str]
    outputs: tuple[TensorType, ...]
    constants: np.ndarray  # bytes
    scratch_bytes: int
    places: Mapping[int, Place]  # of every node that is in memory
    faults: Mapping[int, str]  # see `passes.guard`

    @property
    def codes(self) -> list[KernelCode]:
        """The distinct functions that the kernels launch."""
        return list(dict.fromkeys(kernel.code for kernel in self.kernels))

    @property
    def memory(self) -> dict[str, int]:
        return {
            "inputs": sum(type_.nbytes for type_ in self.inputs.values()),
            "state": sum(type_.nbytes for type_ in self.states.values()),
            "outputs": sum(type_.nbytes for type_ in self.outputs),
            "constants": self.constants.nbytes,
            "scratch": self.scratch_bytes,
        }

    @property
    def peak_bytes(self) -> int:
        """The memory that one call needs, its inputs, params and outputs included."""
        return sum(self.memory.values())

    def __str__(self) -> str:
        count = len(self.kernels)
        uses = ", ".join(f"{use} {byte_count(size)}" for use, size in self.memory.items() if size)
        lines = [
            f"{count} kernel{'s' * (count != 1)} on {self.context}, planned for {self.card.arch}",
            f"memory: {byte_count(self.peak_bytes)} ({uses})",
        ]
        for kernel in self.kernels:
            lines += ["", f"{kernel.name} <<<{kernel.code.blocks}, {kernel.code.threads}>>>"]
            lines += itertools.chain.from_iterable(map(self._describe, kernel.bodies))
        return "\n".join(lines)

    def _describe(self, body: Body) -> list[str]:
        part = body.part
        names = [*self.inputs, *self.states, *(f"output {n}" for n in range(len(self.outputs)))]

        def buffer(node: int) -> str:
            region, offset = self.places[node]
            if region < len(names):
                return f"{names[region]} {part.dag[node].type}"
            where = ("constants", "scratch")[region - len(names)]
            return f"{part.dag[node].site.label} {part.dag[node].type} at {where}+{offset}"

        return [
            f"  {', '.join(body.labels)}: {body.layout}",
            *(f"    reads  {buffer(node)}" for node in part.reads),
            *(f"    writes {buffer(node)}" for node in part.writes),
        ]
