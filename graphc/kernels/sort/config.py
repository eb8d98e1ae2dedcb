"""One round of a merge sort: a block to each tile at first, and then a thread to each key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import reader_of
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index
from graphc.kernels.config import THREADS, KernelConfig, ceil_div
from graphc.ops.scatter_rows import Sort


@dataclass(frozen=True)
class SortConfig(KernelConfig):
    template, header = "sort/sort.cu.j2", "sort/merge_sort.cuh"

    lists: int
    count: int  # of keys in each
    run: int
    span: int

    @staticmethod
    def choose(fusion: Fusion, op: Sort) -> SortConfig:
        assert op.span is not None, "lower_scatters cuts a sort into rounds"
        count = fusion.dag[fusion.group.members[0]].type.extents[-1]
        return SortConfig(fusion.group.elements // count, count, op.run, op.span)

    @property
    def tiles(self) -> int:
        return self.lists * ceil_div(self.count, self.span if self.run == 1 else THREADS)

    @property
    def shared_bytes(self) -> int:
        return 2 * 8 * self.span if self.run == 1 else 0

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        (result,) = fusion.group.members
        (keys,) = fusion.dag.operands(result)
        offset = Index.variable("list", self.lists) * self.count + Index.variable("at", self.count)
        key = reader_of(fusion, buffers, keys, offset, 1, "at")
        return {"key": key, "sorted": buffers[result]}

    def __str__(self) -> str:
        lists = f"{self.lists} lists of " * (self.lists > 1)
        return f"sort of {lists}{self.count} keys, from runs of {self.run} to runs of {self.span}"
