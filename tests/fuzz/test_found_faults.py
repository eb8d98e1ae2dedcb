"""Each kind of fault that the fuzzer has found, with the right values."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.ops.quantization import dequantize
from tests.fuzz.checking import assert_agrees
from tests.fuzz.trials import Trial
from tests.helpers import assert_close, evaluate


def test_windows_see_zeros_around_a_constant(device):
    def apply(x):
        return graphc.grad(graphc.sum(nn.avg_pool1d(nn.avg_pool1d(x, 2), 2)), [x])[0]

    shares = evaluate(apply, np.zeros((1, 1, 6), "float32"), on=device)
    np.testing.assert_array_equal(shares, [[[0.25, 0.25, 0.25, 0.25, 0, 0]]])


@pytest.mark.parametrize("size", [6, 2048])
def test_a_carry_that_only_another_carrys_update_reads(size, looping):
    def apply(a, b, xs):
        return graphc.scan(lambda c, x: ((c[1] * x, c[1] + c[0]), None), (a, b), xs)[0]

    ones = np.ones(size, "float32")
    a, b = evaluate(apply, ones, ones, np.full(5, 2, "float32"), on=looping)
    np.testing.assert_array_equal([a, b], [32 * ones, 32 * ones])


def test_a_sum_of_split_half_products_rounds_once(several):
    g = graphc.Graph()
    x, y = (g.input(name, ("batch",), "float16") for name in "xy")
    ones = graphc.ones_like(x)
    program = graphc.compile(x @ ones + y @ ones, on=several(2), parallel="data")
    assert float(program(x=[40_000, -40_000], y=[40_000, -39_968])) == 32


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adagrad, optim.Adam])
def test_a_table_split_by_rows_takes_a_gradient_split_by_columns(rule, several):
    def trained(on):
        g = graphc.Graph()
        rows = nn.embedding(g.input("ids", (4,), "int32"), 6, 3, sharded=True, name="table")
        loss = graphc.sum(graphc.sum(rows, 0) * graphc.shard(g.input("x", (3,)), 0))
        step = graphc.compile(loss, updates=rule(0.5, lazy=True).minimize(loss), on=on)
        for _ in range(2):
            step(ids=[5, 0, 3, 5], x=[1, -2, 3])
        return g.params["table.weight"].numpy()

    assert_close(trained(several(3)), trained("cpu"))


def test_a_second_gradient_reaches_a_value_inside_a_recomputed_block():
    g = graphc.Graph()
    x, w = g.input("x", (3,)), g.param("w", np.ones(3, "float32"))
    with g.recompute():
        loss = graphc.sum(graphc.square(inner := 2 * x) * w)
    (first,) = graphc.grad(loss, [w])
    slopes = graphc.compile(graphc.grad(graphc.sum(first + inner), [inner, x]), on="cpu")
    np.testing.assert_array_equal(slopes(x=[1, 2, 3]), [[5, 9, 13], [10, 18, 26]])


def test_a_split_scatter_adds_to_a_whole_minimum():
    def apply(x, ids, updates):
        lowest = graphc.min(graphc.shard(x, 0), 0)
        return graphc.scatter_add(lowest, graphc.shard(ids, 0), updates, 0)

    arrays = np.float32([[5, 2], [3, 4]]), np.int32([0, 1, 1, 0, 1]), np.ones(5, "float32")
    np.testing.assert_array_equal(evaluate(apply, *arrays, on="cpu/2"), [5, 5])


def test_the_oracle_adds_the_tangents_of_a_value_that_is_listed_twice():
    leaves = "".join(f"{name} = given('${name}', (4,), 'float32', 'halves')\n" for name in "xst")
    assert_agrees("cpu", Trial(), g=f"{leaves}output(jvp(x * x, [x, x], [s, t]))")


def test_more_updates_than_rows_at_constant_ids(device):
    def apply(x, rows):
        return graphc.scatter_add(x, np.zeros(6, "int64"), rows, 0)

    x, rows = np.ones((1, 14), "float32"), np.ones((6, 14), "float32")
    np.testing.assert_array_equal(evaluate(apply, x, rows, on=device), 7 * x)


def test_a_scan_of_params_whose_results_go_different_ways(looping):
    g = graphc.Graph()
    last, ys = graphc.scan(lambda c, x: (c * x, c), 1.0, g.param("xs", np.float32([2, 3, 4])))
    program = graphc.compile([last, ys * g.input("scale", ())], on=looping)
    np.testing.assert_equal([x.numpy() for x in program(scale=2)], [24, [2, 4, 12]])


def test_a_gather_of_a_gather_with_more_indices_than_rows(device):
    def apply(x, inner, outer, weights):
        return graphc.grad((x[inner][outer] * weights).sum(), [x])[0].sum()

    arrays = np.ones(2), np.int32([0, 0]), np.int8([0, 1, 1]), np.float64([1, 2, 4])
    assert evaluate(apply, *arrays, on=device) == 7


def test_a_scan_of_shards_inside_a_scan_that_cannot_be_split(device):
    def apply(x):
        def step(carry, _):
            inner, _ = graphc.scan(lambda c, _: (c + x, None), carry, length=2)
            return inner + inner.sum(0), None

        x = graphc.shard(x, 0)
        return graphc.scan(step, x, length=2)[0]

    result = evaluate(apply, np.float32([1, 2, 3]), on=[device] * 3)
    np.testing.assert_array_equal(result, [107, 112, 117])


def test_the_jvp_of_a_quantized_matrix_by_its_scales(device):
    def apply(codes, scales):
        scales = scales.astype("bfloat16")
        matrix = dequantize(codes, scales, (2, 1), 8, 32, "float32")
        return graphc.jvp([matrix], [scales], [np.full((1, 8), 5)])[0]

    codes, scales = np.full((2, 8, 4), 0x03030303, "int32"), np.ones((1, 8), "float32")
    np.testing.assert_array_equal(evaluate(apply, codes, scales, on=device), [[15], [15]])


def test_a_nan_that_a_scattered_maximum_does_not_touch_keeps_its_gradient(device):
    def apply(x, ids, weights):
        result = x.at[ids].max(x[1:2] + 1)
        return graphc.grad((result * weights).sum(), [x])[0]

    arrays = np.float32([np.nan, 1, 0]), np.int32([2]), np.float32([2, 3, 4])
    np.testing.assert_array_equal(evaluate(apply, *arrays, on=device), [2, 7, 0])


def test_vmap_over_the_scales_of_a_quantized_matrix(device):
    def apply(codes, scales):
        def matrix(own):
            return dequantize(codes, own.astype("bfloat16"), (2, 1), 8, 32, "float32")

        return graphc.vmap(matrix)(scales)

    codes, scales = np.full((2, 8, 4), 0x03030303, "int32"), np.ones((2, 1, 8), "float32")
    scales[1] = 2
    result = evaluate(apply, codes, scales, on=device)
    np.testing.assert_array_equal(result, [[[3], [3]], [[6], [6]]])
