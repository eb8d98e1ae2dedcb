"""A radix sort of long lists, least significant digit first.

In each pass, a block counts the digits in each tile. Running totals of those counts then tell
another block where the tile's keys go. Neighbouring tiles run together, and write side by side.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import reader_of
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.index import Index
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.kernels.config import KernelConfig, ceil_div
from graphc.kernels.sort.reading import key_and_result
from graphc.kernels.sort.tiles import DIGIT_BITS, DIGITS, RESIDENT_BLOCKS, TILE, ranking_bytes
from graphc.ops.core import Value
from graphc.ops.reduce import CumulativeSum
from graphc.ops.slicing import pad
from graphc.ops.sort_keys import WORD

_LONGEST_RUN = 32  # tiles whose counts one level adds up


@dataclass(frozen=True)
class RadixPass(Op):
    """Keys in the stable order of one digit.

    The other operands count each digit in the tiles before each tile, and in the whole list.
    """

    name, kind = "radix_pass", Kind.ANCHOR
    shift: int  # of the digit within the code

    def infer(self, keys: TensorType, *counts: TensorType) -> TensorType:
        return keys

    def reference(self, keys: np.ndarray, *counts: np.ndarray) -> np.ndarray:
        return np.take_along_axis(keys, np.argsort(self._digits(keys), kind="stable"), -1)

    def _digits(self, keys: np.ndarray) -> np.ndarray:
        codes = (keys >> WORD) + (1 << WORD - 1)
        return (codes >> self.shift).astype(np.uint8)


class DigitCounts(RadixPass):
    """For each list, tile and digit, the number of keys."""

    name = "digit_counts"

    def infer(self, keys: TensorType, *counts: TensorType) -> TensorType:
        tiles = ceil_div(keys.extents[-1], TILE)
        return TensorType((*keys.shape[:-1], tiles, DIGITS), dtypes.INT32)

    def reference(self, keys: np.ndarray, *counts: np.ndarray) -> np.ndarray:
        type_, count = self.infer(TensorType(keys.shape, keys.dtype)), keys.shape[-1]
        tiles = np.arange(keys.size // count)[:, None] * type_.shape[-2] + np.arange(count) // TILE
        bins = tiles * DIGITS + self._digits(keys).reshape(-1, count)
        found = np.bincount(bins.ravel(), minlength=type_.count)
        return found.astype(type_.dtype).reshape(type_.extents)


def in_passes(keys: Value, bits: range) -> Value:
    """Sort stably by these bits of the keys' codes."""
    for shift in bits[::DIGIT_BITS]:
        counts = keys.graph.apply(DigitCounts(shift), keys)
        keys = keys.graph.apply(RadixPass(shift), keys, *_running_totals(counts))
    return keys


def _running_totals(counts: Value) -> tuple[Value, Value]:
    """Return the sums over the tiles before each, and over all. Two levels keep the runs short."""
    tiles, apply = counts.type.extents[-2], counts.graph.apply
    if tiles <= _LONGEST_RUN:
        totals = apply(CumulativeSum(1), counts := counts.reshape(-1, tiles, DIGITS))
        return totals - counts, totals[:, -1]
    run = math.isqrt(tiles - 1) + 1
    padded = pad(counts.reshape(-1, tiles, DIGITS), [(0, 0), (0, -tiles % run), (0, 0)])
    runs = padded.reshape(padded.shape[0], -1, run, DIGITS)
    within = apply(CumulativeSum(2), runs)
    across = apply(CumulativeSum(1), within[:, :, -1:])
    before = across - within[:, :, -1:] + within - runs
    return before.reshape(padded.shape)[:, :tiles], across[:, -1, 0]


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
        return self.lists * ceil_div(self.count, TILE)

    @property
    def shared_bytes(self) -> int:
        return 4 * DIGITS if self.only_counts else ranking_bytes(TILE)

    @property
    def resident_blocks(self) -> int:
        return RESIDENT_BLOCKS

    @property
    def shares_launches(self) -> bool:
        return self.only_counts  # a pass has no register to spare

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        code, digit = (
            key_and_result(fusion, buffers, self.lists, self.count),
            Index.variable("at", DIGITS),
        )
        rows = Index.variable("tile", self.tiles), Index.variable("list", self.lists)
        nodes = fusion.dag.operands(fusion.group.leader)[1:]
        for name, node, row in zip(("before", "total"), nodes, rows, strict=False):
            code[name] = reader_of(fusion, buffers, node, row * DIGITS + digit, 1, "at")
        return code

    def __str__(self) -> str:
        what = "digit counts" if self.only_counts else "radix pass"
        keys = f"{self.lists} lists of " * (self.lists > 1) + f"{self.count} keys"
        return f"{what} of {keys}, by bits {self.op.shift} to {self.op.shift + DIGIT_BITS - 1}"
