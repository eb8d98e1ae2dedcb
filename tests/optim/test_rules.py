"""The update rules against the algorithms as PyTorch's manual states them, in float64."""

import numpy as np
import pytest

import graphc
from graphc import optim
from tests.helpers import assert_close, normal

START, TARGETS = (
    normal(5, dtype="float64"),
    normal(6, 5, dtype="float64") * np.c_[[9, 1, 1, 1, 1, 1]],
)
RATES = [0.1, 0.05, 0.2, 0.1, 0.01, 0.1]


def sgd(momentum=0, dampening=0, weight_decay=0, nesterov=False, max_grad_norm=np.inf):
    p, velocity = START, None
    for lr, target in zip(RATES, TARGETS, strict=True):
        g = p - target
        g = g * min(max_grad_norm / (np.linalg.norm(g) + 1e-6), 1) + weight_decay * p
        if momentum:
            velocity = g if velocity is None else momentum * velocity + (1 - dampening) * g
            g = g + momentum * velocity if nesterov else velocity
        p = p - lr * g
    return p


def adam(betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False, decoupled=0):
    p, m, v, peak = START, 0, 0, 0
    for t, (lr, target) in enumerate(zip(RATES, TARGETS, strict=True), 1):
        g = p - target + weight_decay * p
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        peak = np.maximum(peak, v) if amsgrad else v
        p = p * (1 - lr * decoupled) - lr * m / (1 - betas[0] ** t) / (
            np.sqrt(peak / (1 - betas[1] ** t)) + eps
        )
    return p


def adagrad(lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10):
    p, squares = START, initial_accumulator_value
    for t, (lr, target) in enumerate(zip(RATES, TARGETS, strict=True)):
        g = p - target + weight_decay * p
        squares = squares + g * g
        p = p - lr / (1 + t * lr_decay) * g / (np.sqrt(squares) + eps)
    return p


def problem(dtype="float64"):
    g = graphc.Graph()
    p, target = g.param("p", START.astype(dtype)), g.input("target", (5,), dtype)
    return g, graphc.sum((p - target) ** 2) / 2, g.input("lr", (), "float64")


@pytest.mark.parametrize(
    ("rule", "options", "reference"),
    [
        (optim.Adagrad, {}, adagrad),
        (
            optim.Adagrad,
            {"lr_decay": 1, "weight_decay": 1, "initial_accumulator_value": 2},
            adagrad,
        ),
        (optim.SGD, {}, sgd),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, sgd),
        (optim.SGD, {"momentum": 0.8, "nesterov": True, "max_grad_norm": 2.5}, sgd),
        (optim.Adam, {}, adam),
        (optim.Adam, {"betas": (0, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}, adam),
        (optim.AdamW, {}, lambda: adam(decoupled=0.01)),
    ],
)
def test_rules_with_a_scheduled_rate(rule, options, reference, device):
    g, loss, lr = problem()
    step = graphc.compile(loss, updates=rule(lr, **options).minimize(loss), on=device)
    for rate, target in zip(RATES, TARGETS, strict=True):
        step(lr=rate, target=target)
    assert_close(g.params["p"], reference(**options))


def test_a_second_optimizer_carries_on_from_the_first():
    g, loss, _ = problem()
    for rate, target in zip(RATES, TARGETS, strict=True):
        graphc.compile(loss, updates=optim.Adam(rate).minimize(loss), on="cpu")(target=target)
    assert_close(g.params["p"], adam())
    assert list(g.params) == ["p"]


def test_a_16_bit_param_has_float32_state(device):
    g, loss, lr = problem("float16")
    step = graphc.compile(loss * 1e-3, updates=optim.Adam(lr).minimize(loss * 1e-3), on=device)
    for rate, target in zip(RATES, TARGETS, strict=True):
        step(lr=rate, target=target)
    assert_close(g.params["p"], adam(eps=1e-5))


def test_which_params_are_updated():
    g = graphc.Graph()
    a, b, frozen = g.param("a", 1.0), g.param("b", 1.0), g.param("frozen", 1.0, trainable=False)
    g.param("unused", 1.0)
    loss = a * b * frozen
    assert [x.site.name for x in optim.SGD().minimize(loss)] == ["a", "b"]
    assert [x.site.name for x in optim.SGD().minimize(loss, params=[b, "frozen"])] == ["b"]


def test_clipping_by_value():
    x = graphc.Graph().input("x", (3,))
    (clipped,) = graphc.compile(optim.clip_grad_value([x], 2), on="cpu")(x=[-5, 1, 5])
    assert clipped.numpy().tolist() == [-2, 1, 2]


@pytest.mark.parametrize(
    "make",
    [lambda: optim.SGD(-1), lambda: optim.SGD(nesterov=True), lambda: optim.Adam(betas=(0.9, 1))],
)
def test_settings_that_make_no_sense(make):
    with pytest.raises(graphc.Error, match=r"must be|needs"):
        make()
