"""Which family computes a fusion."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from graphc.card import Card
from graphc.fusion.fusion import Fusion
from graphc.kernels.attention.config import AttentionConfig
from graphc.kernels.config import KernelConfig
from graphc.kernels.custom.config import CustomConfig
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.direct import DirectConfig
from graphc.kernels.gemm.fma import FmaConfig
from graphc.kernels.gemm.ops import Engine, Gemm
from graphc.kernels.gemm.tensor_cores import MmaConfig, WgmmaConfig, straddling
from graphc.kernels.gemm.tiles import DirectTile, FmaTile, GemmProblem, MmaTile, Tile, WgmmaTile
from graphc.kernels.pointwise.config import MapConfig
from graphc.kernels.pointwise.transpose import TransposeConfig
from graphc.kernels.reduce.config import ReduceConfig
from graphc.kernels.reduce.cumsum import CumsumConfig
from graphc.kernels.scatter.config import ScatterConfig
from graphc.kernels.sort.config import SortConfig
from graphc.loops.op import Loop
from graphc.ops.attention import Attention
from graphc.ops.custom import CustomKernel
from graphc.ops.reduce import CumulativeSum
from graphc.ops.scatter_rows import ScatterRows, SegmentSum, Sort


def choose_config(fusion: Fusion, card: Card, winners: Mapping[str, str] | None) -> KernelConfig:
    """`winners` has the name of the fastest tile for each product that has been tuned."""
    match fusion.anchor:
        case Gemm():
            best, *others = equivalent_tiles(fusion, card)
            winner = None if winners is None else winners.get(fusion.fingerprint)
            return gemm_config(fusion, next((x for x in others if repr(x) == winner), best), card)
        case Loop(strategy=KernelConfig() as persistent):
            return persistent
        case Attention() as attention:
            return AttentionConfig.choose(fusion, attention, card)
        case CustomKernel() as own:
            return CustomConfig.choose(fusion, own, card)
        case Sort() as sort:
            return SortConfig.choose(fusion, sort)
        case SegmentSum() | ScatterRows() as rows:
            return ScatterConfig.choose(fusion, rows)
        case CumulativeSum() as total:
            return CumsumConfig.choose(fusion, total)
    if fusion.group.lines is not None:
        return ReduceConfig.choose(fusion, fusion.group.lines, card)
    return TransposeConfig.choose(fusion) or MapConfig.choose(fusion)


def equivalent_tiles(fusion: Fusion, card: Card) -> list[Tile]:
    """The model's choice, and then the others that give its bits."""
    problem = GemmProblem.of(fusion)
    if problem.engine is Engine.WGMMA:
        problem = replace(problem, straddles=straddling(fusion))
    best, _ = tiles.best_tile(problem, card)
    return [
        best,
        *(x for x in tiles.candidates(problem, card) if x != best and x.order == best.order),
    ]


def gemm_config(fusion: Fusion, tile: Tile, card: Card) -> KernelConfig:
    if isinstance(tile, WgmmaTile):
        return WgmmaConfig.of(fusion, tile, card)
    if isinstance(tile, MmaTile):
        return MmaConfig.of(fusion, tile, card)
    if isinstance(tile, DirectTile):
        return DirectConfig.of(fusion, tile)
    assert isinstance(tile, FmaTile)
    return FmaConfig.of(fusion, tile)
