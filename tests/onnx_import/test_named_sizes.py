"""One graph for all sizes, which the standard's tests, with their fixed shapes, never ask for."""

import itertools

import numpy as np
import pytest

import graphc
from graphc.frontends.onnx import symbolic
from graphc.ir import dims
from graphc.ops.vocabulary import VOCABULARY
from tests.helpers import evaluate, normal
from tests.onnx_import.models import assert_agrees, parse, saved

FEEDS = [{"x": normal(*shape)} for shape in [(1, 2, 5), (3, 2, 8), (2, 2, 13)]]
LITERALS = {
    **{name: np.int64([n]) for n, name in enumerate(["zero", "one", "two", "three"])},
    "back": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "front": np.int64([-(2**63)]),
    "i0": np.int64(0),
    "i1": np.int64(1),
    "i2": np.int64(2),
    "half": np.float32(0.5),
    "w": normal(2, 2, 3),
}
PREAMBLE = (
    "shape = Shape(x) n = Gather(shape, zero) t = Gather(shape, two) length = Gather(shape, i2)"
)
BODIES = {
    "reshape": "s = Concat <axis = 0> (t, back, n) y = Reshape(x, s)",
    "a shape with one size replaced": "s = ScatterElements(shape, one, t) y = Expand(half, s)",
    "product of sizes": "s = ReduceProd(shape) y = Reshape(x, s)",
    "expand as PyTorch writes it": """
        s = Concat <axis = 0> (n, back, t) free = Equal(s, back) full = Where(free, one, s)
        y = Expand(half, full)""",
    "halving": "less = Sub(t, three) h = Div(less, two) y = Slice(x, zero, h, two)",
    "division toward zero": "a = Sub(three, t) h = Div(a, two) m = Abs(h) y = ConstantOfShape(m)",
    "through floats": """
        f = Cast <to = 1> (t) m = Mul(f, half) c = Ceil(m) h = Cast <to = 7> (c)
        y = Slice(x, h, end, two)""",
    "a size as data": "f = Cast <to = 1> (t) r = Sqrt(f) y = Div(x, r)",
    "the last step broadcasts": "last = Slice(x, back, end, two) y = Sub(x, last)",
    "the first step is squeezed": "first = Slice(x, zero, one, two) y = Squeeze(first, two)",
    "gather from the back": "i = Neg(i1) y = Gather <axis = 2> (x, i)",
    "gather at a size": "i = Sub(length, i2) y = Gather <axis = 2> (x, i)",
    "reversal": "y = Slice(x, back, front, two, back)",
    "range": "r = Range(i1, length, i2) y = Gather <axis = 2> (x, r)",
    "pad to a multiple": """
        over = Mod(t, three) more = Sub(three, over) p = Concat <axis = 0> (back, more)
        y = Pad(x, p, "", two)""",
    "split": "a, y = Split <axis = 2, num_outputs = 2> (x)",
    "triangle": "s = Concat <axis = 0> (t, t) m = Expand(half, s) y = Trilu(m, one)",
    "top k": "k = Min(t, three) y, i = TopK(x, k)",
    "resize to sizes": """
        more = Add(t, three) s = Concat <axis = 0> (n, two, more)
        y = Resize <mode = "linear"> (x, "", "", s)""",
    "resize by scales": 's = Constant <value_floats = [1.0, 1.0, 1.5]> () y = Resize(x, "", s)',
    "convolution": 'y = Conv <auto_pad = "SAME_LOWER", strides = [2]> (x, w)',
    "transposed": "y = ConvTranspose <pads = [1, 0], strides = [2], output_padding = [1]> (x, w)",
    "max pool": "m, y = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)",
    "average pool": "y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1]> (x)",
    "einsum": 'y = Einsum <equation = "nct,ndt->dnc"> (x, x)',
    "a loop over a size": """
        y, ys = Loop(length, "", half) <body = b (int64 i, bool c, float total) => (d, new, seen) {
            d = Identity(c) row = Gather <axis = 2> (x, i) s = ReduceSum <keepdims = 0> (row)
            new = Add(total, s) seen = Identity(row)
        }>""",
    "a loop that data ends": """
        s = ReduceSumSquare <keepdims = 0> (x) yes = Greater(s, half)
        y, m = Loop("", yes, x, s) <body = b (int64 i, bool c, float[N, 2, T] v, float e)
            => (d, u, f) {
            u = Mul(v, half) f = ReduceSumSquare <keepdims = 0> (u) d = Greater(f, half)
        }>""",
    "a loop that data or a size ends": """
        yes = Greater(length, i0)
        y = Loop(length, yes, x) <body = b (int64 i, bool c, float[N, 2, T] v) => (d, u) {
            u = Mul(v, half) f = ReduceMax <keepdims = 0> (u) d = Greater(f, half)
        }>""",
    "a bad index in the other branch": """
        s = ReduceSumSquare <keepdims = 0> (x) c = Less(s, half) far = Cast <to = 7> (s)
        y = If(c) <then_branch = a () => (z) { z = Gather <axis = 1> (x, far) },
                   else_branch = b () => (z) { z = Gather <axis = 1> (x, i0) }>""",
    "a choice by size": """
        limit = Mul(three, two) c = Less(t, limit)
        y = If(c) <then_branch = a () => (z) { z = Neg(x) },
                   else_branch = b () => (z) { z = Abs(x) }>""",
}


def saved_with(body, folder):
    text = f"(float[N, 2, T] x) => (y) {{ {PREAMBLE} {body} }}"
    return saved(parse(text, **LITERALS), folder)


@pytest.mark.parametrize("dynamic", [None, {"N": 3, "T": 14}], ids=["exact", "dynamic"])
@pytest.mark.parametrize("name", BODIES)
def test_against_onnx_runtime(name, dynamic, tmp_path):
    assert_agrees(saved_with(BODIES[name], tmp_path), FEEDS, dynamic=dynamic)


def test_shape_arithmetic_leaves_plain_sizes_and_no_work(tmp_path):
    g = graphc.load(saved_with(BODIES["reshape"], tmp_path))
    assert g["y"].shape == ("T", 2, "N")
    assert len(graphc.compile(-g["y"], on="cpu").plan(N=2, T=3).kernels) == 1
    assert graphc.load(saved_with(BODIES["expand as PyTorch writes it"], tmp_path))["y"].shape == (
        "N",
        1,
        "T",
    )


def test_a_size_that_no_formula_gives_must_be_fixed(tmp_path):
    body = "f = Cast <to = 1> (t) r = Sqrt(f) s = Cast <to = 7> (r) y = Expand(half, s)"
    with pytest.raises(graphc.Error, match=r"'y' \(Expand\): .*sizes={'T': ...}"):
        graphc.load(path := saved_with(body, tmp_path))
    assert_agrees(path, FEEDS[2:], sizes={"T": 13})


@pytest.mark.parametrize("name", sorted(symbolic._ON_SIZES.keys() - {"where"}))
def test_functions_of_named_sizes_agree_with_the_ops(name):
    a, b = dims.Dim.named("a"), dims.Dim.named("b")
    is_logic, function = name.startswith("logical"), VOCABULARY[name]
    arity = function.__wrapped__.__code__.co_argcount
    operands = ([a, b] if is_logic else [a - 3, 2 * b - 3])[:arity]
    bindings = [
        {"a": x, "b": y} for x, y in itertools.product(range(2 if is_logic else 7), repeat=2)
    ]
    numbers = [np.array([dims.evaluate(each, sizes) for sizes in bindings]) for each in operands]
    result = symbolic.apply(name, *operands)
    assert [dims.evaluate(result, x) for x in bindings] == evaluate(function, *numbers).tolist()
