"""Sorts and top k, at the sizes and on the numbers that decide between their kernels."""

import numpy as np
import pytest

import graphc
from graphc.ir import dtypes
from graphc.kernels.sort import family, radix
from tests.helpers import assert_close, evaluate, integers, normal, plan_of


def stable_order(x, descending=False):
    """By Python's own sort, with NaN last."""

    def order(row):
        row = [each.item() for each in row.astype(dtypes.widened(x.dtype))]
        numbers = [n for n, each in enumerate(row) if each == each]
        numbers.sort(key=row.__getitem__, reverse=descending)
        return numbers + [n for n, each in enumerate(row) if each != each]

    return np.apply_along_axis(order, -1, x)


def assert_same(actual, expected):
    np.testing.assert_array_equal(*(x.astype(dtypes.widened(x.dtype)) for x in (actual, expected)))
    assert actual.dtype == expected.dtype
    if expected.dtype in dtypes.FLOATS:
        is_zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]))


def awkward(dtype, *shape):
    """Ties, the type's extremes, and for floats both zeros, subnormals and NaNs of both signs."""
    dtype, rng = dtypes.as_dtype(dtype), np.random.default_rng(shape)
    bits = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    x = (bits & 1 if dtype == dtypes.BOOL else bits).view(dtype)[..., 0]
    special = [*dtypes.extremes(dtype), 0, 1]
    special += [-0.0, np.nan, -np.nan] if dtype in dtypes.FLOATS else []
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array(special, dtype), shape), x)


def check_sort(x, on, descending=False):
    def both(x):
        return [f(x, descending=descending) for f in (graphc.sort, graphc.argsort)]

    with np.errstate(invalid="ignore"):
        (values, indices), order = evaluate(both, x, on=on), stable_order(x, descending)
        np.testing.assert_array_equal(indices, order)
        assert_same(values, np.take_along_axis(x, order, -1))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type(dtype, descending, device):
    check_sort(awkward(dtype, 2, 300), device, descending)


METHODS = {
    (70, 1): None,
    (70, 7): "counting",
    (3, 128): "counting",
    (2, 129): "radix sort",
    (2, 4096): "radix sort",
    (1, 4097): "from runs",
}


@pytest.mark.parametrize("shape", METHODS, ids=str)
def test_lists_of_each_length(shape, device):
    check_sort(x := awkward("float32", *shape), device)
    assert (METHODS[shape] or "") in str(plan_of(graphc.sort, x))


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (1, 9000)), ("int16", (3, 8192)), ("uint8", (2, 26_000))]
)
def test_radix_passes(dtype, shape, device, monkeypatch):
    monkeypatch.setattr(family, "_MOST_MERGED", 0)
    monkeypatch.setattr(radix, "_LONGEST_RUN", 2)
    check_sort(x := awkward(dtype, *shape), device)
    assert "radix pass" in str(plan_of(graphc.sort, x))


@pytest.mark.gpu
def test_a_long_list():
    x = normal(5_000_001).round(3)
    np.testing.assert_array_equal(
        evaluate(graphc.argsort, x, on="cuda:0"), x.argsort(kind="stable")
    )


ORDERS = {
    "awkward": lambda *shape: awkward("float32", *shape),
    "ascending": lambda rows, count: np.tile(np.arange(count, dtype="float32"), (rows, 1)),
    "equal": lambda *shape: np.ones(shape, "float32"),
    "in a few threads": lambda rows, count: np.tile(
        np.arange(count, dtype="int32") % 256, (rows, 1)
    ),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("count", "k"), [(8, 2), (129, 128), (4099, 50), (9000, 1), (700, 300)])
def test_top_k(count, k, order, device):
    x = ORDERS[order](2, count)
    found = evaluate(
        lambda x: [graphc.top_k(x, k), graphc.top_k(x, k, largest=False)], x, on=device
    )
    with np.errstate(invalid="ignore"):
        nans = (x != x).sum(-1)
        from_the_top = [np.roll(*pair) for pair in zip(stable_order(x, True), nans, strict=True)]
        for (values, indices), expected in zip(found, (from_the_top, stable_order(x)), strict=True):
            np.testing.assert_array_equal(indices, np.array(expected)[:, :k])
            assert_same(values, np.take_along_axis(x, indices, -1))


def test_a_fused_sixteen_bit_operand_is_sorted_as_it_would_be_stored(cuda_device):
    a, b = (normal(3, 200, dtype="bfloat16", seed=seed) for seed in range(2))
    found = evaluate(lambda a, b: graphc.argsort(a * b), a, b, on=cuda_device)
    np.testing.assert_array_equal(found, stable_order(a * b))


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64"])
def test_dynamic_sizes(dtype, device):
    x = graphc.Graph().input("x", ("rows", "n"), dtype)
    outputs = [graphc.sort(x), graphc.argsort(x.reshape(-1)), *graphc.top_k(x, 3, largest=False)]
    padded = graphc.compile(outputs, on=device, dynamic={"rows": 3, "n": 140})
    for shape in [(3, 140), (2, 3), (0, 9), (1, 77)]:
        data = awkward(dtype, *shape)
        for pair in zip(padded(x=data), graphc.compile(outputs, on="cpu")(x=data), strict=True):
            np.testing.assert_array_equal(*(each.numpy() for each in pair))
    with pytest.raises(graphc.Error, match="k is 3, and the axis has 2 elements"):
        padded(x=awkward(dtype, 1, 2))


def test_contexts_sort_their_own_rows(several):
    x = graphc.Graph().input("x", ("batch", 9))
    program = graphc.compile(graphc.sort(x), on=several(2), parallel="data")
    assert_close(program(x=normal(5, 9)), np.sort(normal(5, 9)), 0)
    assert not program.plan(batch=5).transfers


def test_every_permutation_is_as_likely():
    g = graphc.Graph()
    orders = graphc.compile(graphc.random.permutation(g, 3), on="cpu").loop(1200).numpy()
    found, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(found) == [0, 1, 2]).all() and len(found) == 6
    assert counts.min() > 150


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize(("rows", "count"), [(40, 9), (5, 700), (900, 700)])
@pytest.mark.parametrize("name", ["max", "min", "multiply"])
def test_scatters_that_reduce(name, rows, count, dtype, device):
    x, ids = integers(-2, 3, rows, 4, dtype=dtype), integers(0, rows, count) ** 3 % rows
    updates = (integers(-1, 2, count, 4) | (integers(0, 99, count, 4) > 0)).astype(dtype)
    updates = updates if name == "multiply" else integers(-90, 90, count, 4, dtype=dtype)
    found = evaluate(lambda x, i, u: getattr(x.at[i], name)(u), x, ids, updates, on=device)
    getattr(np, name if name == "multiply" else f"{name}imum").at(x, ids, updates)
    assert_close(found, x, 0)


def test_a_dynamic_scatter_ignores_its_padding(device):
    g = graphc.Graph()
    x, ids, new = g.input("x", ("m",)), g.input("ids", ("n",), "int32"), g.input("new", ("n",))
    outputs = [x.at[ids].max(new), x.at[ids].min(new), x.at[ids].multiply(new)]
    program = graphc.compile(outputs, on=device, dynamic={"m": 4, "n": 8})
    found = [each.tolist() for each in program(x=[-9, 2, 3], ids=[0, 2, 0], new=[-1, 5, -4])]
    assert found == [[-1, 2, 5], [-9, 2, 3], [-36, 2, 15]]
