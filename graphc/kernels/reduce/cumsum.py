"""Cumulative sums: a warp to each row, or a thread to each column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import FusionTracer, Writer
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index
from graphc.ir.reduce_shape import ReduceShape
from graphc.kernels.config import THREADS, WARP, KernelConfig, ceil_div


@dataclass(frozen=True)
class CumsumConfig(KernelConfig):
    template = "reduce/cumsum.cu.j2"
    shape: ReduceShape
    lanes: int

    @staticmethod
    def choose(fusion: Fusion) -> CumsumConfig:
        shape = fusion.leader.reduce_shape(fusion.dag[fusion.group.leader].type)
        return CumsumConfig(shape, WARP if shape.inner == 1 and shape.length > 8 else 1)

    @property
    def tiles(self) -> int:
        return ceil_div(self.shape.count, THREADS // self.lanes)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        (result,), shape, tracer = fusion.group.members, self.shape, FusionTracer(fusion)
        offset = shape.offset(
            Index.variable("row", shape.count), Index.variable("at", shape.length)
        )
        term = tracer.read_at(fusion.dag.operands(result)[0], offset)
        loop = Writer(fusion, tracer, buffers, [term]).vector_loop(1, "at")
        loop.assign("term", loop.value(term))
        return {
            "fetch": loop,
            "target": f"{buffers[result]}[{loop.offset(offset)}]",
            "type": spelling.register_type(term.dtype),
        }

    def __str__(self) -> str:
        return f"cumulative sums of {self.shape.count} rows of {self.shape.length}"
