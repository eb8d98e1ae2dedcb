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
    lines: ReduceShape
    lanes: int

    @staticmethod
    def choose(fusion: Fusion) -> CumsumConfig:
        lines = fusion.leader.lines(fusion.dag[fusion.group.leader].type)
        return CumsumConfig(lines, WARP if lines.inner == 1 and lines.length > 8 else 1)

    @property
    def tiles(self) -> int:
        return ceil_div(self.lines.count, THREADS // self.lanes)

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        (result,), lines, tracer = fusion.group.members, self.lines, FusionTracer(fusion)
        offset = lines.offset(
            Index.variable("line", lines.count), Index.variable("at", lines.length)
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
        return f"cumulative sums of {self.lines.count} lines of {self.lines.length}"
