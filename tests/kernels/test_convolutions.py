"""Convolutions and their gradients on every engine, against float64."""

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.kernels.gemm import tiles
from graphc.kernels.gemm.ops import Engine
from graphc.ops.convolution import convolve
from tests.helpers import TOLERANCES, assert_close, evaluate, normal, plan_of
from tests.kernels.forcing import ENGINES, forcing
from tests.nn.references import convolved

# The image, the weight, and stride, padding, dilation and groups.
CASES = {
    "padded": ((2, 16, 9, 10), (24, 16, 3, 3), 1, 1, 1, 1),
    "strided": ((3, 8, 11, 9), (16, 8, 3, 2), 2, 1, 2, 1),
    "pointwise": ((2, 16, 7, 7), (8, 16, 1, 1), 2, 0, 1, 1),
    "colours": ((1, 3, 14, 14), (8, 3, 7, 7), 2, 3, 1, 1),
    "grouped": ((2, 16, 20), (32, 8, 5), 1, 2, 1, 2),
    "depthwise": ((2, 8, 6, 6), (16, 1, 3, 3), 2, 1, 1, 8),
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
def test_every_engine(engine, dtype, case, cuda_device):
    with forcing(engine, piece=128):
        check(*CASES[case], dtype=dtype, on=cuda_device)


@pytest.mark.parametrize("tile", [tiles.WgmmaTile(128, 256, 2), tiles.WgmmaTile(128, 64)], ids=str)
def test_large_tiles_gather_too(tile, cuda_device):
    with forcing(ENGINES[type(tile)], tile):
        check(*CASES["padded"], dtype="bfloat16", on=cuda_device)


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
