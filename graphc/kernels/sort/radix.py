"""A radix sort of long lists, least significant digit first.

In each pass, blocks count the digits in their chunks of the list. Running totals of those counts
then tell each block where its keys go.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.card import Card
from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.kernels.config import KernelConfig, ceil_div
from graphc.kernels.sort.reading import key_and_result
from graphc.kernels.sort.tiles import DIGIT_BITS, DIGITS, RESIDENT_BLOCKS, TILE, ranking_bytes
from graphc.ops.core import Value
from graphc.ops.reduce import CumulativeSum
from graphc.ops.sort_keys import WORD


@dataclass(frozen=True)
class RadixPass(Op):
    """Keys in the stable order of one digit, given the running totals of their `DigitCounts`."""

    name, kind = "radix_pass", Kind.ANCHOR
    shift: int  # of the digit within the code
    chunk: int  # keys to a block

    def infer(self, keys: TensorType, *totals: TensorType) -> TensorType:
        return keys

    def reference(self, keys: np.ndarray, *totals: np.ndarray) -> np.ndarray:
        return np.take_along_axis(keys, np.argsort(self._digits(keys), kind="stable"), -1)

    def rereads(self, slot: int) -> bool:
        return slot == 1

    def _digits(self, keys: np.ndarray) -> np.ndarray:
        codes = (keys >> WORD) + (1 << WORD - 1)
        return (codes >> self.shift).astype(np.uint8)


class DigitCounts(RadixPass):
    """For each list, digit and chunk, the number of keys."""

    name = "digit_counts"

    def infer(self, keys: TensorType, *totals: TensorType) -> TensorType:
        chunks = ceil_div(keys.extents[-1], self.chunk)
        return TensorType((*keys.shape[:-1], DIGITS, chunks), dtypes.INT32)

    def reference(self, keys: np.ndarray, *totals: np.ndarray) -> np.ndarray:
        type_, count = self.infer(TensorType(keys.shape, keys.dtype)), keys.shape[-1]
        lists = np.arange(keys.size // count)[:, None] * DIGITS
        rows = lists + self._digits(keys).reshape(-1, count)
        bins = rows * type_.extents[-1] + np.arange(count) // self.chunk
        counts = np.bincount(bins.ravel(), minlength=type_.count)
        return counts.astype(type_.dtype).reshape(type_.extents)


def in_passes(keys: Value, bits: int, card: Card) -> Value:
    graph, count = keys.graph, keys.type.extents[-1]
    chunks = max(card.multiprocessors * RESIDENT_BLOCKS // (keys.type.count // count), 1)
    chunk = ceil_div(count, chunks * TILE) * TILE
    for shift in range(0, bits, DIGIT_BITS):
        totals = graph.apply(CumulativeSum(keys.ndim), graph.apply(DigitCounts(shift, chunk), keys))
        keys = graph.apply(RadixPass(shift, chunk), keys, totals)
    return keys


@dataclass(frozen=True)
class RadixConfig(KernelConfig):
    template, header = "sort/radix.cu.j2", "sort/radix_sort.cuh"
    expansion = 4

    lists: int
    count: int  # of keys in each
    op: RadixPass

    @property
    def only_counts(self) -> bool:
        return isinstance(self.op, DigitCounts)

    @property
    def tiles(self) -> int:
        return self.lists * ceil_div(self.count, self.op.chunk)

    @property
    def shared_bytes(self) -> int:
        return 4 * DIGITS if self.only_counts else ranking_bytes(TILE)

    @property
    def resident_blocks(self) -> int:
        return RESIDENT_BLOCKS

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        totals = [buffers[node] for node in fusion.dag.operands(fusion.group.leader)[1:]]
        return key_and_result(fusion, buffers, self.lists, self.count) | {"totals": totals}

    def __str__(self) -> str:
        what = "digit counts" if self.only_counts else "radix pass"
        keys = f"{self.lists} lists of " * (self.lists > 1) + f"{self.count} keys"
        return f"{what} of {keys}, by bits {self.op.shift} to {self.op.shift + DIGIT_BITS - 1}"
