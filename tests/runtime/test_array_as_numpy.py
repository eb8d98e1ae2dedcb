"""An `Array` prints and computes as its content does in NumPy."""

import operator
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc.ir import dtypes
from tests.helpers import integers, normal

FLOATS, INTEGERS = np.abs(normal(3, 3)) + 1, integers(1, 5, 3, 3)
ARITHMETIC = [
    divmod,
    *(getattr(operator, name) for name in "add sub mul truediv floordiv mod pow".split()),
]
BITWISE = [getattr(operator, name) for name in "and_ or_ xor lshift rshift".split()]
METHODS = """all any argmax argmin argsort copy cumsum flatten max mean min nonzero prod ravel round
    squeeze std sum tolist transpose var""".split()


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "data", [FLOATS, FLOATS.astype(dtypes.BFLOAT16), INTEGERS], ids=lambda data: data.dtype.name
)
def test_operators_and_ufuncs(data):
    x, is_integer = graphc.array(data, on="cpu"), data is INTEGERS
    for function in [*ARITHMETIC, *BITWISE * is_integer, np.maximum]:
        for ours, theirs in ((x, data), (x[1, 2], data[1, 2])):
            for other, plain in ((2, 2), (data[0, 0],) * 2, (data[0],) * 2, (x[0], data[0])):
                assert_same(function(ours, other), function(theirs, plain))
                assert_same(function(other, ours), function(plain, theirs))
    for function in [operator.neg, operator.pos, abs, np.exp, *[operator.invert] * is_integer]:
        assert_same(function(x), function(data))
    assert_same(x @ x[0], data @ data[0])
    assert_same(data[0].tolist() @ x, data[0].tolist() @ data)
    with pytest.raises(graphc.Error, match=r"cannot compute with Array\(\w+\[3, 3\] on cpu\)"):
        x + [1, 2]


def test_methods(several):
    x = graphc.array(FLOATS, on=several(2), axis=1)
    for name in METHODS:
        assert_same(getattr(x, name)(), getattr(FLOATS, name)())
    for use in (
        lambda a: a.T,
        lambda a: a.nbytes,
        lambda a: a.astype("int8"),
        lambda a: a.clip(1.2, 1.5),
        lambda a: a.sum(axis=1, keepdims=True),
        lambda a: np.std(a, 0, ddof=1),
        lambda a: np.round(a, 1),
        lambda a: np.squeeze(a[:1], 0),
    ):
        assert_same(use(x), use(FLOATS))


def test_bfloat16_accumulates_in_float32():
    x = graphc.array(np.ones(1000), dtype="bfloat16", on="cpu")
    assert (x.sum(), np.sum(x), x.mean(), x.std(), x.cumsum()[-1]) == (1000, 1000, 1, 0, 1000)
    assert (x.T.dtype, x.max().dtype, x[:2].tolist()) == (x.dtype, x.dtype, [1.0, 1.0])
    assert (f"{x[0]:.2f}", f"{x.mean():.1%}", round(x[0], 1)) == ("1.00", "100.0%", 1)
    assert all(np.size(getattr(x, name)()) for name in METHODS)


def test_augmented_assignment_changes_no_array():
    total = first = graphc.array([1, 2], on="cpu")
    total += first
    assert (total.tolist(), first.tolist()) == ([2, 4], [1, 2])
    with pytest.raises(TypeError):
        np.add(first, 1, out=first)


def test_an_integer_scalar_still_repeats_a_sequence():
    count = graphc.array(2, on="cpu")
    assert ([0] * count, count * (1,), "ab" * count) == ([0, 0], (1, 1), "abab")


def test_a_library_that_asks_for_priority_gets_the_array_itself():
    class Sparse:
        __array_priority__ = 10.1

        def __rmatmul__(self, other):
            return other

    x = graphc.array(FLOATS, on="cpu")
    assert x @ Sparse() is x


@pytest.mark.parametrize("function", ARITHMETIC[1:])
def test_arithmetic_with_a_value_makes_a_node(function):
    x = graphc.Graph().input("x", (3, 3))
    for data in (FLOATS.T, FLOATS[0, 1]):
        a = graphc.array(data, on="cpu")
        program = graphc.compile([function(a, x), function(x, a)], on="cpu")
        expected = function(data, FLOATS), function(FLOATS, data)
        np.testing.assert_allclose(program(x=FLOATS), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "shape", [(), (0, 2), (2, 3), (1001,), (7, 6, 30), (2, 40_000), (300, 9, 70)]
)
def test_it_prints_as_numpy_does(shape, several):
    contexts, data = several(2), np.asarray(normal(*shape))
    for axis in (None, *range(len(shape))):
        x = graphc.array(data, on=contexts, axis=axis)
        for options in ({}, {"edgeitems": 1, "threshold": 5, "precision": 2}):
            with np.printoptions(**options):
                assert str(x) == str(data)
                values = np.array2string(data, separator=", ", prefix="Array(")
                assert repr(x).startswith(f"Array({values}, float32{list(shape)} on {contexts[0]}")


@pytest.mark.parametrize(
    ("shape", "axis"), [((4_000_000,), 0), ((2000, 2000), 1), ((2000, 2000), None)]
)
def test_printing_downloads_little_of_a_large_array(shape, axis):
    x = graphc.array(np.ones(shape, dtypes.BFLOAT16), on="cpu/2", axis=axis)
    kind = type(x.context)
    with mock.patch.object(kind, "download", autospec=True, side_effect=kind.download) as download:
        assert "1, ..., 1" in repr(x) and "1 ... 1" in str(x)
    assert 0 < sum(call.args[1].nbytes for call in download.call_args_list) < x.nbytes / 100


def test_the_repr_shows_a_fault_and_leaves_it_to_be_raised(device):
    g = graphc.Graph()
    w = g.param("w", np.float32([1, 2]))
    step = graphc.compile(w[g.input("i", (), "int32")], updates={w: w + 1}, on=device)
    result = step(i=5)
    assert "<unreadable: " in repr(result) and "out of range" in repr(result)
    with pytest.raises(graphc.Error, match="out of range"):
        g.params["w"]


def test_the_repr_outlives_the_graph_and_the_context(device):
    with graphc.Graph() as g:
        result = graphc.compile(g.param("w", 1.5) + 1, on=device)()
    result.context.close()
    assert repr(result) == f"Array(2.5, float32[] on {device})"
