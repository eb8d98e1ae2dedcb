"""Scans, in every way of running them, against the same steps written out."""

import numpy as np
import pytest

import graphc
from graphc import nn, trees
from tests.helpers import assert_close, declare, evaluate, integers, normal, plan_of, to_numpy


def unrolled(step, init, xs=None, *, length=None, reverse=False):
    carry, ys = init, {}
    for t in range(length or next(trees.leaves(xs)).shape[0])[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, trees.like(xs, (x[t] for x in trees.leaves(xs))))
    columns = zip(*(trees.leaves(ys[t]) for t in sorted(ys)), strict=True)
    return carry, trees.like(ys[0], (graphc.stack(list(each)) for each in columns))


def cell(scan, xs, h, w, u):
    return scan(lambda h, x: (graphc.tanh(h @ w + x @ u),) * 2, h, xs)


def gates_in_reverse(scan, xs, h, w, b):
    def step(carry, x):
        (h, c), (keep, new, show) = carry, graphc.split(carry[0] @ w + b + x, 3, -1)
        c = graphc.sigmoid(keep) * c + graphc.tanh(new)
        return (graphc.sigmoid(show) * c, c), {"old": h, "size": graphc.sum(c * c)}

    return scan(step, (h, h * 2), xs, reverse=True)


def swaps_and_constants(scan, xs, a):
    def step(carry, x):
        a, b, same, count = carry
        return (b, a * x + same, same, count + 1), (a[::-1], same, count)

    return scan(step, (a, -a, a * a, a.graph.constant(0)), xs)


def vectors(scan, xs, h, w):
    return scan(lambda h, x: (graphc.softmax(w @ h + x @ w), h @ h), h, xs)


def elementwise(scan, xs, rate):
    return scan(lambda mean, x: (mean + rate * (x - mean),) * 2, xs[0], xs)


def sums(scan, xs, w):
    def step(carry, x):
        h, gram, total = carry
        h = graphc.sin(h @ w + x)
        return (h, gram + h.T @ x + 1, x.sum(0) + total + h.max(0)), None

    return scan(step, (xs[0], w, w[0]), xs)


def no_xs(scan, a):
    return scan(lambda a, _: (graphc.cos(a) @ a / 3, graphc.cumulative_sum(a, 1)), a, length=5)


def no_carry(scan, xs, w):
    return scan(lambda _, x: (None, graphc.sin(x @ w).max(1)), None, xs)


def lookups(scan, ids, table, w):
    def step(h, i):
        h = graphc.tanh(h @ w + table[i])
        return h.at[graphc.argmax(h[:, 0])].add(1.0), table[graphc.argmax(h, 1)]

    return scan(step, table[:3], ids)


def nested(scan, xs, h, w):
    def outer(h, rows):
        h, inner = scan(lambda c, x: (graphc.tanh(c @ w + x * h), c.sum()), h, rows, reverse=True)
        return h / 2, inner

    return scan(outer, h, xs)


def gradient_inside(scan, xs, w):
    def step(w, x):
        (slope,) = graphc.grad(loss := graphc.mean(graphc.tanh(x @ w) ** 2), [w])
        return w - slope, loss

    return scan(step, w, xs)


SHAPES = {
    cell: [(5, 20, 7), (20, 24), (24, 24), (7, 24)],
    gates_in_reverse: [(4, 6, 30), (6, 10), (10, 30), (30,)],
    swaps_and_constants: [(7, 301), (301,)],
    vectors: [(6, 45), (45,), (45, 45)],
    elementwise: [(70, 3, 101), ()],
    sums: [(3, 5, 8), (8, 8)],
    no_xs: [(9, 9)],
    no_carry: [(4, 5, 6), (6, 3)],
    lookups: [integers(0, 9, 5, 3), (9, 4), (4, 4)],
    nested: [(3, 4, 5, 6), (5, 6), (6, 6)],
    gradient_inside: [(3, 8, 6), (6, 4)],
}
each_model = pytest.mark.parametrize("model", SHAPES, ids=lambda model: model.__name__)


def arrays_of(model, dtype):
    return [
        x if isinstance(x, np.ndarray) else normal(*x, dtype=dtype, seed=n) / 3
        for n, x in enumerate(SHAPES[model])
    ]


def with_gradients(model, scan, orders=1):
    def apply(*inputs):
        found = latest = list(trees.leaves(model(scan, *inputs)))
        for _ in range(orders):
            floats = [x for x in latest if x.dtype.kind == "f"]
            loss = sum(graphc.sum(graphc.sin(x + n)) for n, x in enumerate(floats))
            latest = graphc.grad(loss, [x for x in inputs if x.dtype.kind == "f"])
            found = found + latest
        return found

    return apply


def assert_all_close(actual, expected, tolerance):
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, f"result {number}")


@each_model
def test_values_and_gradients(model, looping):
    arrays = arrays_of(model, "float32")
    wide = (x.astype("float64") if x.dtype.kind == "f" else x for x in arrays)
    actual = evaluate(with_gradients(model, graphc.scan), *arrays, on=looping)
    assert_all_close(actual, evaluate(with_gradients(model, unrolled), *wide), 1e-5)


@each_model
@pytest.mark.slow
def test_second_derivatives(model):
    arrays = arrays_of(model, "float64")
    results = (
        evaluate(with_gradients(model, each, 2), *arrays) for each in (graphc.scan, unrolled)
    )
    assert_all_close(*results, 1e-12)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2), ("float64", 1e-13)]
)
def test_other_types(dtype, tolerance, looping):
    arrays = [x.astype(dtype) for x in arrays_of(gates_in_reverse, "float64")]

    def apply(scan):
        return lambda *inputs: list(trees.leaves(gates_in_reverse(scan, *inputs)))

    expected = evaluate(apply(unrolled), *(x.astype("float64") for x in arrays))
    assert_all_close(evaluate(apply(graphc.scan), *arrays, on=looping), expected, tolerance)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_constants_take_the_type_of_the_floats_that_they_meet(dtype):
    (xs,), _ = declare(normal(4, 2, dtype=dtype))
    step = lambda c, x: ((c[0] + x, c[1] + x[0], c[2] + 1), None)  # noqa: E731
    last, _ = graphc.scan(step, (np.zeros(2), 0.0, 0), xs)
    assert [each.dtype for each in last] == [dtype, dtype, "int64"]


def test_a_named_length_takes_any_size(looping):
    xs = graphc.Graph().input("xs", ("time", "width"), "int32")
    step = lambda total, x: (graphc.flip(total) + x, total)  # noqa: E731
    program = graphc.compile(graphc.scan(step, xs.graph.ones(xs.shape[1], "int32"), xs), on=looping)
    for shape in [(0, 3), (1, 3), (131, 3), (2, 0)]:
        data, totals = integers(-9, 9, *shape), [np.ones(shape[1], "int32")]
        for x in data:
            totals.append(totals[-1][::-1] + x)
        last, ys = to_numpy(program(xs=data))
        np.testing.assert_array_equal(np.concatenate([ys, last[None]]), totals)


@pytest.mark.parametrize("reverse", [False, True])
def test_each_step_draws_what_a_call_would(reverse, looping):
    def draw(g):
        return graphc.random.uniform(g, (3, 5), name="noise")

    def inner(carry, _):
        return graphc.scan(lambda c, _: (c, draw(g)), carry, length=2)

    g = graphc.Graph()
    scanned = graphc.compile(
        graphc.scan(inner, g.zeros(()), length=3, reverse=reverse)[1], on=looping
    )
    single = graphc.compile(draw(graphc.Graph()), on="cpu")
    for _ in range(2):
        expected = np.reshape([single().numpy() for _ in range(6)], (3, 2, 3, 5))
        np.testing.assert_array_equal(scanned(), expected[::-1] if reverse else expected)


def test_a_gradient_sees_the_dropout_of_its_forward_pass(looping):
    x = graphc.Graph().input("x", (200,))
    last, _ = graphc.scan(lambda h, _: (nn.dropout(h * 1.5, 0.25), None), x, length=3)
    program = graphc.compile([last, *graphc.grad(last.sum(), [x])], on=looping, training=True)
    last, slope = to_numpy(program(x=np.ones(200)))
    assert 50 < np.count_nonzero(last) < 120
    assert_close(slope, last)


def test_an_index_out_of_range_in_a_step_holds_back_the_update(looping):
    g = graphc.Graph()
    table, ids = g.param("table", np.arange(4, dtype="int32")), g.input("ids", (3,), "int32")
    last, _ = graphc.scan(lambda at, i: (table[at + i].named("next"), None), table[0], ids)
    program = graphc.compile(last, updates={table: graphc.flip(table)}, on=looping)
    with pytest.raises(graphc.Error, match=r"test_scan.py.*'next'.*out of range"):
        int(program(ids=[1, 3, 0]))
    assert int(program(ids=[1, 1, 1])) == 3


def test_a_carry_can_update_the_param_that_it_starts_from(looping):
    g = graphc.Graph()
    a, b = g.param("a", np.arange(300.0)), g.param("b", np.ones(300))
    (new_a, new_b), _ = graphc.scan(
        lambda c, _: ((c[0][::-1] + 1, c[1] + b), None), (a, b), length=3
    )
    program = graphc.compile(a, updates={a: new_a, b: new_b}, on=looping)
    np.testing.assert_array_equal([program().numpy()[0] for _ in range(2)], [0, 302])
    np.testing.assert_array_equal([g.params["a"], g.params["b"]], [np.arange(300) + 6, [16] * 300])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("model", [cell, gates_in_reverse, sums, nested], ids=lambda x: x.__name__)
@pytest.mark.slow
def test_sharding_changes_nothing(model, count, several):
    def sharded(xs, *others):
        return with_gradients(model, graphc.scan)(graphc.shard(xs, xs.ndim - 2), *others)

    arrays = arrays_of(model, "float32")
    assert_all_close(
        evaluate(sharded, *arrays, on=several(count)), evaluate(sharded, *arrays), 1e-5
    )


def test_products_that_need_no_carry_leave_the_loop():
    plan = str(plan_of(with_gradients(cell, graphc.scan), *arrays_of(cell, "float32")))
    inside = [line for line in plan.splitlines() if "GEMM" in line and "stage" in line]
    assert [line.count("20 x 24 x 24") for line in inside] == [1, 1]
    for outside in ("100 x 7 x 24", "7 x 100 x 24", "24 x 100 x 24", "100 x 24 x 7"):
        assert f"GEMM {outside}" in plan


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: graphc.scan(lambda c, x: c, x[0], x), "must return a pair"),
        (lambda x: graphc.scan(lambda c, x: ((c, c), None), x[0], x), "structure of init"),
        (lambda x: graphc.scan(lambda c, x: (x, None), 0.0, x), r"enters the step as float32\[\]"),
        (
            lambda x: graphc.scan(lambda c, x: (c, x), 0.0, (x, x[1:])),
            r"4 steps, and float32\[3, 2",
        ),
        (lambda x: graphc.scan(lambda c, x: (c, x), x), "give xs, or a length"),
        (lambda x: graphc.scan(lambda c, x: (c, x), x, length=-1), "cannot be -1"),
        (lambda x: graphc.scan(lambda c, x: (c, x), x, x[0, 0]), "no axis"),
        (lambda x: graphc.scan(lambda c, x: (c, x), 0.0, np.ones(3)), "needs a value"),
        (lambda x: graphc.scan(None, x, x), "must be a function"),
        (lambda x: graphc.scan(lambda c, x: (c @ c, x), x, x), "matmul: inner sizes"),
        (lambda x: graphc.scan(lambda c, x: (c, graphc.compile(x)), x, x), "only inside its scan"),
    ],
)
def test_mistakes_name_their_line(call, message):
    (x,), _ = declare(normal(4, 2))
    with pytest.raises(graphc.Error, match=rf"test_scan.py:\d+: .*{message}"):
        call(x)
