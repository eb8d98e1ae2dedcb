"""Scans whose rows are independent."""

from dataclasses import replace

import numpy as np
import pytest

import graphc
from benchmarks import models
from graphc import nn
from graphc.loops import checkpoint, watchdog
from graphc.loops.row_loop import RowLoopConfig
from tests.helpers import assert_close, declare, evaluate, normal, plan_of
from tests.schedule.ways import BY_ROWS, running_loops


def row_loops_in(plan):
    configs = (body.config for kernel in plan.kernels for body in kernel.bodies)
    return [config for config in configs if isinstance(config, RowLoopConfig)]


def selective(u, dt, a, b, c, reverse=False):
    def step(h, slices):
        u, dt, b, c = slices
        h = graphc.exp(-abs(dt[..., None] * a)) * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    start = u.graph.zeros((*u.shape[1:], a.shape[1]), u.dtype)
    return graphc.scan(step, start, (u, dt, b, c), reverse=reverse)[1]


def selective_data(steps, batch, channels, states, dtype="float32"):
    u, dt = normal(2, steps, batch, channels, dtype=dtype)
    b, c = normal(2, steps, batch, states, dtype=dtype, seed=1)
    return u, dt, normal(channels, states, dtype=dtype), b, c


def lorenz(start, rates, axis=1, steps=9):
    def slope(s):
        x, y, z = graphc.unstack(s, axis)
        parts = rates[0] * (y - x), x * (rates[1] - z) - y, x * y - rates[2] * z
        return graphc.stack(parts, axis)

    def step(carry, _):
        s, time = carry
        k1 = slope(s)
        k2 = slope(s + 0.005 * k1)
        k3 = slope(s + 0.005 * k2)
        k4 = slope(s + 0.01 * k3) * graphc.cos(time)
        s = s + (k1 + 2 * k2 + 2 * k3 + k4) / 600
        return (s, time + 0.01), (s * s).mean()

    (last, _), energies = graphc.scan(step, (start, 0.0), length=steps)
    return last * energies.sum()


def spinning(start, turn, pushes):
    def step(s, push):
        s = s @ turn + push
        s = s / graphc.sqrt((s * s).sum(-1, keepdims=True))
        return s, s[:, ::-1]

    return graphc.scan(step, start, pushes)[1]


def normalised(start, xs):
    return graphc.scan(lambda h, x: (graphc.softmax(h * x), h.max(-1)), start, xs)[1]


def gated(x):
    def step(h, x):
        gate = graphc.sigmoid(nn.dense(x, 70, name="gate", init="lecun_normal"))
        return (gate * h + (1 - gate) * x,) * 2

    return graphc.scan(step, x[0], x)[1]


CASES = {
    "selective": (selective, selective_data(21, 3, 37, 16)),
    "selective backwards": (lambda *x: selective(*x, True), selective_data(7, 2, 64, 6)),
    "selective, as many states as rows": (selective, selective_data(5, 8, 40, 8, "float64")),
    "selective, wide": (selective, selective_data(3, 1, 70, 128)),
    "lorenz": (lorenz, (normal(70, 3), normal(3))),
    "lorenz by columns": (lambda *x: lorenz(*x, 0), (normal(3, 130), normal(3))),
    "small products": (spinning, (normal(100, 4), normal(4, 4), normal(6, 100, 4))),
    "wide rows": (normalised, (normal(70, 96), normal(5, 70, 96))),
}


@pytest.fixture
def always_recomputing(monkeypatch):
    monkeypatch.setattr(checkpoint, "LEAST_BYTES", 1)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_values_and_gradients(name, recomputes, device, request):
    function, arrays = CASES[name]
    if recomputes:
        request.getfixturevalue("always_recomputing")

    def apply(*inputs):
        result = function(*inputs)
        return [result, *graphc.grad(graphc.sin(result).sum(), list(inputs))]

    with running_loops("replayed"):
        expected = evaluate(apply, *(x.astype("float64") for x in arrays))
    with running_loops(BY_ROWS):
        forward, backward = row_loops_in(plan_of(apply, *arrays))
        actual = evaluate(apply, *arrays, on=device)
    assert forward.layout.rows and backward.layout.rows
    if name.startswith(("selective", "lorenz")):
        assert (backward.body.forward is not None) == recomputes
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 2e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_carry_is_rounded_after_every_step(dtype, device):
    def count(start, ones):
        return graphc.scan(lambda total, one: (abs(total) + one, None), start, ones)[0]

    start, ones = np.full(40, 2048, dtype), np.ones((20, 40), dtype)
    with running_loops(BY_ROWS):
        assert row_loops_in(plan_of(count, start, ones))
        np.testing.assert_array_equal(evaluate(count, start, ones, on=device), start)


def test_a_selective_scans_gradient_stores_few_states():
    steps, *state = sizes = 1024, 8, 1024, 16
    plan = models.selective_scan_gradients("cpu", models.selective_scan_data(*sizes)).plan()
    _, backward = row_loops_in(plan)
    assert backward.workspace <= 64 * 4 * np.prod(state)
    assert plan.peak_bytes < steps * 4 * np.prod(state)
    assert "recomputes the forward states, 32 steps at a time" in str(plan)


def test_a_recurrence_is_independent_once_its_products_are_hoisted():
    def apply(x):
        return graphc.grad(gated(x).sum(), [x])

    assert len(row_loops_in(plan_of(apply, normal(50, 64, 70)))) == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (graphc.roll(h, 1, 0) + x, None),
        lambda h, x: (h - h.mean(0) + x, None),
        lambda h, x: (h.T + x, None),
        lambda h, x: (h[graphc.argmax(x, 1)] + x, None),
    ],
)
def test_rows_that_need_each_other_keep_their_barriers(step):
    with running_loops(BY_ROWS):
        plan = plan_of(lambda xs: graphc.scan(step, xs[0], xs)[0], normal(4, 200, 200))
    assert not row_loops_in(plan)


def test_a_carry_that_all_rows_share_is_not_updated_under_them(device):
    g = graphc.Graph()
    state, time = g.param("state", np.zeros(5000, "float32")), g.param("time", np.float32(1))
    new = graphc.scan(lambda c, _: ((c[0] + c[1], c[1] + 1), None), (state, time), length=3)[0]
    with running_loops(BY_ROWS):
        program = graphc.compile([], updates=dict(zip((state, time), new, strict=True)), on=device)
        program()
    assert row_loops_in(program.plan())
    np.testing.assert_array_equal(g.params["state"].numpy(), np.full(5000, 6))
    assert float(g.params["time"].numpy()) == 4


@pytest.mark.parametrize("reverse", [False, True])
def test_a_display_cuts_the_loop_into_stretches_with_the_same_bits(reverse, device, monkeypatch):
    def run():
        (xs,), feed = declare(normal(11, 300))

        def step(h, x):
            h = graphc.tanh(h + x + graphc.random.uniform(x.graph, x.shape))
            return h, h.sum()

        program = graphc.compile(graphc.scan(step, xs[0], xs, reverse=reverse)[1], on=context)
        return program(feed).numpy(), [x.body.steps for x in row_loops_in(program.plan())]

    (context,) = graphc.contexts(device)
    monkeypatch.setattr(RowLoopConfig, "step_seconds", 1e-9)
    monkeypatch.setattr(watchdog, "LONGEST_SECONDS", 4.5e-9)
    whole, lengths = run()
    monkeypatch.setattr(context, "card", replace(context.card, has_watchdog=True))
    cut, stretches = run()
    assert (lengths, sorted(stretches)) == ([11], [3, 4, 4])
    np.testing.assert_array_equal(cut, whole)
