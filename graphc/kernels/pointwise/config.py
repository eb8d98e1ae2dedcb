"""Maps: each thread computes one vector."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, VectorLoop, Writer, vector_index
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index
from graphc.kernels.config import THREADS, KernelConfig, ceil_div, dividing, widest_vector


@dataclass(frozen=True)
class MapConfig(KernelConfig):
    template = "pointwise/map.cu.j2"
    elements: int
    width: int

    @staticmethod
    def choose(fusion: Fusion, threads: int = THREADS) -> MapConfig:
        """Vectors pay only if there are more elements than `threads`."""
        elements = fusion.group.elements
        width = widest_vector(fusion) if elements > threads else 1
        is_sliced = any(x in fusion.stepped for x in fusion.writes)  # each slice must be aligned
        return MapConfig(elements, dividing(width, elements) if is_sliced else width)

    @property
    def leftover(self) -> int:
        """The elements after the last whole vector, which go one to a thread."""
        return self.elements % self.width

    @property
    def tiles(self) -> int:
        return ceil_div(self.elements // self.width, THREADS)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        whole, tail = self.elements - self.leftover, None
        if self.leftover:
            tail = map_loop(fusion, buffers, Index.variable("at", self.leftover) + whole, 1)
        vectors = map_loop(fusion, buffers, vector_index("at", whole, self.width), self.width)
        return {"vectors": vectors, "tail": tail}

    def __str__(self) -> str:
        return f"map of {self.elements}, {self.width} to a thread"


def map_loop(fusion: Fusion, buffers: Buffers, offset: Index, width: int) -> VectorLoop:
    """Computes and stores the members' vector at `offset`, which moves with the variable `at`."""
    tracer = FusionTracer(fusion)
    tracer.define_maps(fusion.group.members, offset)
    values = [tracer.to_store[node] for node in fusion.writes]
    loop = Writer(fusion, tracer, buffers, values).vector_loop(width, "at", is_once=True)
    for node, value in zip(fusion.writes, values, strict=True):
        loop.store(node, offset, value)
    return loop
