"""Small inputs that other compilers got wrong, each standing for a kind of fault."""

import numpy as np
import pytest

import graphc
from graphc import nn, random
from tests.helpers import assert_close, evaluate, normal, to_numpy

NAN, INF = np.nan, np.inf


def f32(*numbers):
    return np.array(numbers, "float32")


@pytest.mark.parametrize("length", [2, 300, 70_001])
def test_a_nan_wins_a_comparing_reduction(length, device):
    x = np.tile(f32(4.6), (3, length))
    x[0, 0] = x[1, -1] = x[1, length // 2] = NAN

    def ours(x):
        return [f(x, axis=1) for f in (graphc.argmax, graphc.argmin, graphc.max, graphc.min)]

    np.testing.assert_equal(
        evaluate(ours, x, on=device), [x.argmax(1), x.argmin(1), x.max(1), x.min(1)]
    )


def test_empty_arrays(device):
    a, b = np.zeros((4, 0), "float32"), np.zeros((0, 4), "float32")

    def apply(m, a, b):
        joined = m.concat([a, a @ b + 1], axis=1)
        return [
            a @ b,
            b @ a,
            m.sum(a, 1),
            m.prod(a),
            m.all(b, 0),
            m.max(b, 1),
            m.exp(a),
            joined,
            m.pad(a, 1),
        ]

    np.testing.assert_equal(
        evaluate(lambda a, b: apply(graphc, a, b), a, b, on=device), apply(np, a, b)
    )
    assert np.isnan(evaluate(graphc.mean, a, on=device))
    with pytest.raises(graphc.Error, match="an empty axis has no maximum"):
        evaluate(graphc.max, a)


def test_an_empty_batch(device):
    x = graphc.Graph().input("x", ("batch", 3))
    logits = nn.dense(x, 2, name="d")
    outputs = [graphc.softmax(logits), *graphc.grad(graphc.sum(logits), [x.graph["d.weight"]])]
    np.testing.assert_equal(
        to_numpy(graphc.compile(outputs, on=device)(x=np.zeros((0, 3)))),
        [np.zeros((0, 2)), np.zeros((3, 2))],
    )


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    g = graphc.Graph()
    made = (g.arange(262144)[:, None] * 7 + g.arange(8960)).astype("uint8")
    table = graphc.compile(made, on="cuda:0")()
    t, row = g.input("t", made.shape, "uint8"), g.input("row", (), "int32")
    outputs = (
        t[row],
        t[239674],
        graphc.sum(t, axis=1)[239674],
        graphc.sum(t),
        t.at[row].set(9)[-22470],
    )
    results = to_numpy(graphc.compile(outputs, on="cuda:0")(t=table, row=239674))
    expected = (239674 * 7 + np.arange(8960)).astype("uint8")
    total = expected.sum(dtype="int64")
    np.testing.assert_equal(results, [expected, expected, total, total * 262144, np.full(8960, 9)])
    np.testing.assert_equal(table[239674].numpy(), expected)


def test_wide_offsets_are_used_only_where_they_are_needed():
    def source(rows):
        g = graphc.Graph()
        table, row = g.input("table", (rows, 8960)), g.input("row", (), "int32")
        return "".join(
            kernel.source for kernel in graphc.compile(table[row], on="cpu").plan().kernels
        )

    assert "int64_t(checked_index" in source(262144).replace("gc::", "")
    assert "const int64_t" not in source(1000)


def test_signed_integer_division(device):
    results = evaluate(lambda x: (x // -2, x % -2), np.array([3, 4]), on=device)
    np.testing.assert_equal(results, [[-2, -2], [-1, 0]])


def test_repeated_indices_add_up_in_a_gradient(device):
    assert evaluate(lambda x: graphc.grad(graphc.sum(x[[0, 0]]), [x])[0], f32(1), on=device) == [2]


def test_a_named_size_of_one_does_not_broadcast(device):
    x = graphc.Graph().input("x", ("n",))
    with pytest.raises(graphc.Error, match="a named size matches only itself and 1"):
        x + np.ones((3, 5))
    # A computed size is compared at the call.
    (gradient,) = graphc.grad(graphc.sum(x[1:] + np.ones((3, 5))), [x])
    program = graphc.compile(gradient, on=device)
    assert program(x=np.ones(6)).numpy().tolist() == [0, 3, 3, 3, 3, 3]
    with pytest.raises(graphc.Error, match=r"add: .* does not broadcast"):
        program(x=np.ones(2))


def test_updates_read_old_values(device):
    g = graphc.Graph()
    start = {name: normal(40, 40, seed=n) for n, name in enumerate("abcde")}
    a, b, c, d, e = (g.param(name, value) for name, value in start.items())
    updates = {a: b, b: a, c: c.T + a, d: d @ d, e: e[::-1] - graphc.mean(e, axis=0)}
    old_a = graphc.compile(a, updates=updates, on=device)()
    a, b, c, d, e = start.values()
    np.testing.assert_array_equal(old_a, a)
    for name, expected in zip("abcde", (b, a, c.T + a, d @ d, e[::-1] - e.mean(0)), strict=True):
        assert_close(g.params[name], expected, label=name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_accumulate_in_float32(dtype, device):
    large, ones = np.full(4, 30000, dtype), np.ones((2, 4096), dtype)

    def ours(large, ones):
        running = graphc.cumulative_sum(ones, axis=1)[0, -1]
        scattered = ones.at[np.zeros(4095, int)].add(ones[0])[0, 0]
        return (
            graphc.mean(large),
            graphc.sum(ones[0]),
            (ones @ ones.T)[0, 0],
            ones[0] @ ones[1],
            running,
            scattered,
        )

    assert [float(x) for x in evaluate(ours, large, ones, on=device)] == [
        float(large[0]),
        *[4096] * 5,
    ]


def test_no_rewrite_hides_a_nan_or_a_sign(device):
    x = f32(NAN, INF, 2, -0.0)

    def apply(x):
        return [x * 0, x - x, x / x, 0 / x, x + 0, 0 - x, x - 0, x * 1, x * 3e38 / 3e38, x == x]

    with np.errstate(all="ignore"):
        for actual, expected in zip(evaluate(apply, x, on=device), apply(x), strict=True):
            np.testing.assert_array_equal(actual, expected)
            np.testing.assert_array_equal(
                np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0])
            )


def test_random_nodes_are_not_merged(device):
    g = graphc.Graph()
    x, y = random.normal(g, 50_000), random.normal(g, 50_000)
    assert float(graphc.compile(graphc.var(y + 2 * x), on=device)()) == pytest.approx(5, abs=0.15)


def test_misaligned_vectors(device):
    x = normal(1025)
    np.testing.assert_equal(
        evaluate(lambda x: [x[n:] + 1 for n in range(5)], x, on=device),
        [x[n:] + 1 for n in range(5)],
    )
    y = graphc.Graph().input("y", (1024,))
    np.testing.assert_array_equal(
        graphc.compile(y + 1, on=device)(y=graphc.array(x, on=device)[1:]), x[1:] + 1
    )


def test_a_variance_does_not_cancel(device):
    x = f32(80000, 80001, 80002, 80003)
    normed, variance = evaluate(lambda x: (nn.layer_norm(x), graphc.var(x)), x, on=device)
    np.testing.assert_allclose(normed, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    assert variance == 1.25


def test_losses_are_exact_at_extreme_logits(device):
    logits = f32(1e4, -1e4, -INF)[None]

    def ours(logits, labels, z):
        losses = (
            nn.cross_entropy(logits, labels),
            nn.binary_cross_entropy_with_logits(z, f32(0, 0), reduction="sum"),
        )
        return [
            *losses,
            *graphc.grad(losses[0], [logits]),
            *graphc.grad(losses[1], [z]),
            graphc.softmax(logits * 3e33),
        ]

    results = evaluate(ours, logits, np.array([1]), logits[0, :2], on=device)
    np.testing.assert_equal(
        results, [2e4, 1e4, np.array([[1, -1, 0]]), np.array([1, 0]), np.array([[1, 0, 0]])]
    )
