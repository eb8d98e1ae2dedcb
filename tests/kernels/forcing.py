"""Making every product take one engine or tile, whatever the model would choose."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from graphc.kernels.gemm import float16, tiles
from graphc.kernels.gemm import lowering as engines
from graphc.kernels.gemm.ops import Engine

ENGINES = {
    tiles.FmaTile: Engine.FMA,
    tiles.DirectTile: Engine.DIRECT,
    tiles.DirectWgmmaTile: Engine.DIRECT,
    tiles.TallTile: Engine.TALL,
    tiles.MmaTile: Engine.MMA,
    tiles.WgmmaTile: Engine.WGMMA,
}


@contextmanager
def forcing(engine, tile=None, k_per_split=None):
    def ways(plain, precision, card, has_wgmma, *_):
        if engine is Engine.DIRECT and plain.dtype != "float64":
            return [replace(plain, engine=engine)]
        tall = replace(plain, engine=Engine.TALL)
        is_half = plain.batch == 1 and plain.dtype.name in ("float16", "bfloat16")
        if engine is Engine.TALL and is_half and candidates(tall, card):
            return [tall]
        offered = engines_of(plain, precision, card, has_wgmma and engine is Engine.WGMMA)
        return [plain] if engine.takes_views else list(offered)[1:2]

    def splits(whole):
        if whole.engine is Engine.TALL:
            return [whole]
        return [replace(whole, k_per_split=min(k_per_split or whole.k, whole.k))]

    def only(product, card):
        return [tile] if tile else candidates(product, card)

    engines_of, candidates = engines._engines, tiles.candidates
    with (
        mock.patch.multiple(engines, _engines=ways, _splits=splits),
        mock.patch.object(tiles, "candidates", only),
        mock.patch.object(float16, "_is_faster", return_value=False),
        mock.patch("graphc.kernels.gemm.skinny.lowering._MOST_ROWS", 0),
    ):
        tiles.best_tile.cache_clear()
        try:
            yield
        finally:
            tiles.best_tile.cache_clear()


@contextmanager
def forcing_3xfp16():
    with (
        mock.patch.multiple(float16, _is_faster=lambda *_: True, _LEAST_SIZE=1),
        mock.patch("graphc.kernels.gemm.skinny.lowering._MOST_ROWS", 0),
    ):
        yield


@contextmanager
def forcing_depthwise(tile):
    with (
        mock.patch("graphc.kernels.depthwise.lowering.ranked_tiles", return_value=[tile]),
        mock.patch("graphc.kernels.depthwise.family.ranked_tiles", return_value=[tile]),
    ):
        yield
