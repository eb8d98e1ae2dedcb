"""The templates of matrix products, in every tile and layout, against float64."""

import functools
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.card import H100
from graphc.ir import dtypes
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.tensor_cores import WgmmaConfig, straddling
from tests.helpers import TOLERANCES, assert_close, evaluate, integers, normal, plan_of
from tests.kernels.forcing import ENGINES, forcing, forcing_3xfp16

KINDS = {"bfloat16": None, "float16": None, "float32": None, "float64": None, "tf32": "tf32"}
TF32_TOLERANCE = 4e-4  # two operands, each rounded to 11 bits. Truncating them would give 8e-4.
LACKS = {Engine.WGMMA: ["float64"], Engine.DIRECT: ["float64", "tf32"]}
LACKS[Engine.TALL] = ["float32", "float64", "tf32"]
each_engine = pytest.mark.parametrize(
    "engine", dict.fromkeys(ENGINES.values()), ids=lambda engine: engine.name
)


def dtype_of(kind):
    return "float32" if kind == "tf32" else kind


def every_tile():
    for engine in dict.fromkeys(ENGINES.values()):
        for kind in ("float32", "float64") if engine is Engine.FMA else KINDS:
            planes = 2 if kind == "float32" else 1
            product = tiles.GemmProblem(1, 1, 1, 1, np.dtype(dtype_of(kind)), engine, 1, planes)
            if kind not in LACKS.get(engine, ()):
                for number, tile in enumerate(tiles.candidates(product, H100)):
                    is_slow = number % 2 if kind == "bfloat16" else number > 0
                    yield pytest.param(kind, tile, marks=[pytest.mark.slow] * is_slow)


def check(function, arrays, on, kind="float32"):
    expected = function(*(x.astype("float64") for x in arrays))
    results = evaluate(function, *arrays, on=on, precision=KINDS[kind])
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_close(actual, wanted, TOLERANCES.get(kind, TF32_TOLERANCE), f"result {number}")


@pytest.mark.parametrize(("kind", "tile"), list(every_tile()), ids=str)
def test_every_tile_in_every_transposition(kind, tile, cuda_device):
    sizes = [(136, 72, 264), (131, 67, 130)]
    shapes = [shape for m, k, n in sizes for shape in ((m, k), (k, m), (k, n), (n, k))]

    def apply(a, at, b, bt, c, ct, d, dt):
        return [a @ b, at.T @ bt.T, c @ dt.T, ct.T @ d]

    with forcing(ENGINES[type(tile)], tile):
        check(apply, [normal(*x, dtype=dtype_of(kind)) for x in shapes], cuda_device, kind)


@each_engine
@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
def test_batches_slices_and_split_k(kind, engine, cuda_device):
    shapes = [(3, 24, 600), (3, 600, 40), (600, 40), (32, 624)]

    def apply(a, b, shared, wide):
        return [a @ b, shared.T @ b, wide[8:, 16:616] @ shared, wide[::-1, 1:601] @ b[1, :, ::2]]

    with forcing(engine, k_per_split=256):
        check(apply, [normal(*shape, dtype=kind) for shape in shapes], cuda_device, kind)


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_only_stored_halves_skip_their_widening(dtype, cuda_device):
    a, b, ids = normal(24, 72, dtype=dtype), normal(16, 72, dtype=dtype), integers(0, 72, 72)
    views = [lambda a, _: a, lambda a, ids: a[:, ids], lambda a, _: a[:, ::-1]]

    def apply(a, b, ids):
        return [view(a, ids) @ b.T for view in views]

    with forcing(Engine.DIRECT):
        sources = "".join(code.source for code in plan_of(apply, a, b, ids).codes)
        results = evaluate(apply, a, b, ids, on=cuda_device)
    assert sources.count("gc::load_pairs(") == 5  # all but the reversed one: a gather is stored
    for actual, expected in zip(results, apply(a.astype(float), b.astype(float), ids), strict=True):
        assert_close(actual, expected, TOLERANCES[dtype.name])


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_persistent_block_takes_many_tiles(cluster, cuda_device):
    a, b = normal(70, 130, 8, dtype="bfloat16"), normal(70, 8, 8, dtype="bfloat16")
    with forcing(Engine.WGMMA, tiles.WgmmaTile(128, 128, cluster)):
        assert plan_of(graphc.matmul, a, b).kernels[0].code.blocks == H100.multiprocessors
        check(lambda a, b: [a @ b], [a, b], cuda_device, "bfloat16")


@pytest.mark.parametrize("cluster", [1, 2])
def test_warpgroups_take_turns_with_a_blocks_tiles(cluster, cuda_device, monkeypatch):
    arrays = [normal(5, *shape, dtype="bfloat16") for shape in ((130, 136), (136, 8), (130, 8))]
    monkeypatch.setattr(WgmmaConfig, "tiles", 2)  # so each has five, and the ring wraps
    with forcing(Engine.WGMMA, tiles.WgmmaTile(128, 128, cluster, is_pingpong=True)):
        check(lambda a, b, c: [a @ b + c], arrays, cuda_device, "bfloat16")


@each_engine
@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_views_and_an_epilogue_of_several_outputs(dtype, engine, cuda_device):
    shapes = [(40, 3, 32), (3, 64, 24), (24,), (3, 40, 24)]
    arrays = [normal(*shape, dtype=dtype) for shape in shapes]

    def apply(a, b, bias, residual):
        xp = np if isinstance(a, np.ndarray) else graphc
        z = xp.permute_dims(a, (1, 0, 2)) @ b[:, 1::2] + bias
        return z, xp.maximum(z, 0) + residual

    with forcing(engine):
        is_split_first = dtype == dtypes.FLOAT32 and not engine.takes_views
        assert len(plan_of(apply, *arrays).kernels) == 1 + is_split_first
        check(apply, arrays, cuda_device, dtype.name)


@each_engine
def test_an_optimizer_updates_in_the_epilogue(engine, cuda_device):
    def trained(on):
        g = graphc.Graph()
        loss = graphc.mean(nn.dense(g.input("x", (48, 72)), 40, bias=False, name="layer") ** 2)
        step = graphc.compile(loss, updates=optim.Adam(0.01).minimize(loss), on=on)
        for seed in range(3):
            step(x=normal(48, 72, seed=seed))
        return g.params["layer.weight"].numpy(), step.plan()

    expected, _ = trained("cpu")
    with forcing(engine):
        actual, plan = trained(cuda_device)
    parts = [body.fusion for kernel in plan.kernels for body in kernel.bodies]
    assert any(part.anchor and len(part.overwrites) == 3 for part in parts)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(8, 4096, 8), (33, 5003, 10), (2, 40_000, 2)])
def test_a_long_inner_size_is_split(m, k, n, cuda_device):
    a, b = normal(m, k), normal(k, n, seed=1)
    assert plan_of(graphc.matmul, a, b).kernels[0].code.blocks >= 12
    check(lambda a, b: [a @ b], [a, b], cuda_device)


def widely_scaled(rng, shape):
    return rng.standard_normal(shape) * 10 ** rng.uniform(-12, 12, shape)


DRAWS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "widely scaled": widely_scaled,
}
WAYS = {
    "mma": functools.partial(forcing, Engine.MMA),
    "wgmma": functools.partial(forcing, Engine.WGMMA),
    "direct mma": functools.partial(forcing, Engine.DIRECT, tiles.DirectTile(16, 16, 16, 16)),
    "direct wgmma": functools.partial(forcing, Engine.DIRECT, tiles.DirectWgmmaTile(64, 64)),
    "3xFP16": forcing_3xfp16,
    "skinny": functools.partial(
        mock.patch, "graphc.kernels.gemm.skinny.lowering._LEAST_WEIGHTS", 0
    ),
}
tensor_cores = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def check_accuracy(m, k, n, on):
    rng, g = np.random.default_rng(k), graphc.Graph()
    program = graphc.compile(g.input("a", (m, k)) @ g.input("b", (k, n)), on=on)
    for name, draw in DRAWS.items():
        a, b = (draw(rng, shape).astype("float32") for shape in [(m, k), (k, n)])
        assert_close(program(a=a, b=b), a.astype("float64") @ b, 1e-6, name)


@pytest.mark.parametrize("way", [*WAYS.values(), lambda: forcing(Engine.FMA)], ids=[*WAYS, "fma"])
@pytest.mark.parametrize("k", [8, 1000, pytest.param(40_000, marks=pytest.mark.slow)])
def test_every_engine_gives_float32_accuracy(k, way, cuda_device):
    with way():
        check_accuracy(16, k, 16, cuda_device)


@pytest.mark.parametrize("k", [4100, pytest.param(40_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("tile", [(64, 128, 16, 4, 8), (128, 128, 16, 8, 8)], ids=str)
def test_so_does_fma_where_one_thread_has_all_of_k(tile, k, cuda_device):
    with forcing(Engine.FMA, tiles.FmaTile(*tile)):
        check_accuracy(16, k, 16, cuda_device)


@pytest.mark.parametrize(("m", "n"), [(1, 96), (96, 1), (3, 96)])
def test_so_do_products_with_vectors(m, n, cuda_device):
    check_accuracy(m, 40_000, n, cuda_device)


@tensor_cores
def test_products_of_small_integers_are_exact(way, cuda_device):
    a, b = (integers(-4095, 4096, 16, 72, dtype="float32"), integers(-50, 50, 72, 16))
    b = b.astype("float32")
    with way():
        results = evaluate(lambda a, b: [a @ b, b.T @ a.T], a, b, on=cuda_device)
    exact = a.astype("int64") @ b.astype("int64")
    np.testing.assert_equal(results, [exact, exact.T])


@tensor_cores
def test_the_ends_of_the_range_come_out_as_in_numpy(way, cuda_device):
    limits = np.finfo("float32")
    sizes = [0, 1, 1 + 2**-20, 1e-30, 1e30, limits.max, limits.tiny * 1.2345678, np.inf, np.nan]
    values = np.array([*sizes, *np.negative(sizes)], "float32")
    a, b = np.zeros((len(values), 8), "float32"), np.zeros((8, len(values)), "float32")
    a[:, 3] = b[3] = values
    with way(), np.errstate(all="ignore"):
        actual, expected = evaluate(graphc.matmul, a, b, on=cuda_device), a @ b
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=4 * limits.smallest_subnormal)


def test_3xfp16_scales_rows_and_columns_and_knows_when_that_is_not_enough(cuda_device):
    def powers(*shape):
        return np.exp2(integers(-50, 50, *shape, dtype="float32"))

    def product(way):
        with way():
            g = graphc.Graph()
            y = g.input("a", (2, 24, 72)) @ g.input("b", (2, 40, 72)).mT
            program = graphc.compile(y, on=cuda_device)
            program(a=a, b=b)
        return program

    a, b = normal(2, 24, 72) * powers(2, 24, 1), normal(2, 40, 72, seed=1) * powers(2, 40, 1)
    a[0, 3] = b[1, 5] = 0
    halves, tf32 = product(forcing_3xfp16), product(lambda: forcing(Engine.DIRECT))
    exact, bound = a.astype(float) @ b.mT, abs(a).astype(float) @ abs(b).mT
    assert (abs(halves(a=a, b=b).numpy() - exact) <= 2e-7 * bound).all()
    assert not np.array_equal(halves(a=a, b=b), tf32(a=a, b=b))
    a[1, 7, 0], b[1, :, 0] = a[1, 7, 0] * 2.0**45, 0  # the rest of that row underflows
    np.testing.assert_array_equal(halves(a=a, b=b), tf32(a=a, b=b))


def test_only_large_products_that_stand_alone_take_3xfp16():
    def plan(size, **options):
        g = graphc.Graph()
        y = g.input("a", ("batch", size)) @ g.input("b", (size, size))
        return str(graphc.compile(y, on="emulator", **options).plan(batch=size))

    assert "3xFP16" in plan(4096)
    others = {"batch_invariant": True}, {"dynamic": ["batch"]}, {"precision": "tf32"}
    assert "3xFP16" not in plan(1024) + "".join(plan(4096, **each) for each in others)


def test_precision_selects_the_engine():
    def plan(own=None, **options):
        a = normal(1024, 1024)
        return str(plan_of(functools.partial(graphc.matmul, precision=own), a, a, **options))

    assert "by 3xTF32 wgmma" in plan()
    assert "by wgmma" in plan("tf32") == plan(precision="tf32")
    assert "by FMA" in plan("fma", precision="tf32")
    for mistake in ({"own": "tf23"}, {"precision": "tf23"}):
        with pytest.raises(graphc.Error, match=r"unknown precision 'tf23'.*tf32"):
            plan(**mistake)


def test_lines_that_straddle_those_of_the_cache_get_wider_tiles_unless_they_are_copied():
    def last_part(k, dtype):
        g = graphc.Graph()
        product = g.input("a", (5000, k), dtype) @ g.input("b", (k, k), dtype)
        return graphc.compile(product, on="cpu").plan().kernels[-1].bodies[0]

    aligned, odd = last_part(4992, "bfloat16"), last_part(5000, "bfloat16")
    assert (straddling(aligned.fusion), straddling(odd.fusion)) == ((False, False), (True, True))
    assert aligned.config.tile.block_n < odd.config.tile.block_n
    assert straddling(last_part(5000, "float32").fusion) == (False, False)


def test_a_view_that_a_scan_needs_in_memory_can_be_an_operand_too(cuda_device):
    x, w = normal(64, 128, dtype="bfloat16"), normal(64, 64, dtype="bfloat16")

    def apply(x, w):
        view = x[:, :64].T
        heads = view.T.reshape(1, 64, 2, 32).transpose(0, 2, 1, 3)
        peaks = (
            graphc.scan(lambda a, b: (graphc.maximum(a, b), None), y[0], y)[0]
            for y in (view, heads)
        )
        return [*peaks, view @ w, nn.attention(heads, heads, heads)]

    with forcing(Engine.WGMMA):
        results = evaluate(apply, x, w, on=cuda_device)
    expected = evaluate(apply, x.astype("float64"), w.astype("float64"))
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, 8e-3)


@pytest.mark.parametrize("tile", tiles._TALL_TILES[::3], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(300, 24, 72), (256, 64, 32), (131, 19, 3)])
def test_a_tall_product_with_a_prologue_and_an_epilogue(m, k, n, tile, cuda_device):
    def apply(a, b, c):
        return graphc.relu((a * 2) @ b + c)

    a, b, c = (normal(*shape, dtype="float16") for shape in ((m, k), (k, n), (m, n)))
    with forcing(Engine.TALL, tile):
        assert len(plan_of(apply, a, b, c).kernels) == 1
        result = evaluate(apply, a, b, c, on=cuda_device)
    assert_close(result, np.maximum(2 * a.astype(float) @ b + c, 0))


def test_a_narrow_layer_takes_the_tall_engine():
    (kernel,) = plan_of(
        graphc.matmul, *(np.zeros(x, "float16") for x in ((1 << 18, 24), (24, 72)))
    ).kernels
    assert kernel.bodies[0].config.problem.engine is Engine.TALL
