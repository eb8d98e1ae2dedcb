"""Gradients where a slope is infinite, or a value is."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, evaluate, normal

INF, NAN = np.inf, np.nan


def slopes(functions, x, on):
    def gradients(x):
        return [graphc.grad(graphc.sum(function(x)), [x])[0] for function in functions]

    return evaluate(gradients, np.float32(x), on=on)


def last(step, count, length=2):
    """The last carries of a scan that starts with x in each."""
    return lambda x: graphc.scan(lambda c, _: (step(*c), None), (x,) * count, length=length)[0]


def test_a_carry_that_nothing_reads_has_no_gradient(looping):
    tripled = last(lambda a, b: (3 * a, graphc.sqrt(a)), 2)
    np.testing.assert_equal(slopes([lambda x: tripled(x)[0]], [0, 1], looping), [[9, 9]])


def test_carries_pass_no_gradient_in_the_steps_where_they_do_not_matter(device):
    # The root is 0 in the last step, whose result nothing reads; or in the first, which is lost.
    delayed = last(lambda a, b, c: (a - 1, graphc.sqrt(a), c + b), 3)
    overwritten = last(lambda a, b: (a + 4, graphc.sqrt(a - 1)), 2)
    compared = last(lambda a, b: (graphc.where(b > 5, a, 3 * a), graphc.log(a - 1)), 2)

    def nested(x):
        return last(lambda a, b: last(lambda c, d: (2 * c, 1 / (c - 1)), 2)(a), 2)(x)[0]

    def one_y(x):
        return graphc.scan(lambda a, _: (a + 4, graphc.sqrt(a - 1)), x, length=2)[1][-1]

    functions = [lambda x: delayed(x)[2], lambda x: overwritten(x)[1], lambda x: compared(x)[0]]
    found = slopes([*functions, nested, one_y], [1, 1], device)
    np.testing.assert_equal(found, [[each] * 2 for each in (2.5, 0.25, 9, 16, 0.25)])


def test_a_param_that_only_an_unused_carry_reads_is_left_alone():
    g = graphc.Graph()
    w, other = (g.param(name, np.zeros((2, 2), "float32")) for name in ("w", "other"))
    loss = graphc.sum(last(lambda a, b: (a @ w, graphc.log(a) @ other), 2)(w)[0])
    assert list(optim.SGD(1.0).minimize(loss)) == [w]


def test_elements_that_are_left_out_by_construction_pass_no_gradient(device):
    root = graphc.sqrt
    functions = [
        lambda x: root(x)[1:],
        lambda x: root(x)[[1]],
        lambda x: root(x)[graphc.argmax(x)],
        lambda x: graphc.split(root(x), 2)[1],
        lambda x: root(x).at[0].set(7),
        lambda x: root(x) * [0, 1],
        lambda x: root(x) * x.graph.arange(2),
        lambda x: graphc.triu(root(x)[None], 1),
        lambda x: (root(x)[:, None] @ np.ones((1, 1)))[1],
        lambda x: (graphc.log(x) * graphc.minimum(x, 1))[1],
        lambda x: graphc.where(graphc.isfinite(logs := graphc.log(x)), logs, 0),
        lambda x: x / 4 * (x > 0) + 0 * root(x),
        lambda x: graphc.where(graphc.is_training(x.graph), root(x), x / 4 * (x > 0)),
    ]
    np.testing.assert_equal(slopes(functions, [0, 4], device), [[0, 0.25]] * len(functions))


def test_missing_targets_that_are_masked_pass_no_gradient(device):
    def gradient(x, y):
        return graphc.grad(graphc.sum(graphc.where(y != y, 0, (x - y) ** 2)), [x])[0]

    assert evaluate(gradient, *np.float32([[1, 2], [NAN, 5]]), on=device).tolist() == [0, -6]


def test_a_slope_that_was_asked_for_stays_infinite(device):
    functions = [graphc.sqrt, lambda x: graphc.log(x)[:1], lambda x: graphc.sqrt(x) ** 2]
    np.testing.assert_equal(slopes(functions, [0, 4], device), [[INF, 0.25], [INF, 0], [NAN, 1]])


def test_a_gradient_that_happens_to_be_zero_has_its_second_derivative():
    def curvature(x):
        return graphc.grad(graphc.sum(graphc.log(x)[1:] ** 2), [x])[0]

    np.testing.assert_equal(slopes([curvature], [0, 1], "cpu"), [[0, 2]])


NORMS = [
    lambda x: graphc.std(x, -1),
    lambda x: graphc.std(x, -1, correction=1),
    lambda x: graphc.sqrt(graphc.var(x, -1)),
    lambda x: graphc.hypot(x[:, 0] - 2, x[:, 1] - 2),
    lambda x: graphc.sqrt(graphc.sum((d := x - 2) * d, -1)),
    lambda x: graphc.mean((x - 2) ** 2 * [1, 3], -1) ** 0.5,
    lambda x: graphc.sum(abs(x - 2) ** 3, -1) ** (1 / 3),
    lambda x: graphc.sqrt(graphc.square(x[:, 0] - 2) + graphc.square(x[:, 1] - 2)),
    lambda x: graphc.sqrt((d := (x - 2)[:, None]) @ d.mT),
]


def test_norms_have_a_slope_of_zero_at_zero(device):
    x = np.array([[2, 2], [5, 6.0]])
    for norm, found in zip(NORMS, slopes(NORMS, x, device), strict=True):
        ends = [
            [evaluate(norm, x + side * nudge).sum() for side in (1e-6, -1e-6)]
            for nudge in np.eye(4).reshape(4, 2, 2)
        ]
        assert found[0].tolist() == [0, 0]
        assert_close(found[1], (np.subtract(*np.transpose(ends)) / 2e-6)[2:], 1e-5)


def test_a_norms_gradient_has_a_finite_gradient_at_zero():
    def penalty(norm):
        return lambda x: (graphc.grad(graphc.sum(norm(x)), [x])[0] - 1) ** 2

    assert not np.any(slopes(list(map(penalty, NORMS)), [[2, 2]], "cpu"))


def test_impossible_terms_of_a_log_sum_have_no_share(device):
    def chained(x):
        return graphc.logaddexp(graphc.logaddexp(x[:, 0], x[:, 1]), x[:, 2])

    functions = [
        chained,
        lambda x: graphc.logsumexp(x, -1),
        lambda x: graphc.logaddexp(graphc.logsumexp(x[:, :2], -1), x[:, 2]),
    ]
    x = [[-INF, -INF, 3], [-INF, -INF, -INF], [0, -INF, 0], [INF, 1, -INF], [INF, INF, 0]]
    shares = [[0, 0, 1], [0, 0, 0], [0.5, 0, 0.5], [1, 0, 0], [0.5, 0.5, 0]]
    for found in slopes(functions, x, device):
        assert_close(found, shares)
    (written_out,) = slopes([lambda x: graphc.log(graphc.exp(x).sum(-1))], x[:3], device)
    assert_close(written_out, shares[:3])


def test_a_log_sum_keeps_its_nans_and_infinities(device):
    x = np.float32([[-INF, -INF], [INF, 0], [NAN, INF], [NAN, 0]])
    found = evaluate(lambda x: graphc.logsumexp(x, -1), x, on=device)
    np.testing.assert_equal(found, [-INF, INF, NAN, NAN])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_infinite_logits(dtype, device):
    def losses(z, t):
        each = nn.binary_cross_entropy_with_logits(z, t, reduction="none")
        return each, *graphc.grad(graphc.sum(each), [z])

    z, t = np.array([[INF, -INF, INF, -INF, INF, NAN], [1, 0, 0, 1, 0.5, 0]], dtype)
    np.testing.assert_equal(
        evaluate(losses, z, t, on=device), [[0, 0, INF, INF, INF, NAN], [0, 0, 1, -1, 0.5, NAN]]
    )


def test_a_probability_of_zero_has_a_gradient():
    def gradient(z, t):
        return graphc.grad(nn.cross_entropy(z, t), [t])[0]

    assert_close(evaluate(gradient, *np.float32([[0, 0], [1, 0]])), np.log([2, 2]))


def test_a_mask_after_a_softmax_guards_its_empty_rows(device):
    def gradient(scores, seen):
        weights = graphc.softmax(scores + graphc.where(seen, 0.0, -INF))
        return graphc.grad(graphc.sum(graphc.where(seen, weights, 0) * [1, 5]), [scores])[0]

    found = evaluate(gradient, np.zeros((2, 2), "float32"), [[False] * 2, [True] * 2], on=device)
    assert found.tolist() == [[0, 0], [-1, 1]]


def test_ordinary_layers_pay_for_no_guard():
    g = graphc.Graph()
    x = nn.embedding(g.input("ids", (4, 6), "int32"), 10, 8)
    x = nn.dropout(nn.dense(nn.layer_norm(x), 8, activation="gelu"), 0.5) * normal(8)
    x = nn.batch_norm(nn.dense(nn.lstm(x, 8)[0][:, -1], 8))
    x = nn.max_pool1d(graphc.relu(x)[:, None], 2)[:, 0]
    optim.SGD(0.5).minimize(nn.cross_entropy(x, g.input("y", (4,), "int32")))
    guarded = [value for value in g.values if value.op.name == "isnan"]
    assert all(value.size <= 24 for value in guarded)  # one for each row, or channel, at most


def test_a_gradient_by_a_stray_value_warns(recwarn):
    g = graphc.Graph()
    x, unused = g.input("x", (2, 2)), g.param("unused", 1.0)
    loss = graphc.sum(graphc.stop_gradient(column := x[:, 0]))
    graphc.grad(loss, [x, column, unused])
    assert not recwarn
    with pytest.warns(UserWarning, match="does not depend on.*pass the one") as caught:
        graphc.grad(loss, [x[:, 0], x[:, 1]])
    assert [each.filename for each in caught] == [__file__]
