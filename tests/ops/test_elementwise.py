"""The elementwise functions in every type, on ordinary values and at every edge."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import graphc
from graphc.ir import dtypes
from tests.helpers import TOLERANCES, declare, evaluate
from tests.ops.examples import Example

FLOAT_UNARY = """acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p log2 log10
    reciprocal rsqrt sigmoid sin sinh sqrt tan tanh isfinite isinf isnan
    signbit lgamma""".split()
FLOAT_BINARY = "atan2 copysign divide hypot logaddexp nextafter".split()
NUMBER_UNARY = "ceil floor negative positive relu round sign square trunc".split()
NUMBER_BINARY = ["floor_divide", "pow", "remainder", "subtract"]
ANY_UNARY = ["abs", "logical_not"]
ANY_BINARY = """add multiply maximum minimum equal not_equal less less_equal greater
    greater_equal logical_and logical_or logical_xor""".split()
BIT_BINARY = ["bitwise_and", "bitwise_or", "bitwise_xor"]
SHIFTS = ["bitwise_left_shift", "bitwise_right_shift"]
UNARY = [*FLOAT_UNARY, *NUMBER_UNARY, *ANY_UNARY, "bitwise_invert"]
FUNCTIONS = [*UNARY, *FLOAT_BINARY, *NUMBER_BINARY, *ANY_BINARY, *BIT_BINARY, *SHIFTS]


def log_gamma(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or beyond float64
        return math.inf


REFERENCES = {
    "erf": special.erf,
    "lgamma": np.vectorize(log_gamma, otypes=["float64"]),
    "sigmoid": special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "nextafter": lambda a, b: np.where(a == b, b, np.nextafter(a, b)),
    "relu": lambda x: np.maximum(x, 0),
}
# Either zero may come out of these when both are offered.
EITHER_ZERO = {"maximum", "minimum", "relu", "sign"}


def smooth_examples():
    """float64 operands inside each differentiable function's domain, away from its kinks."""
    a, b = np.array([0.31, 0.83, 0.52, 0.17]), np.array([0.74, 0.22, 0.63, 0.49])
    signs = np.array([1, -1, 1, -1])
    positive = ("log", "log2", "log10", "sqrt", "rsqrt", "pow")
    examples = []
    for name in (
        FLOAT_UNARY + FLOAT_BINARY + NUMBER_UNARY + NUMBER_BINARY + ["abs"] + ANY_BINARY[:4]
    ):
        if not name.startswith(("is", "signbit")):
            first = a + 1 if name == "acosh" else a if name in positive else a * signs
            arrays = (first,) if name in UNARY else (first, b * signs[::-1])
            examples.append(Example(name, getattr(graphc, name), None, arrays))
    return examples


def edge_values(dtype):
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, info.min, info.max]
        return np.array([value for value in values if value >= info.min], dtype)
    info = ml_dtypes.finfo(dtype)
    values = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 20.25, 100, info.smallest_subnormal, info.max, np.inf]
    return np.array([*values, *(-float(value) for value in values), np.nan], "float64").astype(
        dtype
    )


def functions_for(dtype):
    if dtype in dtypes.FLOATS:
        return FLOAT_UNARY + FLOAT_BINARY + NUMBER_UNARY + NUMBER_BINARY + ANY_UNARY + ANY_BINARY
    bits = [*ANY_UNARY, *ANY_BINARY, *BIT_BINARY, "bitwise_invert"]
    return bits if dtype == dtypes.BOOL else bits + NUMBER_UNARY + NUMBER_BINARY + SHIFTS


def reference(name, a, b):
    function, dtype = REFERENCES.get(name) or getattr(np, name), a.dtype
    if name == "pow" and dtype in dtypes.INTEGERS:
        inverse = np.where((a == 1) | (a == -1), a ** (b % 2), 0)
        return np.where(b < 0, inverse, a ** np.maximum(b, 0))
    if dtype in dtypes.HALVES and name != "nextafter":
        a, b = a.astype("float32"), b.astype("float32")
    result = function(a) if name in UNARY else function(a, b)
    return result if result.dtype == bool else result.astype(dtype)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_function_at_every_edge(dtype, device):
    a, b = (
        np.array(x, dtype)
        for x in zip(*itertools.product(edge_values(dtype), repeat=2), strict=True)
    )
    names = functions_for(dtype)

    def ours(a, b):
        return {name: getattr(graphc, name)(*(a, b)[: 1 if name in UNARY else 2]) for name in names}

    for name, actual in evaluate(ours, a, b, on=device).items():
        with np.errstate(all="ignore"):
            expected = reference(name, a, b)
        assert actual.dtype == expected.dtype, name
        if actual.dtype not in dtypes.FLOATS:
            np.testing.assert_array_equal(actual, expected, name)
            continue
        actual, expected = actual.astype("float64"), expected.astype("float64")
        tolerance = 0 if name == "nextafter" else TOLERANCES[dtype.name]
        tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal) * (name != "nextafter")
        np.testing.assert_allclose(actual, expected, tolerance, tiny, err_msg=name)
        zeros = (expected == 0) & (name not in EITHER_ZERO)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), name)


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_casts_between_all_types(source, device):
    x = edge_values(source)
    # C leaves it open what a float outside an integer type's range becomes.
    with np.errstate(invalid="ignore"):  # bfloat16 warns of comparing a NaN
        small = x[(x >= 0) & (x < 127)]

    def ours(x, small):
        return [
            (small if source in dtypes.FLOATS and to in dtypes.INTEGERS else x).astype(to)
            for to in dtypes.ALL
        ]

    with np.errstate(all="ignore"):
        for actual, expected in zip(
            evaluate(ours, x, small, on=device), ours(x, small), strict=True
        ):
            assert actual.dtype == expected.dtype
            np.testing.assert_array_equal(actual.astype("float64"), expected.astype("float64"))


@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
def test_every_16_bit_float_converts_exactly(half, cuda_device):
    """Holds the conversion instructions and their twins in the emulator to the same answers."""
    every = np.arange(1 << 16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        ties = ((wide[:-1].astype("float64") + wide[1:]) / 2).astype("float32")
        floats = np.concat([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        doubles = np.nextafter(ties.astype("float64"), np.inf)

        def ours(every, floats, doubles):
            return every.astype("float32"), floats.astype(half), doubles.astype(half)

        results = evaluate(ours, every, floats, doubles, on=cuda_device)
        # Just above a tie rounds up, which a double that is first rounded to float would not.
        for actual, expected in zip(
            results, ours(every, floats, np.nextafter(ties, np.inf)), strict=True
        ):
            np.testing.assert_array_equal(actual.astype("float32"), expected.astype("float32"))


def test_an_explicit_cast_rounds_inside_a_fused_kernel(device):
    x = np.array([1.001, 257.0, 1e10], "float32")
    results = evaluate(
        lambda x: [x.astype(half).astype("float32") - x for half in dtypes.HALVES], x, on=device
    )
    with np.errstate(over="ignore"):
        for actual, half in zip(results, dtypes.HALVES, strict=True):
            np.testing.assert_array_equal(actual, x.astype(half).astype("float32") - x)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("int8", "uint8", "int16"),
        ("bool", "int8", "int8"),
        ("float32", np.sqrt(64), "float32"),
        ("bfloat16", np.ones(3), "bfloat16"),
        ("int32", 0.5, "float32"),
        ("int32", np.sqrt(64), "float32"),
        ("int8", 3, "int8"),
        ("int8", np.arange(3), "int64"),
        ("bool", 1, "int64"),
    ],
)
def test_promotion(first, second, expected):
    graph = graphc.Graph()
    a = graph.input("a", (3,), first)
    b = graph.input("b", (3,), second) if isinstance(second, str) else second
    assert (a + b).dtype == (b + a).dtype == expected


def test_nothing_becomes_float64_unasked():
    (x,), _ = declare(np.arange(3))
    assert {y.dtype.name for y in (x / x, graphc.mean(x), graphc.exp(x), graphc.var(x))} == {
        "float32"
    }


def test_a_python_integer_outside_the_type():
    x = np.array([0, 255], "uint8")
    assert np.array(evaluate(lambda x: (x < 300, x == -1), x)).tolist() == [[True] * 2, [False] * 2]
    with pytest.raises(graphc.Error, match="300 cannot be held in uint8"):
        evaluate(lambda x: x + 300, x)


def test_operators_work_in_both_directions():
    x, y = np.array([3, -4, 5]), np.array([2, 3, 1])

    def apply(a, b):
        arithmetic = [a + b, a - b, a * b, a / b, a // b, a % b, a**b]
        return [*arithmetic, a & b, a | b, a ^ b, a << b, a >> b, a < b, a >= b, a == b, a != b]

    for ours in (lambda a: apply(a, y), lambda a: apply(x, a - x + y)):
        for actual, expected in zip(evaluate(ours, x), apply(x, y), strict=True):
            np.testing.assert_allclose(actual, expected)
    assert (
        np.array(evaluate(lambda a: [-a, +a, abs(a), ~a], x)).tolist()
        == np.array([-x, +x, abs(x), ~x]).tolist()
    )


def test_sigmoid_keeps_a_subnormal_result(device):
    x = np.float32([-87.5, -88, -88.5])
    expected = special.expit(x.astype("float64"))
    np.testing.assert_allclose(evaluate(graphc.sigmoid, x, on=device), expected, 1e-6)


def gelus_parts(x, approximate):
    """The distribution function, and its derivative."""
    if approximate == "none":
        return special.ndtr(x), np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    tanh = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return (1 + tanh) / 2, (1 - tanh**2) / np.sqrt(2 * np.pi) * (1 + 3 * 0.044715 * x * x)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 2e-7), ("float64", 1e-15)])
def test_gelu_and_its_slope_all_along_the_line(dtype, error, approximate, device):
    def ours(x):
        return [y := graphc.gelu(x, approximate), *graphc.grad(y.sum(), [x])]

    x = np.array([*np.linspace(-12, 12, 4001), -0.0, 1e-30, -100, 100, -1e18, 1e18], dtype)
    value, slope = evaluate(ours, x, on=device)
    share, density = gelus_parts(wide := x.astype("float64"), approximate)
    assert (abs(value - wide * share) <= error * abs(wide)).all()
    np.testing.assert_array_equal(np.signbit(value), np.signbit(x))
    np.testing.assert_allclose(slope, share + wide * density, rtol=0, atol=15 * error)
    largest = np.finfo(dtype).max
    edges = np.array([largest, -largest, np.inf, -np.inf, np.nan], dtype)
    expected = [largest, 0, np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(evaluate(ours, edges, on=device)[0], expected)
