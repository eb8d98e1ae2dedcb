"""What the families of matrix products share: the grid of tiles, loaders, and the epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

from graphc.ir.index import Index, unflatten
from graphc.ir.scalar import Given, loads_in
from graphc.kernels.buffers import Buffers
from graphc.kernels.layout import Layout, ceil_div, dividing
from graphc.kernels.writer import PartTracer, Sweep, Writer, vector_index
from graphc.passes.part import Part
from graphc.passes.tiles import Product, Tile

_Tile = TypeVar("_Tile", bound=Tile)
VECTOR = 4  # elements that a loader fetches
_EARLY_WORDS = 64  # of a thread's registers


@dataclass(frozen=True)
class Loader:
    """The code that fetches one vector of an operand, which lies along k or across it."""

    sweep: Sweep
    is_along_k: bool


@dataclass(frozen=True)
class ProductLayout(Layout, Generic[_Tile]):
    """In the templates, `batch` counts every piece of every product."""

    expansion = 8  # the headers unroll the epilogue
    product: Product
    tile: _Tile

    @property
    def depth(self) -> int:
        return self.tile.depth(self.product)

    @property
    def steps(self) -> int:
        return self.tile.steps(self.product)

    @property
    def tiles_down(self) -> int:
        return self.tile.tiles_down(self.product)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.product.n, self.tile.columns)

    @property
    def tiles(self) -> int:
        return self.tile.count(self.product)

    def epilogue(self, part: Part, buffers: Buffers, width: int, is_once: bool = False) -> Sweep:
        """The members, from the vector `sums` of the product's elements at `row` and `column`."""
        product, tracer = self.product, PartTracer(part)
        batch = Index.variable("batch", product.batch * product.pieces)
        row = batch * product.m + Index.variable("row", product.m)
        offset = row * product.n + vector_index("column", product.n, width)
        for member in part.group.members:
            if member in part.products:
                name = sums_name(part.products.index(member))
                sums = Given(product.result, name, offset, is_vector=True)
                # `deliver_strip` has rounded them.
                tracer.define(member, sums, is_rounded=not product.engine.takes_views)
            else:
                tracer.define_maps([member], offset)
        values = [tracer.to_store[node] for node in part.writes]
        sweep = Writer(part, tracer, buffers, values).sweep(width, "row", "column", is_once=is_once)
        sweep.load_early()
        for node, value in zip(part.writes, values, strict=True):
            sweep.store(node, offset, value)
        return sweep

    def __str__(self) -> str:
        product, tile = self.product, self.tile
        engine = "3 x TF32 " * product.is_split + product.engine.value
        return f"product {product}, by {engine} in tiles of {tile.rows} x {tile.columns}"


def streamed_by_epilogue(part: Part) -> list[int]:
    """The arrays of which it loads an element for each of the product's."""
    whole = {x.source for x in part.group.reads if x.is_of_same_element(part.dag)}
    return [node for node in part.reads if node in whole]


def overlap_of(part: Part, width: int, most: int) -> int:
    """For how many vectors the epilogue can have its loads under way at once."""
    sizes = (part.dag[node].type.dtype.itemsize for node in streamed_by_epilogue(part))
    words = sum(ceil_div(width * size, 4) for size in sizes)
    fitting = (count for count in (8, 4, 2) if 0 < count * words <= _EARLY_WORDS)
    return min(next(fitting, 1), most)


def sums_name(number: int) -> str:
    return f"sums{number or ''}"


def loader_of(
    part: Part, buffers: Buffers, node: int, slot: int, pieces: int, widest_across: int = VECTOR
) -> Loader:
    names = ("row", "k") if slot == 0 else ("k", "column")
    leading = matrix_of(part, node, pieces)
    axes = dict(zip(names, part.dag[node].type.extents[-2:], strict=True))

    # Vectors go along whichever axis is contiguous in memory.
    position = [Index.variable(*axis) for axis in axes.items()]
    probe = PartTracer(part).read(node, (*leading, *position))
    terms = (term for load in loads_in(probe) for term in load.offset.terms)
    contiguous = {name for atom, scale in terms if abs(scale) == 1 for name in atom.variables}
    along = names[0] if contiguous & set(names) == {names[0]} else names[1]
    width = dividing(VECTOR if along == "k" else widest_across, axes[along])

    tracer = PartTracer(part)
    position = [vector_index(name, axes[name], width if name == along else 1) for name in names]
    value = tracer.read(node, (*leading, *position))
    sweep = Writer(part, tracer, buffers, [value]).sweep(width, *names)
    sweep.assign(sweep.element_of("values"), sweep.value(value))
    return Loader(sweep, along == "k")


def matrix_of(part: Part, node: int, pieces: int) -> tuple[Index, ...]:
    """The position of the operand's matrix that `batch` stands for."""
    batch = part.dag[node].type.extents[:-2]
    return unflatten(Index.variable("batch", math.prod(batch) * pieces) // pieces, batch)


def operands_of(part: Part) -> list[int]:
    assert part.group.anchor is not None
    return part.dag.operands(part.group.anchor)
