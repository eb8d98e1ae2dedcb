"""Maps: each thread computes one vector."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.ir.index import Index
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, Layout, ceil_div, dividing, widest_vector
from graphc.kernels.writer import PartTracer, Sweep, Writer, vector_index
from graphc.passes.part import Part


@dataclass(frozen=True)
class MapLayout(Layout):
    template = "map.cu.j2"
    elements: int
    width: int

    @staticmethod
    def choose(part: Part, threads: int = THREADS) -> MapLayout:
        """Vectors pay only if there are more elements than `threads`."""
        elements = part.group.elements
        width = widest_vector(part) if elements > threads else 1
        is_sliced = any(node in part.stepped for node in part.writes)  # each slice must be aligned
        return MapLayout(elements, dividing(width, elements) if is_sliced else width)

    @property
    def leftover(self) -> int:
        """The elements after the last whole vector, which go one to a thread."""
        return self.elements % self.width

    @property
    def tiles(self) -> int:
        return ceil_div(self.elements // self.width, THREADS)

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        whole, tail = self.elements - self.leftover, None
        if self.leftover:
            tail = map_sweep(part, buffers, Index.variable("at", self.leftover) + whole, 1)
        vectors = map_sweep(part, buffers, vector_index("at", whole, self.width), self.width)
        return {"vectors": vectors, "tail": tail}

    def __str__(self) -> str:
        return f"map of {self.elements}, {self.width} to a thread"


def map_sweep(part: Part, buffers: Buffers, offset: Index, width: int) -> Sweep:
    """Computes and stores the members' vector at `offset`, which moves with the variable `at`."""
    tracer = PartTracer(part)
    tracer.define_maps(part.group.members, offset)
    values = [tracer.to_store[node] for node in part.writes]
    sweep = Writer(part, tracer, buffers, values).sweep(width, "at", is_once=True)
    for node, value in zip(part.writes, values, strict=True):
        sweep.store(node, offset, value)
    return sweep
