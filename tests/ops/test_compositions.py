"""The edges of the ops that are compositions of others. `examples.py` has their ordinary cases."""

import itertools

import numpy as np
import pytest
from scipy import special

import graphc
from graphc import nn
from tests.helpers import assert_close, declare, evaluate, integers, normal, to_numpy


def with_named_length(function, dtype="float64", on="cpu"):
    program = graphc.compile(function(graphc.Graph().input("x", ("n",), dtype)), on=on)
    return program, lambda x: to_numpy(program(x=x))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_at_every_length(side):
    table = np.array([-np.inf, -1, -0.0, 0, 2, 2, np.inf, np.nan, np.nan])
    keys = np.concat([table, [-5, 1, 7]])
    _, search = with_named_length(lambda x: graphc.searchsorted(x, keys, side=side))
    for length in range(len(table) + 1):
        assert_close(search(table[:length]), np.searchsorted(table[:length], keys, side))


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_searchsorted_with_a_sorter(dtype, device):
    table, keys = integers(0, 99, 300, dtype=dtype), integers(0, 120, 5, 7, dtype=dtype)
    order = np.argsort(table)
    found = evaluate(lambda *x: graphc.searchsorted(*x, sorter=order), table, keys, on=device)
    assert_close(found, np.searchsorted(table, keys, sorter=order))


@pytest.mark.parametrize(
    "function",
    [graphc.cumulative_prod, lambda x: graphc.searchsorted(x, x)],
    ids=["prod", "search"],
)
def test_a_named_length_takes_no_more_rounds_than_the_number(function):
    named, fixed = (function(graphc.Graph().input("x", (size,))) for size in ("n", 100))
    plans = graphc.compile(named, on="cpu").plan(n=100), graphc.compile(fixed, on="cpu").plan()
    sizes = [[len(body.fusion.dag) for x in plan.kernels for body in x.bodies] for plan in plans]
    assert sizes[0] == sizes[1]


def test_cumulative_prod_and_its_gradient_at_zeros():
    def both(x):
        return (y := graphc.cumulative_prod(x)), graphc.grad(y.sum(), [x])[0]

    _, run = with_named_length(both)
    for x in (np.array([2.0, 3, 0, 5, 2, 0, 7, 1, 2])[:length] for length in (1, 4, 9)):
        others = [np.cumprod(np.where(np.arange(len(x)) == n, 1, x))[n:] for n in range(len(x))]
        np.testing.assert_array_equal(run(x), [np.cumprod(x), list(map(np.sum, others))])


def test_cumulative_prod_of_16_bit_floats_and_nan():
    x = np.float16([1e-3, 300, 300, np.nan, 1])
    assert_close(evaluate(graphc.cumulative_prod, x), np.cumprod(x, dtype="float32"))


def test_diff_shrinks_a_named_axis_to_nothing():
    _, run = with_named_length(lambda x: graphc.diff(x, 3, append=[7]), "int32")
    for x in (integers(-9, 9, length) for length in (0, 2, 6)):
        assert_close(run(x), np.diff(x, 3, append=[7]))


@pytest.mark.parametrize("order", [2, 1, 0, 3, 1.5, 0.5, -2, np.inf, -np.inf])
def test_vector_norm_at_zeros_and_nan(order):
    def both(x):
        norms = graphc.vector_norm(x, 1, ord=order)
        return norms, graphc.grad(norms.sum() + 0 * x.sum(), [x])[0]

    x = np.array([[0, 0, 0], [3, 0, -4], [1, np.nan, 2]])
    norms, gradient = evaluate(both, x)
    with np.errstate(divide="ignore"):
        assert_close(norms, np.linalg.vector_norm(x, axis=1, ord=order))
    assert gradient[0].tolist() == [0, 0, 0]
    assert gradient[1, 1] == 0
    assert_close(gradient[1] @ x[1], norms[1] if order else 0)  # by Euler's theorem


def test_vector_norm_of_other_types_and_of_nothing():
    def norms(halves, bytes_, empty):
        flat = [graphc.vector_norm(empty, ord=order) for order in (2, 3, np.inf)]
        return [graphc.vector_norm(halves), graphc.vector_norm(bytes_, ord=1), *flat]

    found = evaluate(norms, np.float16([300, 400]), np.int8([-128, 100]), np.zeros((0, 2)))
    assert found == [500, 228, 0, 0, 0]
    assert [x.dtype for x in found[:2]] == ["float16", "float32"]


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "int32", "float16"])
def test_linspace_with_a_named_count(dtype, endpoint):
    options = {"dtype": dtype, "endpoint": endpoint}
    _, run = with_named_length(lambda x: [x, x.graph.linspace(-7.3, 5, "n", **options)])
    for count in (0, 1, 2, 11):
        expected = np.linspace(-7.3, 5, count, **options)
        np.testing.assert_array_equal(run(np.zeros(count))[1], expected, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 2e-6)])
def test_the_derivatives_of_lgamma(dtype, tolerance, device):
    def slopes(x):
        (first,) = graphc.grad(graphc.lgamma(x).sum(), [x])
        return first, graphc.grad(first.sum(), [x])[0]

    x = np.array([-100.25, -2.5, -0.75, 1e-6, 0.5, 1, 3, 47.5, 1e9], dtype)
    first, second = evaluate(slopes, x, on=device)
    np.testing.assert_allclose(first, special.digamma(x.astype("float64")), tolerance)
    np.testing.assert_allclose(second, special.polygamma(1, x.astype("float64")), tolerance)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize("space", [(7,), (5, 6), (3, 1, 4)], ids=str)
def test_interpolate_agrees_with_pytorch(mode, space):
    torch = pytest.importorskip("torch")
    x, corners = normal(2, 2, *space), [{}, *[{"align_corners": True}] * (mode == "linear")]
    mode = ("", "bi", "tri")[len(space) - 1] + mode if mode == "linear" else mode
    targets = [{"size": n} for n in (1, 3, 13)] + [{"scale_factor": f} for f in (2, 1.7, 3.5)]
    cases = [{"mode": mode, **a, **b} for a, b in itertools.product(targets, corners)]
    for shape in (x.shape, (*x.shape[:-1], "width")):
        given = graphc.Graph().input("x", shape)
        program = graphc.compile([nn.interpolate(given, **case) for case in cases], on="cpu")
        for case, actual in zip(cases, to_numpy(program(x=x)), strict=True):
            expected = torch.nn.functional.interpolate(torch.tensor(x), **case)
            assert_close(actual, expected.numpy(), label=str(case))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("length", [7, "n"])
def test_interpolate_copies_an_axis_that_keeps_its_size(mode, length):
    y = nn.interpolate(graphc.Graph().input("x", (1, 2, length)), scale_factor=1.1, mode=mode)
    np.testing.assert_array_equal(graphc.compile(y, on="cpu")(x=(x := normal(1, 2, 7))).numpy(), x)


def test_interpolate_keeps_types():
    def both(x):
        return nn.interpolate(x, 3), nn.interpolate(x.astype("bfloat16"), 4, mode="linear")

    nearest, linear = evaluate(both, np.uint8([[[0, 200]]]))
    np.testing.assert_array_equal(nearest, np.uint8([[[0, 0, 200]]]), strict=True)
    assert (linear.dtype, linear.tolist()) == ("bfloat16", [[[0, 50, 150, 200]]])


@pytest.mark.parametrize("axis", [1, -1])
def test_a_scan_along_another_axis(axis, device):
    def totals(x):
        last, ys = graphc.scan(lambda c, x: (c + x,) * 2, 0 * x.sum(axis), x, axis=axis)
        return last, ys, graphc.grad((ys * x).sum(), [x])[0]

    x = normal(2, 3, 4)
    expected = x.sum(axis), x.cumsum(axis), x + x.sum(axis, keepdims=True)
    for actual, wanted in zip(evaluate(totals, x, on=device), expected, strict=True):
        assert_close(actual, wanted)


def test_in_a_model_file(tmp_path):
    (path := tmp_path / "model.yaml").write_text("""
        graphc: 1
        inputs: {x: {shape: [2, 3]}}
        nodes:
          gram: {op: einsum, in: [x, x], subscripts: "ij,kj->ik"}
          line: {op: linspace, start: 0, stop: 1, num: 3}
          grid: {op: meshgrid, in: [line, line], indexing: ij}
          joined: {op: concat, in: [x, grid.0]}
          steps: {op: diff, in: [x], prepend: x}
          largest: {op: vector_norm, in: [x], ord: .inf}
          die: {op: randint, shape: [], low: 6, high: 7}
          loop: {op: scan, xs: {column: x}, axis: 1, ys: [y], nodes: {y: {op: abs, in: [column]}}}
        outputs: [gram, joined, steps, largest, die, loop.y]
    """)
    x = normal(2, 3)
    results = to_numpy(graphc.compile(graphc.load(path).outputs, on="cpu")(x=x))
    joined = np.concat([x, np.mgrid[0:1:3j, :3][0]])
    expected = x @ x.T, joined, np.diff(x, prepend=x), abs(x).max(), 6, abs(x)
    for actual, wanted in zip(results.values(), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: graphc.searchsorted(x, 1), "must be a vector"),
        (lambda x: graphc.searchsorted(x[0, 0], 1, side="top"), "unknown side"),
        (lambda x: graphc.searchsorted(x[0, 0], 1, sorter=[0]), "vector of 4 indices"),
        (lambda x: graphc.cumulative_prod(x), "needs an axis"),
        (lambda x: graphc.diff(x, -1), "n must be at least 0"),
        (lambda x: graphc.vector_norm(x, ord="fro"), "ord must be float"),
        (lambda x: graphc.meshgrid(x, indexing="yx"), "unknown indexing"),
        (lambda x: graphc.broadcast_arrays([x, x]), "not as a list"),
        (lambda x: x.graph.linspace(0, 1, -1), "num must be at least 0"),
        (lambda x: graphc.scan(lambda c, x: (c, x), None, x, axis=3), "axis 3 does not exist"),
        (lambda x: graphc.random.randint(x.graph, 2, 3, 3), "low must be less than high"),
        (lambda x: graphc.random.randint(x.graph, 2, 0, 2.5), "must be integers"),
        (lambda x: graphc.random.randint(x.graph, 2, 0, 129, dtype="int8"), "do not fit int8"),
        (lambda x: graphc.random.categorical(x[..., :0]), "at least one class"),
        (lambda x: nn.interpolate(x), "either a size or a scale_factor"),
        (lambda x: nn.interpolate(x, (2, 2)), "one number or 1"),
        (lambda x: nn.interpolate(x, scale_factor=0), "positive number"),
        (lambda x: nn.interpolate(x, 2, mode="bilinear"), "for 2 spatial axes, not 1"),
        (lambda x: nn.interpolate(x, 2, align_corners=True), "for the linear modes"),
        (lambda x: nn.interpolate(x[..., :0], 2), "nothing to interpolate"),
        (lambda x: nn.conv3d(x, 2, 3), "depth, height, width"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(graphc.Error, match=message):
        mistake(*declare(np.ones((2, 3, 4)))[0])
