"""Cumulative sums: a warp to each row, or a thread to each column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.ir.index import Index
from graphc.kernels import spelling
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, WARP, Layout, ceil_div
from graphc.kernels.writer import PartTracer, Writer
from graphc.ops.reduce import CumulativeSum, Lines
from graphc.passes.part import Part


@dataclass(frozen=True)
class RunningTotalLayout(Layout):
    template = "running_total.cu.j2"
    lines: Lines
    lanes: int

    @staticmethod
    def choose(part: Part, op: CumulativeSum) -> RunningTotalLayout:
        lines = op.lines(part.dag[part.group.members[0]].type)
        return RunningTotalLayout(lines, WARP if lines.inner == 1 and lines.length > 8 else 1)

    @property
    def tiles(self) -> int:
        return ceil_div(self.lines.count, THREADS // self.lanes)

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        (result,), lines, tracer = part.group.members, self.lines, PartTracer(part)
        offset = lines.offset(
            Index.variable("line", lines.count), Index.variable("at", lines.length)
        )
        term = tracer.read_at(part.dag.operands(result)[0], offset)
        sweep = Writer(part, tracer, buffers, [term]).sweep(1, "at")
        sweep.assign("term", sweep.value(term))
        return {
            "fetch": sweep,
            "target": f"{buffers[result]}[{sweep.offset(offset)}]",
            "type": spelling.register_type(term.dtype),
        }

    def __str__(self) -> str:
        return f"running totals of {self.lines.count} lines of {self.lines.length}"
