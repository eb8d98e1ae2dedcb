"""One round of a merge sort: a block to each tile at first, and then a thread to each key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.ir.index import Index
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import THREADS, Layout, ceil_div
from graphc.kernels.writer import reader_of
from graphc.ops.rows import Sort
from graphc.passes.part import Part


@dataclass(frozen=True)
class SortLayout(Layout):
    template, header = "sort.cu.j2", "rows.cuh"

    lists: int
    count: int  # of keys in each
    run: int
    span: int

    @staticmethod
    def choose(part: Part, op: Sort) -> SortLayout:
        assert op.span is not None, "lower_scatters cuts a sort into rounds"
        count = part.dag[part.group.members[0]].type.extents[-1]
        return SortLayout(part.group.elements // count, count, op.run, op.span)

    @property
    def tiles(self) -> int:
        return self.lists * ceil_div(self.count, self.span if self.run == 1 else THREADS)

    @property
    def shared_bytes(self) -> int:
        return 2 * 8 * self.span if self.run == 1 else 0

    def code(self, part: Part, buffers: Buffers) -> dict[str, Any]:
        (result,) = part.group.members
        (keys,) = part.dag.operands(result)
        offset = Index.variable("list", self.lists) * self.count + Index.variable("at", self.count)
        key = reader_of(part, buffers, keys, offset, 1, "at")
        return {"key": key, "sorted": buffers[result]}

    def __str__(self) -> str:
        lists = f"{self.lists} lists of " * (self.lists > 1)
        return f"sort of {lists}{self.count} keys, from runs of {self.run} to runs of {self.span}"
