"""Matrix products on the ordinary arithmetic units, for any shape, type and card."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.index import Index, unflatten
from graphc.ir.scalar import Given, loads_in
from graphc.kernels.layout import THREADS, Layout, ceil_div, dividing
from graphc.kernels.writer import PartTracer, Sweep, Writer, vector_index
from graphc.passes.part import Part

_VECTOR = 4


@dataclass(frozen=True)
class Tile:
    """A block's share of the product, and a thread's share of that."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def slices(self) -> int:
        """A small tile needs few threads, so teams of them each take a slice of the depth."""
        return THREADS * self.thread_rows * self.thread_columns // (self.rows * self.columns)


_TILES = {
    4: [
        Tile(128, 128, 16, 8, 8),
        Tile(128, 64, 16, 8, 4),
        Tile(64, 128, 16, 4, 8),
        Tile(64, 64, 32, 8, 4),
        Tile(64, 32, 32, 8, 4),
        Tile(32, 64, 32, 4, 8),
        Tile(32, 32, 64, 8, 4),
        Tile(32, 16, 64, 4, 4),
        Tile(16, 32, 64, 4, 4),
    ],
    8: [Tile(64, 64, 16, 4, 4), Tile(32, 32, 32, 4, 4)],
}


@dataclass(frozen=True)
class Product:
    """The sizes of `batch` products of (m, k) by (k, n)."""

    batch: int
    m: int
    k: int
    n: int
    dtype: DType

    @staticmethod
    def of(part: Part) -> Product:
        a, b = (part.dag[node].type for node in operands_of(part))
        *batch, m, k = a.extents
        return Product(math.prod(batch), m, k, b.extents[-1], a.dtype)

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        return f"{batch}{self.m} x {self.k} x {self.n}"


@dataclass(frozen=True)
class Loader:
    """The code that fetches one vector of an operand, which lies along k or across it."""

    sweep: Sweep
    is_along_k: bool


@dataclass(frozen=True)
class MatmulLayout(Layout):
    template = "matmul.cu.j2"
    product: Product
    tile: Tile

    @staticmethod
    def choose(part: Part, card: Card) -> MatmulLayout:
        product = Product.of(part)
        tiles = _TILES[dtypes.widened(product.dtype).itemsize]
        return min((MatmulLayout(product, tile) for tile in tiles), key=lambda x: x.cycles(card))

    def cycles(self, card: Card) -> float:
        """An estimate for the busiest multiprocessor: 128 multiply-adds or 6 loads a cycle."""
        tile = self.tile
        per_k = tile.rows * tile.columns / 128 + (tile.rows + tile.columns) / 6
        depth = ceil_div(self.product.k, tile.depth) * tile.depth
        return ceil_div(self.tiles, card.multiprocessors) * (depth * per_k + 1000)

    @property
    def tiles_down(self) -> int:
        return ceil_div(self.product.m, self.tile.rows)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.product.n, self.tile.columns)

    @property
    def tiles(self) -> int:
        return self.product.batch * self.tiles_down * self.tiles_across

    @property
    def resident_blocks(self) -> int:
        return 2 if self.tile.thread_rows * self.tile.thread_columns <= 32 else 1

    @property
    def shared_bytes(self) -> int:
        """Two stages of both panels; later, four rows of every thread's sums."""
        tile = self.tile
        panels = 2 * tile.depth * (tile.rows + tile.columns + 2 * _VECTOR)
        sums = THREADS * _VECTOR * tile.thread_columns
        return max(panels, sums) * dtypes.widened(self.product.dtype).itemsize

    def code(self, part: Part, buffers: Mapping[int, str]) -> dict[str, Any]:
        a, b = operands_of(part)
        return {
            "a": _loader(part, buffers, a, ("row", "k")),
            "b": _loader(part, buffers, b, ("k", "column")),
            "epilogue": epilogue(part, buffers, dividing(_VECTOR, self.product.n)),
        }

    def __str__(self) -> str:
        return f"product {self.product}, in tiles of {self.tile.rows} x {self.tile.columns}"


def operands_of(part: Part) -> list[int]:
    assert part.group.anchor is not None
    return part.dag.operands(part.group.anchor)


def epilogue(part: Part, buffers: Mapping[int, str], width: int) -> Sweep:
    """The members, from the vector `sums` of the product's elements at `row` and `column`."""
    product, tracer = Product.of(part), PartTracer(part)
    row = Index.variable("batch", product.batch) * product.m + Index.variable("row", product.m)
    offset = row * product.n + vector_index("column", product.n, width)
    for member in part.group.members:
        if member == part.group.anchor:
            tracer.define(member, Given(product.dtype, "sums", offset, is_vector=True))
        else:
            tracer.define_maps([member], offset)
    values = [tracer.to_store[node] for node in part.writes]
    sweep = Writer(part, tracer, buffers, values).sweep(width, "row", "column")
    for node, value in zip(part.writes, values, strict=True):
        sweep.store(node, offset, value)
    return sweep


def _loader(part: Part, buffers: Mapping[int, str], node: int, names: tuple[str, str]) -> Loader:
    *batch, rows, columns = part.dag[node].type.extents
    leading = unflatten(Index.variable("batch", math.prod(batch)), batch)
    axes = dict(zip(names, (rows, columns), strict=True))

    # Vectors go along whichever axis is contiguous in memory.
    probe = PartTracer(part).read(
        node, (*leading, *(Index.variable(*axis) for axis in axes.items()))
    )
    terms = (term for load in loads_in(probe) for term in load.offset.terms)
    contiguous = {name for atom, scale in terms if abs(scale) == 1 for name in atom.variables}
    along = names[0] if contiguous & set(names) == {names[0]} else names[1]
    width = dividing(_VECTOR, axes[along])

    tracer = PartTracer(part)
    position = (vector_index(name, axes[name], width if name == along else 1) for name in names)
    value = tracer.read(node, (*leading, *position))
    sweep = Writer(part, tracer, buffers, [value]).sweep(width, *names)
    sweep.assign(sweep.element_of("values"), sweep.value(value))
    return Loader(sweep, along == "k")
