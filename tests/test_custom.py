import importlib
from unittest import mock

import numpy as np
import pytest
from scipy import special

import graphc
from graphc import custom, nn, testing
from graphc.ops.vocabulary import UNRESERVED, VOCABULARY
from graphc.runtime.cuda import nvcc
from graphc.runtime.cuda.compiler import flags_for
from tests.helpers import ROOT, assert_close, declare, evaluate, normal, plan_of


@pytest.fixture(autouse=True)
def own_vocabulary():
    with mock.patch.dict(VOCABULARY):
        yield


@pytest.fixture
def example():
    return importlib.reload(importlib.import_module("examples.custom_ops"))


def derivatives(function):
    def apply(*operands):
        y = function(*operands)
        first = graphc.grad(graphc.sum(graphc.sin(y)), operands)
        return y, *first, *graphc.grad(graphc.sum(first[0] ** 2), operands)

    return apply


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_elementwise_op_is_like_the_composition(dtype, device):
    @custom.elementwise("a * exp(b)", gradient=lambda g, y, a, b: (g * graphc.exp(b), g * y))
    def scaled(a, b):
        return a * np.exp(b)

    arrays = normal(5, 12, dtype=dtype) / 2, normal(12, dtype=dtype) / 2
    expected = evaluate(derivatives(lambda a, b: a * graphc.exp(b)), *arrays)
    for actual, wanted in zip(
        evaluate(derivatives(scaled), *arrays, on=device), expected, strict=True
    ):
        assert_close(actual, wanted)


def test_it_fuses_into_products_rows_and_loops(example, cuda_device):
    def model(softsign):
        def apply(x, w):
            last, _ = graphc.scan(lambda h, _: (softsign(h @ w), None), x, length=3)
            return softsign(x @ w), graphc.softmax(softsign(x)), last

        return apply

    arrays = normal(32, 16, dtype="float16"), normal(16, 16, dtype="float16")
    ours, plain = model(example.softsign), model(lambda x: x / (1 + abs(x)))
    assert len(plan_of(ours, *arrays).kernels) == len(plan_of(plain, *arrays).kernels) == 2
    for actual, wanted in zip(
        evaluate(ours, *arrays, on=cuda_device), evaluate(plain, *arrays), strict=True
    ):
        assert_close(actual, wanted)


def test_an_op_that_is_defined_again_is_another(device):
    def defined(number):
        @custom.elementwise(f"x + {number}")
        def shifted(x):
            return x + number

        return shifted

    results = evaluate(lambda x: [defined(1)(x), defined(2)(x)], np.zeros(3, "float32"), on=device)
    assert [each[0] for each in results] == [1, 2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_takes_views_and_steps_of_a_scan(dtype, example, device):
    def apply(x):
        _, stepped = graphc.scan(lambda _, row: (None, example.row_median(row)), None, x)
        return (
            example.row_median(x.mT * 2),
            stepped,
            graphc.grad(example.row_median(x).sum(), [x])[0],
        )

    x = np.random.default_rng(0).permutation(3 * 7 * 9).reshape(3, 7, 9).astype(dtype)
    across, stepped, gradient = evaluate(apply, x, on=device)
    medians = np.median(x.astype("float64"), -1)
    np.testing.assert_array_equal(across, 2 * np.median(x.astype("float64"), 1))
    np.testing.assert_array_equal(stepped, medians)
    np.testing.assert_array_equal(gradient, x == medians[..., None])


def kernel_of(tmp_path, text, **changes):
    (tmp_path / "own.cu.j2").write_text(text)
    options = {"result": lambda x, by: (x.shape, x.dtype), "blocks": 1, **changes}

    @custom.kernel(tmp_path / "own.cu.j2", **options)
    def shift(x, *, by=1):
        return x + by

    return shift


SHIFT = "if (threadIdx.x < {{ x.size }}) {{ out }}[threadIdx.x] = {{ x }}[threadIdx.x] + {{ by }};"


def test_options_and_model_files(tmp_path, device):
    shift = kernel_of(tmp_path, SHIFT)
    assert evaluate(lambda x: shift(shift(x), by=5), np.arange(2), on=device).tolist() == [6, 7]
    (tmp_path / "model.yaml").write_text(
        "graphc: 1\ninputs: {x: {shape: [2]}}\nnodes: {y: {op: shift, in: [x], by: 3}}"
    )
    copy = graphc.from_networkx(graphc.load(tmp_path / "model.yaml").to_networkx())
    assert graphc.compile(copy["y"], on=device)(x=[0, 1]).numpy().tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("{{ y }}", {}, "shift: in the template: 'y' is undefined"),
        ("\n{% if %}", {}, "in line 2 of the template"),
        ("no_such_function();", {}, "no_such_function"),
        (SHIFT, {"blocks": 0}, "blocks must be at least 1"),
        (SHIFT, {"threads": 48}, "a multiple of 32"),
        (SHIFT, {"shared_bytes": 1 << 20}, "a block has only 227"),
    ],
)
def test_mistakes_in_a_kernel(text, changes, message, tmp_path):
    with pytest.raises(graphc.Error, match=message):
        evaluate(kernel_of(tmp_path, text, **changes), normal(4), on="emulator")


def test_a_custom_gradient_replaces_the_compositions(example, device):
    def apply(x):
        return example.quantized(x), graphc.grad(graphc.sum(example.quantized(x) ** 2), [x])[0]

    y, gradient = evaluate(apply, x := normal(9), on=device)
    np.testing.assert_array_equal([y, gradient / 2], [np.round(16 * x) / 16] * 2)


def test_mistakes_in_gradients():
    (x,), _ = declare(normal(2, 3))
    rules = {
        None: "defined without a gradient",
        lambda g, y, x: (g, g): "one value, or None, for each operand",
        lambda g, y, x: g.sum(): r"the gradient of x, which is float32\[2, 3\], is Value",
    }
    for rule, message in rules.items():
        with pytest.raises(graphc.Error, match=message):
            graphc.grad(custom.elementwise("x", gradient=rule)(lambda x: x)(x).sum(), [x])
    with pytest.raises(graphc.Error, match=r"'layer.weight' would get no gradient"):
        custom.gradient(lambda g, y, x: g)(lambda x: nn.dense(x, 3, bias=False, name="layer"))(x)


def test_every_op_of_the_first_release_remains_and_no_later_one_takes_a_name_from_users(tmp_path):
    released = set((ROOT / "tests" / "fixtures" / "released_ops.txt").read_text().split())
    own = {name for name, x in VOCABULARY.items() if x.__module__.startswith("graphc.")}
    assert own == released | UNRESERVED
    assert not released & UNRESERVED

    with mock.patch.dict(VOCABULARY):

        @custom.elementwise("2 * x")
        def huber_loss(x):
            return 2 * x

        text = "graphc: 1\ninputs: {x: {shape: []}}\nnodes: {y: {op: huber_loss, in: [x]}}"
        (tmp_path / "model.yaml").write_text(text)
        assert graphc.load(tmp_path / "model.yaml")["y"].eval(x=3) == 6


def test_graphcs_own_names_are_taken():
    with pytest.raises(graphc.Error, match="has an op named 'relu' already"):

        @custom.elementwise("x")
        def relu(x):
            return x


def test_snapshots_show_what_has_changed(example, tmp_path):
    step, path = example.training_step("cpu"), tmp_path / "snapshots" / "step"
    with pytest.raises(AssertionError, match="there is no"):
        testing.assert_snapshot(step, path)
    testing.assert_snapshot(step, path, update=True)
    testing.assert_snapshot(importlib.reload(example).training_step("cpu"), path)
    source = path.with_suffix(".cu")
    source.write_text(source.read_text().replace("1 + gc::abs(x)", "2 + gc::abs(x)"))
    with pytest.raises(AssertionError, match=r"\+.*1 \+ gc::abs\(x\)"):
        testing.assert_snapshot(step, path)


def test_a_users_cuda_has_the_runtimes_header_even_in_a_loop():
    @custom.elementwise("erfcf(x)")
    def complement(x):
        return 1 - special.erf(x)

    def flags(function):
        def loop(xs):
            return graphc.scan(lambda h, x: (function(h + x), None), xs[0], xs)[0]

        return flags_for(plan_of(loop, normal(5, 8)).codes)

    assert nvcc.WITHOUT_RUNTIME_HEADER in flags(graphc.tanh)
    assert nvcc.WITHOUT_RUNTIME_HEADER not in flags(complement)
