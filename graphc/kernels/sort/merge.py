"""A merge sort, in a few rounds whose time does not depend on the keys."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.kernels.config import THREADS, KernelConfig, ceil_div
from graphc.kernels.sort.reading import key_and_result
from graphc.ops.core import Value
from graphc.ops.scatter_rows import Sort

_SORTED_BY_A_BLOCK = 1024  # keys
_MOST_WAYS = 12  # of a merge, whose searches each thread runs side by side


def in_merges(keys: Value) -> Value:
    count = keys.type.extents[-1]
    run = min(count, _SORTED_BY_A_BLOCK)
    keys = keys.graph.apply(Sort(1, run), keys)
    while run < count:
        ways = math.ceil((count / run) ** (1 / math.ceil(math.log(count / run, _MOST_WAYS))))
        keys = keys.graph.apply(Sort(run, run * ways), keys)
        run *= ways
    return keys


@dataclass(frozen=True)
class MergeConfig(KernelConfig):
    """One round of the sort: a block to each tile at first, and then a thread to each key."""

    template, header = "sort/merge.cu.j2", "sort/merge_sort.cuh"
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
        return key_and_result(fusion, buffers, self.lists, self.count)

    def __str__(self) -> str:
        lists = f"{self.lists} lists of " * (self.lists > 1)
        return f"sort of {lists}{self.count} keys, from runs of {self.run} to runs of {self.span}"
