"""Every op against NumPy on every device, and every gradient against finite differences."""

import numpy as np
import pytest

import graphc
from graphc.ir import dtypes
from graphc.ops.vocabulary import VOCABULARY
from tests.helpers import assert_close, declare, evaluate, normal, to_numpy
from tests.ops.examples import EXAMPLES
from tests.ops.test_elementwise import FUNCTIONS, smooth_examples

# These have state or no NumPy counterpart, and tests of their own.
TESTED_ELSEWHERE = {"input", "param", "is_training", "stop_gradient"}
TESTED_ELSEWHERE |= {"uniform", "normal", "bernoulli", "dropout", "rnn", "gru", "lstm", "reservoir"}
TESTED_ELSEWHERE |= {"embedding", "embedding_bag", "track", "randint", "categorical"}
TESTED_ELSEWHERE |= {"permutation", "printed", "loop_condition", "streamed", "sample", "dequantize"}
OPS = sorted({example.op for example in EXAMPLES})


def examples_of(op):
    return [example for example in EXAMPLES + smooth_examples() if example.op == op]


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def scalar_of(results):
    """A scalar that weighs each element differently, and whose second derivative is not zero."""
    floats = [x for x in as_list(results) if x.dtype == "float64"]
    terms = (x * normal(*x.shape, dtype="float64", seed=n) for n, x in enumerate(floats))
    return sum(graphc.sum(graphc.sin(term)) for term in terms) if floats else None


def with_gradients(function):
    def both(*inputs):
        results = as_list(function(*inputs))
        loss, floats = scalar_of(results), [x for x in inputs if x.dtype == "float64"]
        return results, [] if loss is None else graphc.grad(loss, floats)

    return both


def test_every_op_has_an_example():
    assert set(VOCABULARY) == {*OPS, *FUNCTIONS, *TESTED_ELSEWHERE}


@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(op, device):
    examples = examples_of(op)

    def all_examples(*inputs):
        inputs = iter(inputs)
        return [
            with_gradients(each.ours)(*(next(inputs) for _ in each.arrays)) for each in examples
        ]

    arrays = [array for example in examples for array in example.arrays]
    on_device, on_cpu = (evaluate(all_examples, *arrays, on=on) for on in (device, "cpu"))
    for example, (results, gradients), (_, on_host) in zip(
        examples, on_device, on_cpu, strict=True
    ):
        for actual, expected in zip(
            results, as_list(example.reference(*example.arrays)), strict=True
        ):
            assert actual.dtype == np.asarray(expected).dtype
            assert_close(actual, expected)
        for actual, expected in zip(gradients, on_host, strict=True):
            assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", sorted({example.op for example in EXAMPLES + smooth_examples()}))
def test_gradients_match_finite_differences(op, order):
    checked = 0
    for example in examples_of(op):
        inputs, feed = declare(*example.arrays)
        floats = {name: x for name, x in zip(feed, inputs, strict=True) if x.dtype == "float64"}
        loss = scalar_of(example.ours(*inputs))
        if loss is None or not floats:
            continue
        if order == 2:
            loss = scalar_of(graphc.grad(loss, list(floats.values())))
        gradients = graphc.compile(graphc.grad(loss, list(floats.values())), on="cpu")(feed)
        forward = graphc.compile(loss, on="cpu")
        for name, gradient in zip(floats, to_numpy(gradients), strict=True):
            expected = central_differences(forward, feed, name)
            assert np.linalg.norm(gradient - expected) <= 1e-6 * max(np.linalg.norm(expected), 1)
            checked += 1
    is_discrete = op in ("any", "all", "argmax", "argmin", "accuracy", "astype")
    is_discrete |= op in ("count_nonzero", "searchsorted", "argsort", "top_k_indices")
    assert checked or is_discrete or op in ("ones_like", "checked_index", "one_hot")


def central_differences(program, feed, name, step=1e-7):
    slopes = np.zeros(feed[name].shape)
    for index in np.ndindex(slopes.shape):
        nudge = np.zeros(slopes.shape)
        nudge[index] = step
        high, low = (float(program(feed | {name: feed[name] + sign * nudge})) for sign in (1, -1))
        slopes[index] = (high - low) / (2 * step)
    return slopes


def test_the_gradient_of_a_cast_has_the_operands_type():
    def gradient(x):
        return graphc.grad(graphc.sum(x.astype("float64") * 3), [x])[0]

    result = evaluate(gradient, normal(4, dtype="float16"))
    assert result.dtype == "float16"
    assert result.tolist() == [3] * 4


@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow
def test_graphs_survive_a_trip_through_networkx_and_a_saved_model(op, tmp_path):
    for example in examples_of(op):
        inputs, feed = declare(*example.arrays)
        results, gradients = with_gradients(example.ours)(*inputs)
        values = [value.named(f"y{n}") for n, value in enumerate(results + gradients)]
        g, expected = inputs[0].graph, to_numpy(graphc.compile(values, on="cpu")(feed))
        graphc.save_model(g, tmp_path / "model.yaml")
        for copy in graphc.from_networkx(g.to_networkx()), graphc.load(tmp_path / "model.yaml"):
            copied = [copy[f"y{n}"] for n in range(len(values))]
            np.testing.assert_equal(to_numpy(graphc.compile(copied, on="cpu")(feed)), expected)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_the_structural_ops_take_every_type(dtype, device):
    x = np.random.default_rng(0).integers(0, 3, (24, 16)).astype(dtype)
    rows = np.array([3, 0, 3, -1], "int16")
    wide = x.astype("int64")

    def ours(x, rows):
        return [
            graphc.pad(graphc.concat([x.T[::-1], x[1:17, :8]], axis=1), 1),
            x[rows],
            x.at[rows].set(x[:4]),
            x.at[rows].add(x[:4]),
            x @ x.T,
            graphc.sum(x, axis=0),
            graphc.max(x, axis=1),
            graphc.argmin(x, axis=0),
            graphc.cumulative_sum(x, axis=1),
        ]

    assigned, added = wide.copy(), wide.copy()
    assigned[rows] = wide[:4]
    np.add.at(added, rows, wide[:4])
    expected = [
        np.pad(np.concat([wide.T[::-1], wide[1:17, :8]], axis=1), 1),
        *(wide[rows], assigned, added, wide @ wide.T, wide.sum(0), wide.max(1), wide.argmin(0)),
        wide.cumsum(1),
    ]
    for actual, wanted in zip(evaluate(ours, x, rows, on=device), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted.astype(actual.dtype))
