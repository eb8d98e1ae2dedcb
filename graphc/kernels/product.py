"""What the three families of matrix products share: the grid of tiles, and the epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from graphc.ir.index import Index
from graphc.ir.scalar import Given
from graphc.kernels.layout import Layout, ceil_div
from graphc.kernels.writer import PartTracer, Sweep, Writer, vector_index
from graphc.passes.part import Part
from graphc.passes.tiles import Product, Tile

_Tile = TypeVar("_Tile", bound=Tile)


@dataclass(frozen=True)
class ProductLayout(Layout, Generic[_Tile]):
    """In the templates, `batch` counts every piece of every product."""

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

    def epilogue(self, part: Part, buffers: Mapping[int, str], width: int) -> Sweep:
        """The members, from the vector `sums` of the product's elements at `row` and `column`."""
        product, tracer = self.product, PartTracer(part)
        batch = Index.variable("batch", product.batch * product.pieces)
        row = batch * product.m + Index.variable("row", product.m)
        offset = row * product.n + vector_index("column", product.n, width)
        for member in part.group.members:
            if member == part.group.anchor:
                tracer.define(member, Given(product.result, "sums", offset, is_vector=True))
            else:
                tracer.define_maps([member], offset)
        values = [tracer.to_store[node] for node in part.writes]
        sweep = Writer(part, tracer, buffers, values).sweep(width, "row", "column")
        for node, value in zip(part.writes, values, strict=True):
            sweep.store(node, offset, value)
        return sweep

    def __str__(self) -> str:
        product, tile = self.product, self.tile
        engine = f"3 x TF32 {product.engine.value}" if product.planes > 1 else product.engine.value
        return f"product {product}, by {engine} in tiles of {tile.rows} x {tile.columns}"


def operands_of(part: Part) -> list[int]:
    assert part.group.anchor is not None
    return part.dag.operands(part.group.anchor)
