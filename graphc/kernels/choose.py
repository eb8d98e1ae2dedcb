"""Which family computes a part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from graphc.card import Card
from graphc.kernels.attention import AttentionLayout
from graphc.kernels.custom import CustomLayout
from graphc.kernels.direct import DirectLayout
from graphc.kernels.layout import Layout
from graphc.kernels.map import MapLayout
from graphc.kernels.matmul import MatmulLayout
from graphc.kernels.reduction import ReductionLayout
from graphc.kernels.rows import RowsLayout
from graphc.kernels.running_total import RunningTotalLayout
from graphc.kernels.sort import SortLayout
from graphc.kernels.tensor_cores import WarpgroupLayout, WarpLayout, straddling
from graphc.kernels.transposing import TransposingLayout
from graphc.ops.attention import Attention
from graphc.ops.custom import CustomKernel
from graphc.ops.loop import Loop
from graphc.ops.reduce import CumulativeSum
from graphc.ops.rows import Put, Sort, Totals
from graphc.ops.tiled import Engine, TiledProduct
from graphc.passes import tiles
from graphc.passes.part import Part
from graphc.passes.tiles import DirectTile, FmaTile, Product, Tile, WarpgroupTile, WarpTile


def choose_layout(part: Part, card: Card, winners: Mapping[str, str] | None) -> Layout:
    """`winners` has the name of the fastest tile for each product that has been tuned."""
    match part.anchor:
        case TiledProduct():
            best, *others = equivalent_tiles(part, card)
            winner = None if winners is None else winners.get(part.fingerprint)
            return product_layout(part, next((x for x in others if repr(x) == winner), best), card)
        case Loop(way=Layout() as persistent):
            return persistent
        case Attention() as attention:
            return AttentionLayout.choose(part, attention, card)
        case CustomKernel() as own:
            return CustomLayout.choose(part, own, card)
        case Sort() as sort:
            return SortLayout.choose(part, sort)
        case Totals() | Put() as rows:
            return RowsLayout.choose(part, rows)
        case CumulativeSum() as total:
            return RunningTotalLayout.choose(part, total)
    if part.group.lines is not None:
        return ReductionLayout.choose(part, part.group.lines, card)
    return TransposingLayout.choose(part) or MapLayout.choose(part)


def equivalent_tiles(part: Part, card: Card) -> list[Tile]:
    """The model's choice, and then the others that give its bits."""
    product = Product.of(part)
    if product.engine is Engine.WARPGROUP:
        product = replace(product, straddles=straddling(part))
    best, _ = tiles.best_tile(product, card)
    return [
        best,
        *(x for x in tiles.candidates(product, card) if x != best and x.order == best.order),
    ]


def product_layout(part: Part, tile: Tile, card: Card) -> Layout:
    if isinstance(tile, WarpgroupTile):
        return WarpgroupLayout.of(part, tile, card)
    if isinstance(tile, WarpTile):
        return WarpLayout.of(part, tile, card)
    if isinstance(tile, DirectTile):
        return DirectLayout.of(part, tile)
    assert isinstance(tile, FmaTile)
    return MatmulLayout.of(part, tile)
