"""`jvp` against finite differences, and against `grad` where slopes are infinite."""

import numpy as np
import pytest

import graphc
from graphc import custom, jvp, nn, vmap
from tests.autodiff.test_vmap import OPS, own_ops  # noqa: F401
from tests.helpers import assert_close, declare, evaluate, normal, plan_of, to_numpy
from tests.ops.examples import floats
from tests.ops.test_conformance import as_list, examples_of, scalar_of
from tests.passes.test_zeros import INF, NAN, NORMS, last


def assert_like_differences(function, *arrays, on="cpu", order=1, step=1e-6):
    """Return how many derivatives were compared. Those of order 2 are of the gradients."""
    inputs, feed = declare(*arrays)
    moved = {name: x for name, x in zip(feed, inputs, strict=True) if x.dtype == "float64"}
    outputs = [y for y in as_list(function(*inputs)) if y.dtype == "float64"]
    if not outputs or not moved:
        return 0
    values = list(moved.values())
    outputs += graphc.grad(scalar_of(outputs), values) if order == 2 else []
    tangents = {name: floats(*x.shape, seed=x.node + 7) for name, x in moved.items()}
    slopes = graphc.compile(jvp(outputs, values, list(tangents.values())), on=on)(feed)
    forward = graphc.compile(outputs, on="cpu")
    ends = [
        to_numpy(forward(feed | {name: feed[name] + side * t for name, t in tangents.items()}))
        for side in (step, -step)
    ]
    for actual, high, low in zip(to_numpy(slopes), *ends, strict=True):
        expected = (high - low) / (2 * step)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert np.linalg.norm(actual - expected) <= 1e-6 * max(np.linalg.norm(expected), 1)
    return len(outputs)


@pytest.mark.parametrize("op", OPS)
def test_every_op_and_its_gradient(op):
    counts = [assert_like_differences(x.ours, *x.arrays, order=2) for x in examples_of(op)]
    is_discrete = op in ("any", "all", "argmax", "argmin", "accuracy", "astype")
    is_discrete |= op in ("count_nonzero", "searchsorted", "argsort", "top_k_indices")
    assert any(counts) or is_discrete or op in ("ones_like", "checked_index", "one_hot")


def test_tangents_take_the_types_of_their_values():
    def slopes(x):
        return jvp([(x.astype("float64") * 3).astype("bfloat16"), x], [x], [np.ones(2)])

    found = evaluate(slopes, normal(2, dtype="float16"))
    assert [(x.dtype, x.tolist()) for x in found] == [("bfloat16", [3, 3]), ("float16", [1, 1])]


def test_tangents_add_up_and_stop_where_gradients_do():
    def slopes(x):
        y = 2 * x
        return jvp([y * y, graphc.stop_gradient(y), graphc.floor(y)], [x, y, x], [1, 10, 100])

    assert evaluate(slopes, np.float32(3)) == [12 * 212, 0, 0]


def recurrence(h, xs, w):
    def step(carries, x):
        h, delayed, steps = carries
        inner, ys = graphc.scan(lambda c, x: (graphc.sin(c) * x, c), delayed, x, reverse=True)
        return (graphc.tanh(inner @ w), h, steps + 1), ys * steps

    lasts, ys = graphc.scan(step, (h, h.graph.ones(2, h.dtype), 0), xs)
    return [*lasts, ys]


RECURRENCE = floats(2), floats(4, 3, 2), floats(2, 2)


@pytest.mark.parametrize("slot", range(3))
def test_nested_scans_by_each_operand_alone(slot):
    def function(x):
        given = (x if n == slot else x.graph.constant(y) for n, y in enumerate(RECURRENCE))
        return recurrence(*given)

    assert assert_like_differences(function, RECURRENCE[slot], order=2)


def test_scans_on_each_device(device):
    assert assert_like_differences(recurrence, *RECURRENCE, on=device)


def test_a_jvp_is_differentiated_again_in_either_mode():
    def slopes(h, xs, w):
        outputs = [y for y in recurrence(h, xs, w) if y.dtype == "float64"]
        return jvp(outputs, [h, w], [graphc.cos(h), w.T])

    assert assert_like_differences(slopes, *RECURRENCE, order=2)


def test_a_jvp_within_a_scans_step():
    def function(x, w):
        return graphc.scan(lambda h, _: (jvp([graphc.sin(h @ w)], [h], [h])[0], h), x, length=3)

    assert assert_like_differences(function, floats(2), floats(2, 2), order=2)


def test_a_scans_tangent_sees_the_same_draws():
    def slopes(x):
        y, _ = graphc.scan(lambda h, _: (nn.dropout(h, 0.25), None), x, length=2)
        return y, *jvp([y], [x], [x])

    y, slope = evaluate(slopes, normal(40), training=True)
    assert 0 < np.count_nonzero(y) < 40
    assert_close(slope, y)


def test_a_hessian_vector_product_through_recomputed_blocks_and_batch_norm():
    def product(recomputes):
        def function(x):
            with x.graph.recompute() if recomputes else x.graph.pinned(None):
                h = graphc.tanh(x)
                loss = graphc.sum(nn.batch_norm(h * h) ** 3)
            return jvp(graphc.grad(loss, [x]), [x, h], [floats(5, 2, seed=1), x])[0]

        return evaluate(function, floats(5, 2), training=True)

    assert_close(product(True), product(False), 1e-12)


def test_jacobians_and_hessians(device):
    def derivatives(x, w):
        y, eye = graphc.tanh(x @ w), x.graph.eye(3, dtype=x.dtype)
        (gradient,) = graphc.grad(y.sum(), [x])
        return [
            vmap(lambda t: jvp([y], [x], [t])[0], out_axes=1)(eye),
            vmap(lambda u: graphc.grad(u @ y, [x])[0])(eye[:2, :2]),
            vmap(lambda t: jvp([gradient], [x], [t])[0])(eye),
            jvp([vmap(lambda column: graphc.tanh(x @ column), 1)(w)], [x], [eye[0]])[0],
        ]

    x, w = floats(3), floats(3, 2)
    y = np.tanh(x @ w)
    jacobian, hessian = ((1 - y * y) * w).T, (-2 * y * (1 - y * y) * w) @ w.T
    expected = jacobian, jacobian, hessian, jacobian[:, 0]
    for actual, wanted in zip(evaluate(derivatives, x, w, on=device), expected, strict=True):
        assert_close(actual, wanted)


def test_the_plan_has_only_the_work_that_the_tangent_needs():
    def gemms(function):
        return str(plan_of(function, normal(64, 32), normal(32, 32), normal(64, 32))).count("GEMM")

    def layers(x, w, t):
        return jvp([graphc.tanh(x @ w) @ w], [x], [t])

    def linear_scan(x, w, t):
        return jvp([graphc.scan(lambda h, _: (h @ w, None), x, length=50)[0]], [x], [t])

    assert (gemms(layers), gemms(linear_scan)) == (3, 1)


def test_a_scans_tangent_keeps_no_steps():
    def slopes(x):
        return jvp([graphc.scan(lambda h, _: (graphc.sin(h), None), x, length=1000)[0]], [x], [x])

    assert plan_of(slopes, x := normal(256)).scratch_bytes <= 8 * x.nbytes


def forward_slopes(functions, x, on="cpu"):
    """The gradient of each function's sum, from a JVP along each axis."""

    def slopes(x):
        basis = x.graph.eye(x.size).reshape(x.size, *x.shape)
        sums = [graphc.sum(function(x)) for function in functions]
        return [y.reshape(x.shape) for y in vmap(lambda t: jvp(sums, [x], [t]))(basis)]

    return evaluate(slopes, np.float32(x), on=on)


def test_elements_that_are_left_out_pass_no_tangent(device):
    root = graphc.sqrt
    functions = [
        lambda x: root(x)[1:],
        lambda x: root(x)[graphc.argmax(x)],
        lambda x: root(x).at[0].set(7),
        lambda x: root(x) * [0, 1],
        lambda x: root(x) * x.graph.arange(2),
        lambda x: graphc.triu(root(x)[None], 1),
        lambda x: graphc.where(graphc.isfinite(logs := graphc.log(x)), logs, 0),
        lambda x: x / 4 * (x > 0) + 0 * root(x),
        lambda x: graphc.where(graphc.is_training(x.graph), root(x), x / 4 * (x > 0)),
        lambda x: root(graphc.pad(x[1:], 1)),
        lambda x: last(lambda a, b: (a * (a > 0) / 2, root(a)), 2)(x)[0],
    ]
    np.testing.assert_equal(forward_slopes(functions, [0, 4], device), [[0, 0.25]] * len(functions))


def test_an_infinite_slope_shows_only_along_its_own_axis():
    np.testing.assert_equal(forward_slopes([graphc.sqrt, graphc.log], [0, 4]), [[INF, 0.25]] * 2)


def test_norms_have_a_slope_of_zero_at_zero():
    x = [[2, 2], [5, 6]]
    for norm, found in zip(NORMS, forward_slopes(NORMS, x), strict=True):
        expected = evaluate(lambda x, f=norm: graphc.grad(f(x).sum(), [x])[0], np.float32(x))
        assert found[0].tolist() == [0, 0]
        assert_close(found, expected)


def test_impossible_terms_of_a_log_sum_have_no_share():
    functions = [lambda x: graphc.logaddexp(x[:, 0], x[:, 1]), lambda x: graphc.logsumexp(x, -1)]
    for found in forward_slopes(functions, [[-INF, 3], [-INF, -INF], [0, 0], [INF, 1]]):
        assert_close(found, [[0, 1], [0, 0], [0.5, 0.5], [1, 0]])


def test_masked_nans_pass_no_tangent():
    def function(x):
        y = x.graph.constant(np.float32([NAN, 5]))
        return graphc.where(y != y, 0, (x - y) ** 2)

    np.testing.assert_equal(forward_slopes([function], [1, 2]), [[0, -6]])


def test_custom_ops_take_their_jvps_from_their_gradients(own_ops):  # noqa: F811
    def function(x):
        return own_ops.row_median(own_ops.softsign(x))

    @custom.elementwise("floor(x)")
    def floored(x):
        return np.floor(x)

    @custom.gradient(lambda grad, out, x: grad[::-1] * [1, 5])
    def turned(x):
        return floored(x)

    @custom.gradient(lambda grad, out, x: graphc.clip(grad, -1, 1))
    def clipped(x):
        return x

    assert assert_like_differences(function, floats(3, 5))
    assert forward_slopes([lambda x: turned(x)[0]], [1, 2])[0].tolist() == [0, 5]
    with pytest.raises(graphc.Error, match="floored was defined without a gradient"):
        forward_slopes([floored], [1, 2])
    with pytest.raises(graphc.Error, match="clipped has no JVP, since its gradient is not linear"):
        forward_slopes([clipped], [1, 2])


MISTAKES = {
    "a list of outputs": lambda x: jvp(x, [x], [x]),
    "a list of values": lambda x: jvp([x], x, [x]),
    "a list of tangents, one for each of the 1 values": lambda x: jvp([x], [x], [x, x]),
    r"x0 is float32\[3\], but its tangent is float32\[2\]": lambda x: jvp([x], [x], [x[1:]]),
    "greater is bool, and only floats": lambda x: jvp([x > 0], [x], [x]),
    "astype is int32, and only floats": lambda x: jvp([x], [x.astype("int32")], [x]),
    "different graphs": lambda x: jvp([x], [x], declare(normal(3))[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(graphc.Error, match=message):
        MISTAKES[message](declare(normal(3))[0][0])


def test_a_stray_value_warns():
    (x,), _ = declare(normal(3))
    with pytest.warns(UserWarning, match="no output depends on.*pass the one"):
        jvp([x[0] * 2], [x[0]], [1])
