"""Scatters without atomics: each warp owns a patch of the result, and updates it in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.ir.index import Index
from graphc.kernels import spelling
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, WARP, Layout, ceil_div
from graphc.kernels.writer import PartTracer, Sweep, Writer
from graphc.ops.indexing import Scatter
from graphc.ops.reduce import Lines
from graphc.passes.part import Part

_WARPS_TO_FILL = 32  # for each multiprocessor


@dataclass(frozen=True)
class ScatterLayout(Layout):
    """The indexed axis counts the rows; all the other axes together count the columns."""

    template = "scatter.cu.j2"
    lines: Lines
    updates: int
    patch_rows: int
    adds: bool

    @staticmethod
    def choose(part: Part, op: Scatter, card: Card) -> ScatterLayout:
        (result,) = part.group.members
        lines = Lines.along(part.dag[result].type, op.axis, op.axis)
        updates = part.dag[part.dag.operands(result)[1]].type.count
        patches_down = max(_WARPS_TO_FILL * card.multiprocessors // ceil_div(lines.count, WARP), 1)
        return ScatterLayout(lines, updates, ceil_div(lines.length, patches_down), op.adds)

    @property
    def patch_columns(self) -> int:
        return min(self.lines.count, WARP)

    @property
    def patches_across(self) -> int:
        return ceil_div(self.lines.count, WARP)

    @property
    def tiles(self) -> int:
        patches = ceil_div(self.lines.length, self.patch_rows) * self.patches_across
        return ceil_div(patches, THREADS // WARP)

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        (result,), lines = part.group.members, self.lines
        column, row = Index.variable("column", lines.count), Index.variable("row", lines.length)
        update = Index.variable("update", self.updates)

        def write(slot: int, offset: Index, target: str | None, adds: bool = False) -> Sweep:
            tracer = PartTracer(part)
            scalar = tracer.read_at(part.dag.operands(result)[slot], offset)
            sweep = Writer(part, tracer, buffers, [scalar]).sweep(1, "row", "column", "update")
            target = target or f"{buffers[result]}[{sweep.offset(lines.offset(column, row))}]"
            value = sweep.value(scalar)
            sweep.assign(
                target, spelling.call("gc::add", spelling.Text(target), value) if adds else value
            )
            return sweep

        source = Lines(lines.outer, self.updates, lines.inner).offset(column, update)
        return {
            "fill": write(0, lines.offset(column, row), None),
            "lookup": write(1, update, "target"),
            "apply": write(2, source, None, self.adds),
        }

    def __str__(self) -> str:
        return f"scatter of {self.updates} rows into {self.lines.length} x {self.lines.count}"
