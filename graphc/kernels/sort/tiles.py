"""Sorts within a block: of several short lists, of one tile, or of a tile's least keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.kernels.config import THREADS, WARP, KernelConfig, ceil_div
from graphc.kernels.sort.reading import key_and_result

TILE = 16 * THREADS  # keys
MOST_COUNTED = 128  # keys that are ranked by counting those below each
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
KEY_BYTES = 8
RESIDENT_BLOCKS = 3  # of those that rank by digits


def ranking_bytes(keys: int) -> int:
    """Return the shared memory in which a block ranks so many keys by a digit."""
    return KEY_BYTES * keys + 4 * ((THREADS // WARP + 1) * DIGITS + THREADS // WARP)


@dataclass(frozen=True)
class TileSort(Op):
    """Each tile of keys along the last axis in order; with `keep`, only its least so many."""

    name, kind = "tile_sort", Kind.ANCHOR
    bits: int
    keep: int | None = None

    def infer(self, keys: TensorType) -> TensorType:
        return TensorType((*keys.shape[:-1], self.kept_of(keys.extents[-1])), keys.dtype)

    def reference(self, keys: np.ndarray) -> np.ndarray:
        tiles = (keys[..., start : start + TILE] for start in range(0, keys.shape[-1], TILE))
        return np.concatenate([np.sort(tile)[..., : self.keep] for tile in tiles], -1)

    def kept_of(self, count: int) -> int:
        keep = self.keep or TILE
        return count // TILE * keep + min(count % TILE, keep)


@dataclass(frozen=True)
class TileConfig(KernelConfig):
    template, header = "sort/tiles.cu.j2", "sort/tile_sort.cuh"
    expansion = 4

    lists: int
    count: int  # of keys in each
    op: TileSort

    @property
    def method(self) -> str:
        return "selection" if self.op.keep else "radix" if self.count > MOST_COUNTED else "counting"

    @property
    def per_thread(self) -> int:
        return ceil_div(min(self.count, TILE), THREADS)

    @property
    def tiles(self) -> int:
        if self.method == "counting":
            return ceil_div(self.lists, THREADS // self.count)
        return self.lists * ceil_div(self.count, TILE)

    @property
    def resident_blocks(self) -> int | None:
        return RESIDENT_BLOCKS if self.method == "radix" else None

    @property
    def shares_launches(self) -> bool:
        return self.method != "radix"  # which has no register to spare

    @property
    def shared_bytes(self) -> int:
        if self.op.keep:
            return KEY_BYTES * (THREADS + 1 + self.op.keep * self.per_thread) + 4 * THREADS // WARP
        if self.method == "radix":
            return ranking_bytes(self.per_thread * THREADS)
        return KEY_BYTES * THREADS

    def code(self, fusion: Fusion, buffers: Buffers) -> dict[str, Any]:
        return key_and_result(fusion, buffers, self.lists, self.count)

    def __str__(self) -> str:
        keys = f"{self.lists} lists of " * (self.lists > 1) + f"{self.count} keys"
        if self.op.keep:
            return f"the least {self.op.keep} in each tile of {keys}"
        return f"{self.method} sort of {keys}"
