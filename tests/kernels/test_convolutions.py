"""Convolutions and their gradients on every engine, against float64."""

from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.kernels.depthwise.tiles import DepthwiseTile
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.ops import Engine
from graphc.ops.convolution import convolve
from tests.helpers import TOLERANCES, assert_close, evaluate, normal, plan_of
from tests.kernels.forcing import ENGINES, forcing, forcing_depthwise
from tests.nn.references import convolved

# The image, the weight, and stride, padding, dilation and groups.
CASES = {
    "padded": ((2, 16, 9, 10), (24, 16, 3, 3), 1, 1, 1, 1),
    "strided": ((3, 8, 11, 9), (16, 8, 3, 2), 2, 1, 2, 1),
    "pointwise": ((2, 16, 7, 7), (8, 16, 1, 1), 2, 0, 1, 1),
    "colours": ((1, 3, 14, 14), (8, 3, 7, 7), 2, 3, 1, 1),
    "few taps of colours": ((2, 3, 9, 9), (8, 3, 3, 3), 2, 1, 1, 1),
    "patches": ((2, 3, 8, 12), (8, 3, 4, 4), 4, 0, 1, 1),
    "odd channels": ((1, 11, 6, 7), (5, 11, 3, 3), 3, 2, 1, 1),
    "grouped": ((2, 32, 20), (32, 16, 5), 1, 2, 1, 2),
    "by TMA": ((3, 64, 7, 6), (64, 64, 3, 2), 1, 1, 2, 1),
    "strided by TMA": ((2, 64, 9, 12), (64, 64, 4, 3), 2, 1, 1, 1),
}


def with_gradients(stride, padding, dilation, groups):
    def apply(x, weight, grad):
        rank = x.ndim - 2
        geometry = [stride] * rank, [(padding, padding)] * rank, [dilation] * rank
        y = convolve(x, weight, *geometry, groups)
        return y, *graphc.grad(graphc.sum(y * grad, dtype="float64"), [x, weight])

    return apply


def check(image, weight, *geometry, dtype, on, tolerance=None, **options):
    x, w = normal(*image, dtype=dtype), normal(*weight, dtype=dtype)
    y = convolved(x.astype("float64"), w.astype("float64"), *geometry)
    arrays, apply = (x, w, normal(*y.shape, dtype=dtype)), with_gradients(*geometry)
    _, *gradients = evaluate(apply, *(each.astype("float64") for each in arrays))
    results = evaluate(apply, *arrays, on=on, **options)
    for name, actual, wanted in zip("yxw", results, [y, *gradients], strict=True):
        assert_close(actual, wanted, tolerance or TOLERANCES[dtype], name)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("engine", "dtype"),
    [
        (Engine.WGMMA, "bfloat16"),
        (Engine.WGMMA, "float32"),
        (Engine.TALL, "float16"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (Engine.MMA, "float16"),
                (Engine.MMA, "float64"),
                (Engine.DIRECT, "float32"),
                (Engine.FMA, "float32"),
            ]
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_engine(engine, dtype, case, cuda_device):
    with forcing(engine, k_per_split=128):
        check(*CASES[case], dtype=dtype, on=cuda_device)


@pytest.mark.parametrize("tile", [tiles.WgmmaTile(128, 256, 2), tiles.WgmmaTile(128, 64)], ids=str)
@pytest.mark.parametrize("case", ["padded", "by TMA"])
def test_large_tiles_take_windows_too(case, tile, cuda_device):
    with forcing(ENGINES[type(tile)], tile):
        check(*CASES[case], dtype="bfloat16", on=cuda_device)


def configs_of(image, weight, *geometry, dtype="bfloat16"):
    x, w = np.zeros(image, dtype), np.zeros(weight, dtype)
    grad = np.zeros(convolved(x.astype(float), w.astype(float), *geometry).shape, dtype)
    plan = plan_of(with_gradients(*geometry), x, w, grad)
    return [body.config for kernel in plan.kernels for body in kernel.bodies]


@pytest.mark.parametrize("case", ["colours", "by TMA", "strided by TMA"])
def test_tma_loads_the_windows(case):
    with forcing(Engine.WGMMA):
        maps = [each for config in configs_of(*CASES[case]) for each in config.tensor_maps]
    assert sum(each.im2col is not None for each in maps) >= (2 if case == "colours" else 3)


def test_a_strided_gradient_multiplies_no_zeros():
    problems = [
        x.problem for x in configs_of((2, 64, 8, 8), (64, 64, 3, 3), 2, 1, 1, 1) if "GEMM" in str(x)
    ]
    assert sum(x.m * x.k * x.n for x in problems) == 3 * (2 * 4 * 4) * (9 * 64) * 64


NARROW_GROUPS = {
    "3 x 3": ((2, 16, 9, 10), (16, 1, 3, 3), 1, 1, 1, 16),
    "7 x 7": ((1, 6, 9, 11), (6, 1, 7, 7), 1, 3, 1, 6),
    "strided": ((2, 8, 11, 12), (8, 1, 5, 5), 2, 2, 1, 8),
    "dilated": ((1, 5, 13, 12), (5, 1, 3, 2), 3, 1, 2, 5),
    "multiplier": ((2, 8, 6, 6), (16, 1, 3, 3), 2, 1, 1, 8),
    "groups of four": ((2, 24, 7, 5), (24, 4, 3, 3), 1, 1, 1, 6),
    "one axis": ((3, 70, 50), (70, 1, 15), 1, 7, 1, 70),
}


@pytest.mark.parametrize("case", NARROW_GROUPS)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float64", marks=pytest.mark.slow)])
def test_narrow_groups_have_kernels_of_their_own(dtype, case, device):
    texts = list(map(str, configs_of(*NARROW_GROUPS[case])))
    assert sum("convolution" in text for text in texts) >= 3
    assert not any("GEMM" in text for text in texts)
    check(*NARROW_GROUPS[case], dtype=dtype, on=device)


@pytest.mark.parametrize("shape", [(1, 7, 9), (2, 3, 4), (4, 2, 5), (8, 1, 4)], ids=str)
def test_any_share_of_a_thread(shape, cuda_device):
    with forcing_depthwise(DepthwiseTile(*shape)):
        check(*NARROW_GROUPS["3 x 3"], dtype="float16", on=cuda_device)


@pytest.mark.parametrize("spoiled", range(3))
def test_an_infinity_reaches_only_what_its_windows_do(spoiled, cuda_device):
    arrays = [normal(1, 2, 9, 9), normal(2, 1, 5, 5), normal(1, 2, 9, 9, seed=1)]
    arrays[spoiled][0, 0, 0, -1] = np.inf
    apply = with_gradients(1, 2, 1, 2)
    with forcing_depthwise(DepthwiseTile(1, 4, 5)):
        results = evaluate(apply, *arrays, on=cuda_device)
    for actual, wanted in zip(results, evaluate(apply, *arrays), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("pool", [nn.max_pool2d, nn.avg_pool2d])
@pytest.mark.parametrize("geometry", [(3, 2, 1), (2, 2, 0), (3, 1, 1), (2, 3, 0)], ids=str)
def test_a_pools_gradient_is_a_map(geometry, pool, device):
    def apply(x):
        y = pool(x, geometry[0], stride=geometry[1], padding=geometry[2])
        return graphc.grad(graphc.sum(y * y), [x])[0]

    x = normal(2, 8, 9, 10).round()  # with ties
    shapes = [
        body.fusion.group.reduce_shape for k in plan_of(apply, x).kernels for body in k.bodies
    ]
    assert shapes[-1] is None
    with mock.patch("graphc.kernels.conv.family.as_col2im", return_value=None):
        expected = evaluate(apply, x)
    assert_close(evaluate(apply, x, on=device), expected)


def test_tf32_rounds_what_it_gathers(cuda_device):
    with forcing(Engine.WGMMA):
        check(*CASES["padded"], dtype="float32", on=cuda_device, tolerance=4e-4, precision="tf32")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_more_tiles_than_blocks(dtype):
    check((16, 64, 56, 56), (72, 64, 3, 3), 1, 1, 1, 1, dtype=dtype, on="cuda:0")


def test_a_residual_block_is_one_kernel_for_each_convolution():
    def block(x):
        x = nn.max_pool2d(nn.conv2d(x, 64, 3, padding=1, activation="relu"), 2)
        y = graphc.relu(nn.batch_norm(nn.conv2d(x, 64, 3, padding=1, bias=False)))
        y = graphc.relu(nn.batch_norm(nn.conv2d(y, 64, 1, bias=False)) + x)
        return nn.global_avg_pool(y)

    x = np.zeros((64, 64, 56, 56), "bfloat16")
    plan = plan_of(block, x)
    large = [
        body
        for kernel in plan.kernels
        for body in kernel.bodies
        if body.fusion.group.elements >= x.size // 4
    ]
    kinds = [str(body.config).split()[0] for body in large]
    assert kinds == ["transposing", "GEMM", "3211264", "GEMM", "GEMM", "4096"]
    assert plan.scratch_bytes < 2.5 * x.nbytes, "no window is stored"
