"""The family of sorts: a merge sort, in rounds whose time does not depend on the keys."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import reader_of
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index
from graphc.kernels.config import THREADS, KernelConfig, ceil_div
from graphc.kernels.family import Family, LoweringOptions
from graphc.ops.core import Value
from graphc.ops.scatter_rows import Sort

_SORTED_BY_A_BLOCK = 1024  # keys
_MOST_WAYS = 12  # of a merge, whose searches each thread runs side by side


class SortFamily(Family):
    ops = (Sort,)

    def lower(self, op: Sort, operands: Sequence[Value], options: LoweringOptions) -> Value | None:
        return _in_merges(*operands) if op.span is None else None

    def configs(self, fusion: Fusion, card: Card) -> Iterator[KernelConfig]:
        op = fusion.leader
        assert isinstance(op, Sort)
        assert op.span is not None, "`lower` cuts a sort into rounds"
        count = fusion.dag[fusion.group.leader].type.extents[-1]
        yield SortConfig(fusion.group.elements // count, count, op.run, op.span)


def _in_merges(keys: Value) -> Value:
    count = keys.type.extents[-1]
    run = min(count, _SORTED_BY_A_BLOCK)
    keys = keys.graph.apply(Sort(1, run), keys)
    while run < count:
        ways = math.ceil((count / run) ** (1 / math.ceil(math.log(count / run, _MOST_WAYS))))
        keys = keys.graph.apply(Sort(run, run * ways), keys)
        run *= ways
    return keys


@dataclass(frozen=True)
class SortConfig(KernelConfig):
    """One round of the sort: a block to each tile at first, and then a thread to each key."""

    template, header = "sort/sort.cu.j2", "sort/merge_sort.cuh"
    expansion = 4  # the header unrolls the searches

    lists: int
    count: int  # of keys in each
    run: int
    span: int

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
