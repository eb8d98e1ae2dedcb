"""The tiles that each engine offers, and a model of the cycles that a product takes with each.

`python -m benchmarks.tiles` sets the model beside measured times.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from graphc.card import LOAD_CYCLES, Card
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.types import TensorType
from graphc.ops.tiled import Engine, TiledProduct
from graphc.passes.part import Part

LINE_BYTES = 128  # of k, in one stage of a tensor-core pipeline
STRIP_BYTES = 16 * 256  # in which a warp hands its sums to the epilogue
_WGMMA_EFFICIENCY = 0.928  # the part of the tensor cores' peak that it reaches
_COPY_CYCLES = {False: 2, True: 3.3}  # of the copy engine for a line, by whether it straddles


@dataclass(frozen=True)
class Product:
    """`batch` products of (m, k) by (k, n), each summed in pieces of k."""

    batch: int
    m: int
    k: int
    n: int
    dtype: DType
    engine: Engine
    piece: int
    planes: int = 1  # of each operand: two for a high and a low part
    straddles: tuple[bool, bool] = (False, False)  # whether a's and b's lines cross those of L2

    @staticmethod
    def plain(a: TensorType, b: TensorType) -> Product:
        *batch, m, k = a.extents
        return Product(math.prod(batch), m, k, b.extents[-1], a.dtype, Engine.FMA, k)

    @staticmethod
    def of(part: Part, node: int | None = None) -> Product:
        node = part.products[0] if node is None else node
        op = part.dag[node].op
        assert isinstance(op, TiledProduct)
        a, b, *lows = (part.dag[each].type for each in part.dag.operands(node))
        plain = Product.plain(a, b)
        sizes = plain.batch, plain.m, plain.k, plain.n
        return Product(*sizes, a.dtype, op.engine, op.piece, 2 if lows else 1)

    @property
    def pieces(self) -> int:
        return math.ceil(self.k / self.piece)

    @property
    def is_split(self) -> bool:
        """Whether it is made of three TF32 products."""
        return self.planes > 1 or (self.engine, self.dtype) == (Engine.DIRECT, dtypes.FLOAT32)

    @property
    def result(self) -> DType:
        return self.dtype if self.pieces == 1 else dtypes.widened(self.dtype)

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        pieces = f", k in {self.pieces} pieces" if self.pieces > 1 else ""
        return f"{batch}{self.m} x {self.k} x {self.n}{pieces}"


@dataclass(frozen=True)
class Tile(ABC):
    """A block's share of a product."""

    rows: int
    columns: int

    def depth(self, product: Product) -> int:
        """The share of k that one step takes."""
        return LINE_BYTES // product.dtype.itemsize

    def steps(self, product: Product) -> int:
        return math.ceil(product.piece / self.depth(product))

    def tiles_down(self, product: Product) -> int:
        return math.ceil(product.m / self.rows)

    def count(self, product: Product) -> int:
        across = math.ceil(product.n / self.columns)
        return product.batch * product.pieces * self.tiles_down(product) * across

    def cycles(self, product: Product, card: Card) -> float:
        waves = math.ceil(self.count(product) / card.multiprocessors)
        elements = product.batch * product.planes * product.k * (product.m + product.n)
        reading = elements * product.dtype.itemsize / (card.memory_rate * card.multiprocessors)
        # The small second term makes a difference between tiles that memory bounds alike.
        computing = self.startup + waves * self.own_cycles(product, card)
        return max(computing, reading + self.startup) + computing / 16

    @property
    def startup(self) -> int:
        return 0

    @property
    def order(self) -> object:
        """Tiles of one engine give the same bits if this is equal."""
        return None

    def fits(self, product: Product, card: Card) -> bool:
        return True

    @abstractmethod
    def own_cycles(self, product: Product, card: Card) -> float: ...

    def _tensor_step(
        self, product: Product, card: Card, rate: float, lines: float, least: float = 0
    ) -> float:
        """One step's cycles, given multiply-adds a cycle and the lines that come from L2."""
        terms = self.rows * self.columns * self.depth(product) * (2 * product.planes - 1)
        loading = product.planes * lines * LINE_BYTES / card.architecture.l2_rate
        # Even loads that are hidden take power, which the arithmetic then lacks.
        return max(terms / rate, loading, least) + loading / 8


@dataclass(frozen=True)
class FmaTile(Tile):
    step: int
    thread_rows: int
    thread_columns: int

    def depth(self, product: Product) -> int:
        return self.step

    @property
    def slices(self) -> int:
        """A small tile needs few threads, so teams of them each take a slice of every step."""
        return 256 * self.thread_rows * self.thread_columns // (self.rows * self.columns)

    @property
    def order(self) -> object:
        return (self.slices, self.step) if self.slices > 1 else None

    def own_cycles(self, product: Product, card: Card) -> float:
        rate = card.fma_rate(product.dtype)
        per_k = self.rows * self.columns / rate + (self.rows + self.columns) / 6  # 6 loads a cycle
        return self.steps(product) * self.step * per_k + 1000


@dataclass(frozen=True)
class WarpTile(Tile):
    warps_down: int  # of eight

    def stage_bytes(self, product: Product) -> int:
        """With the padding of templates/include/warp_product.cuh, whichever way the lines run."""
        depth, size = self.depth(product), product.dtype.itemsize
        panels = ((x + 8) * depth * size + x * 32 for x in (self.rows, self.columns))
        return product.planes * sum(panels)

    def stages(self, product: Product, card: Card) -> int:
        return min(card.shared_bytes // self.stage_bytes(product), 4)

    def fits(self, product: Product, card: Card) -> bool:
        words = (2 * product.planes - 1) * dtypes.widened(product.dtype).itemsize // 4
        return self.rows * self.columns * words <= 128 * 256 and self.stages(product, card) >= 2

    def own_cycles(self, product: Product, card: Card) -> float:
        rate = card.mma_rate(product.dtype)
        step = self._tensor_step(product, card, rate, self.rows + self.columns) + 250
        return self.steps(product) * step + 1500 + self.rows * self.columns / 8


@dataclass(frozen=True)
class WarpgroupTile(Tile):
    cluster: int = 1  # blocks, one below the other, that share their loads of b
    takes_turns: bool = False  # two warpgroups have whole tiles, and hide each other's epilogues

    @property
    def startup(self) -> int:
        return 2500 + 800 * (self.cluster - 1)

    def tiles_down(self, product: Product) -> int:
        return math.ceil(product.m / (self.rows * self.cluster)) * self.cluster

    def stage_bytes(self, product: Product) -> int:
        return product.planes * (self.rows + self.columns) * LINE_BYTES

    @property
    def spare_bytes(self) -> int:
        """A strip for each consumer warp, and the barriers."""
        return self.rows // 16 * STRIP_BYTES + 256

    def stages(self, product: Product, card: Card) -> int:
        return min((card.shared_bytes - self.spare_bytes) // self.stage_bytes(product), 8)

    def fits(self, product: Product, card: Card) -> bool:
        # Or the sums would not fit the registers.
        return self.columns * product.planes * (1 + self.takes_turns) <= 256

    def own_cycles(self, product: Product, card: Card) -> float:
        # A narrow tile reads shared memory as fast as that can go.
        peak = card.architecture.tensor16 * 2 / product.dtype.itemsize
        rate = _WGMMA_EFFICIENCY * peak * self.columns / (self.columns + 12)
        for_a, for_b = (product.planes * _COPY_CYCLES[each] for each in product.straddles)
        copying = self.rows * for_a + self.columns * for_b
        lines = self.rows + self.columns / self.cluster
        step = self._tensor_step(product, card, rate, lines, copying)
        finishing = self.rows * self.columns * product.result.itemsize / 24
        multiplying = self.steps(product) * step
        if not self.takes_turns:
            return multiplying + finishing + 300
        # Half of the warps finish a tile, and a block's last one is not hidden.
        waves = math.ceil(self.count(product) / card.multiprocessors)
        return max(multiplying, multiplying / 2 + finishing) + 2 * finishing / waves + 100


@dataclass(frozen=True)
class DirectTile(Tile):
    warp_rows: int
    warp_columns: int

    @property
    def slices(self) -> int:
        """Of k, among the eight warps."""
        return 8 * self.warp_rows * self.warp_columns // (self.rows * self.columns)

    @property
    def order(self) -> object:
        return self.slices

    @property
    def patch_lines(self) -> tuple[int, int]:
        return self.warp_rows // 8, self.warp_columns // 8

    @property
    def sums_bytes(self) -> int:
        return self.slices * self.rows * (self.columns + 4) * 4

    def patch_words(self, product: Product, slot: int) -> int:
        return self.patch_lines[slot] * product.dtype.itemsize

    def depth(self, product: Product) -> int:
        return 16 * self.slices

    def step_cycles(self, product: Product, card: Card, lines: int) -> float:
        """If so many of the operands' lines come from L2."""
        rate = card.mma_rate(product.dtype) / (3 if product.is_split else 1)
        computing = self.rows * self.columns * self.depth(product) / rate
        preparing = sum(self.patch_lines) * (40 if product.is_split else 12)
        loading = lines * self.depth(product) * product.dtype.itemsize / card.architecture.l2_rate
        return max(computing + preparing, loading)

    def own_cycles(self, product: Product, card: Card) -> float:
        step = max(self.step_cycles(product, card, self.rows + self.columns), LOAD_CYCLES)
        return self.steps(product) * step + 1200 + self.rows * self.columns / 6


_FMA_TILES = {
    4: [
        FmaTile(128, 128, 16, 8, 8),
        FmaTile(128, 64, 16, 8, 4),
        FmaTile(64, 128, 16, 4, 8),
        FmaTile(64, 64, 32, 8, 4),
        FmaTile(64, 32, 32, 8, 4),
        FmaTile(32, 64, 32, 4, 8),
        FmaTile(32, 32, 64, 8, 4),
        FmaTile(32, 16, 64, 4, 4),
        FmaTile(16, 32, 64, 4, 4),
    ],
    8: [FmaTile(64, 64, 16, 4, 4), FmaTile(32, 32, 32, 4, 4)],
}
_WARP_TILES = [
    WarpTile(128, 256, 2),
    WarpTile(128, 128, 2),
    WarpTile(128, 64, 4),
    WarpTile(64, 64, 2),
    WarpTile(32, 64, 2),
    WarpTile(16, 128, 1),
]
_WARPGROUP_TILES = [
    *(WarpgroupTile(128, columns, cluster) for columns in (256, 192, 128) for cluster in (2, 1)),
    *(WarpgroupTile(128, 128, cluster, takes_turns=True) for cluster in (2, 1)),
    WarpgroupTile(128, 64),
    *(WarpgroupTile(64, columns) for columns in (256, 128, 64)),
]


_DIRECT_TILES = [
    *(DirectTile(*shape, 32, 32) for shape in ((64, 128), (64, 64), (32, 64), (64, 32), (32, 32))),
    *(DirectTile(*shape, *shape) for shape in ((16, 32), (32, 16), (16, 16), (32, 8), (16, 8))),
    *(DirectTile(*shape, 16, 8) for shape in ((16, 32), (16, 64), (32, 32))),
]


def candidates(product: Product, card: Card) -> list[Tile]:
    tiles: dict[Engine, Sequence[Tile]] = {
        Engine.FMA: _FMA_TILES[max(product.dtype.itemsize, 4)],
        Engine.WARP: _WARP_TILES,
        Engine.DIRECT: _DIRECT_TILES,
        Engine.WARPGROUP: _WARPGROUP_TILES,
    }
    return [tile for tile in tiles[product.engine] if tile.fits(product, card)]


@functools.lru_cache(maxsize=4096)
def best_tile(product: Product, card: Card) -> tuple[Tile, float]:
    """With its cycles."""
    timed = ((tile, tile.cycles(product, card)) for tile in candidates(product, card))
    return min(timed, key=lambda pair: pair[1])
