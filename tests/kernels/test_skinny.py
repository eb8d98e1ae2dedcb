"""GEMMs of a few rows: each layout and tile, their prologues and epilogues, and packed weights."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.kernels.gemm.skinny import lowering, tiles
from tests.helpers import TOLERANCES, assert_close, normal


@contextmanager
def skinny(block_n=None, k_per_split=None, **changes):
    """Make every product of few rows skinny, and perhaps choose its tile."""

    def chosen(whole, weights, products, card, may_split):
        problem = replace(whole, k_per_split=k_per_split) if k_per_split and may_split else whole
        offered = tiles.candidates(problem, weights, products, card)
        tile = max((x for x in offered if x.block_n == block_n), key=lambda x: x.block_m)
        return problem, replace(tile, **changes)

    choice = chosen if block_n else tiles.best_choice
    with mock.patch.multiple(lowering, _LEAST_WEIGHTS=0, best_choice=choice):
        yield


def run(build, x, on, bits=None, group_size=64, tolerance=None):
    """Compare with the float64 product of the same weights, and return the plan's text."""
    g = graphc.Graph()
    y = build(g.input("x", x.shape, x.dtype))
    if bits:
        g.quantize(bits, group_size=group_size, params=[n for n in g.params if "norm" not in n])
    program = graphc.compile(y, on=on)
    actual, text = program(x=x).numpy(), str(program.plan())
    with mock.patch.object(lowering, "_weights_of", return_value=None):
        expected = graphc.compile(y, on="cpu", precision="fma")(x=x).numpy()
    assert_close(actual, expected, tolerance or min(TOLERANCES[x.dtype.name], 4e-3))
    return text


def times_weights(x, n, is_k_major=True, name="w"):
    k = x.shape[-1]
    weights = normal(*((n, k) if is_k_major else (k, n)), dtype=x.dtype, seed=len(name)) / k**0.5
    w = x.graph.param(name, weights.astype(x.dtype))
    return x @ (w.T if is_k_major else w)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("is_k_major", [True, False], ids=["k-major", "n-major"])
@pytest.mark.parametrize(("m", "block_n"), [(1, 16), (5, 32), (16, 128), (37, 64)])
def test_layouts_and_tiles_with_ragged_edges(m, block_n, is_k_major, dtype, cuda_device):
    x = normal(m, 1096, dtype=dtype)
    with skinny(block_n):
        text = run(lambda x: times_weights(x, 136, is_k_major), x, cuda_device)
    assert f"x {block_n}\n" in text and "b streamed" in text


@pytest.mark.parametrize("holds_a", [True, False])
def test_a_pipeline_that_wraps_around_and_split_k(holds_a, cuda_device):
    x = normal(3, 2600, dtype="float16")
    with skinny(16, k_per_split=1024, depth=64, k_slices=2, holds_a=holds_a):
        text = run(lambda x: graphc.tanh(times_weights(x, 24)), x, cuda_device)
    assert "split-K 3" in text


@pytest.mark.parametrize(("m", "bits"), [(2, None), (64, None), (2, 8), (20, 4)])
def test_a_last_split_that_is_shorter_by_whole_steps(m, bits, cuda_device):
    x = normal(m, 2560, dtype="float16")
    with skinny(32, k_per_split=2048):
        text = run(lambda x: times_weights(x, 64), x, cuda_device, bits)
    assert "split-K 2" in text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("bits", "group_size"), [(8, 128), (4, 32), (4, 64)])
@pytest.mark.parametrize(("m", "block_n"), [(1, 16), (3, 128), (150, 64)])
def test_packed_weights_of_odd_sizes(m, block_n, bits, group_size, dtype, cuda_device):
    x = normal(m, 333 if m > 3 or bits == 8 else 328, dtype=dtype)
    with skinny(block_n):
        text = run(lambda x: times_weights(x, 77, m > 1), x, cuda_device, bits, group_size)
    assert f"from int{bits}" in text and "dequantize" not in text


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(("m", "norm"), [(1, nn.rms_norm), (7, nn.layer_norm)])
def test_a_norm_a_gate_and_a_residual_are_one_kernel(m, norm, bits, cuda_device):
    def block(x):
        h = norm(x)
        x.graph.params[f"{h.site.label}.weight"] = normal(200, dtype=x.dtype)
        return x + nn.silu(times_weights(h, 200, name="gate")) * times_weights(h, 200, name="up")

    with skinny():
        text = run(block, normal(m, 1, 200, dtype="bfloat16"), cuda_device, bits, tolerance=8e-3)
    assert text.startswith("1 kernel") and "twice" in text


def test_a_norm_that_is_needed_elsewhere_keeps_its_kernel():
    def block(x):
        return times_weights(h := nn.rms_norm(x), 64) + h

    with skinny():
        assert run(block, normal(2, 64), "cpu").startswith("2 kernels")


def test_infinities_and_nans_in_float32(cuda_device):
    x = normal(4, 64)
    x[1, 3], x[2, 9] = np.inf, np.nan
    with skinny():
        run(lambda x: times_weights(x, 32), x, cuda_device)


def test_only_weights_that_no_kernel_can_be_writing_are_loaded_early():
    g = graphc.Graph()
    x, w = g.input("x", (1, 512), "bfloat16"), g.param("w", shape=(512, 512), dtype="bfloat16")

    def early(y, **options):
        kernels = graphc.compile(y, on="emulator", **options).plan().kernels
        return [
            body.config.prefetches
            for x in kernels
            for body in x.bodies
            if "GEMM" in str(body.config)
        ]

    assert early(graphc.tanh(x @ w) @ w) == [True, True]
    assert early(x @ graphc.exp(w + x)) == [False]
    assert early(x @ w, updates={w: 2 * w}) == [False]


@pytest.mark.gpu
def test_a_chain_of_kernels_that_start_early_reads_no_stale_memory():
    g = graphc.Graph()
    x = y = g.input("x", (4, 1024), "bfloat16")
    for _ in range(24):
        y = y + nn.dense(nn.rms_norm(graphc.roll(y, 1, -1) * 2), 1024)
    program = graphc.compile(y, on="cuda:0")
    inputs = [normal(*x.shape, dtype=x.dtype, seed=n) for n in range(2)]
    results = [program(x=inputs[n % 2]) for n in range(200)]
    assert all((each.numpy() == results[n % 2].numpy()).all() for n, each in enumerate(results))
    assert_close(results[0].numpy(), graphc.compile(y, on="cpu")(x=inputs[0]).numpy())
