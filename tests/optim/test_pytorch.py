"""Optimizers, their groups, schedules and averages, step for step against PyTorch's."""

import numpy as np
import pytest

import graphc
from graphc import optim
from tests.helpers import assert_close, normal

torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler

SHAPES = {"tall.weight": (6, 3), "wide.weight": (3, 5), "wide.bias": (5,)}
START = {name: normal(*shape, dtype="float64") for name, shape in SHAPES.items()}
MATRICES, XS = ["tall.weight", "wide.weight"], normal(12, 8, 6, dtype="float64")


def loss_of(p, x):
    return ((x @ p["tall.weight"] @ p["wide.weight"] + p["wide.bias"] - 1) ** 2).mean()


def ours(optimizer, on="cpu", params=None):
    g = graphc.Graph()
    p = {name: g.param(name, start) for name, start in START.items()}
    loss = loss_of(p, g.input("x", ("batch", 6), "float64"))
    graphc.compile(loss, updates=optimizer.minimize(loss, params), on=on).loop(x=XS)
    return g


def theirs(make, every=1, max_norm=None, after=lambda p: None):
    """`make` gives what is stepped: optimizers, and then their schedulers."""
    p = torch.nn.ParameterList(torch.tensor(x) for x in START.values())
    named = dict(zip(START, p, strict=True))
    stepped = make(named)
    for number, x in enumerate(XS, 1):
        (loss_of(named, torch.tensor(x)) / every).backward()
        if number % every == 0:
            if max_norm:
                torch.nn.utils.clip_grad_norm_(p, max_norm)
            for each in stepped:
                each.step()
            p.zero_grad()
            after(p)
    return {name: x.detach().numpy() for name, x in named.items()}


def assert_params(g, expected, tolerance=1e-12):
    for name, start in START.items():
        assert_close(g.params[name].numpy() - start, expected[name] - start, tolerance, name)


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}]
)
def test_rmsprop(options, device):
    expected = theirs(lambda p: [torch.optim.RMSprop(p.values(), **options)])
    assert_params(ours(optim.RMSprop(**options), device), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}],
)
def test_muon(options, device, monkeypatch):
    def make(p):
        return [torch.optim.Muon([p[name] for name in MATRICES], 0.02, **options)]

    g = ours(optim.Muon(0.02, **options), device, MATRICES)
    assert_params(g, theirs(make), 0.03)  # PyTorch iterates in bfloat16
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert_params(g, theirs(make))


def test_muon_of_the_transpose():
    changes = []
    for flip, adjust in ((lambda x: x, "original"), (lambda x: x.T, "transposed")):
        w = (g := graphc.Graph()).param("w", flip(np.zeros((6, 3))))
        updates = optim.Muon(adjust_lr_fn=adjust).minimize((flip(w) * START["tall.weight"]).sum())
        graphc.compile([], updates=updates, on="cpu")()
        changes.append(flip(g.params["w"].numpy()))
    assert changes[0].all()
    assert_close(*changes)


def test_groups_with_a_schedule_clipping_accumulation_and_an_average(device):
    def make(p):
        groups = [{"params": [p["wide.weight"]]}, {"params": [p["wide.bias"]], "weight_decay": 0}]
        adamw = torch.optim.AdamW(groups, 0.1, weight_decay=0.3)
        sgd = torch.optim.SGD([p["tall.weight"]], 0.05, momentum=0.9)
        return [adamw, sgd, schedulers.CosineAnnealingLR(adamw, 4)]

    def average(p):
        if not averages:
            rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.75)
            averages.append(torch.optim.swa_utils.AveragedModel(p, multi_avg_fn=rule))
        averages[0].update_parameters(p)

    groups = [
        {"params": "*.bias", "weight_decay": 0},
        {"params": ["tall.*", "wide.bias"], "optimizer": optim.SGD(0.05), "momentum": 0.9},
    ]
    options = {"max_grad_norm": 0.5, "accumulation_steps": 3, "ema_decay": 0.75}
    lr, averages = optim.cosine_decay_schedule(0.1, 4), []
    g = ours(optim.AdamW(lr, weight_decay=0.3, param_groups=groups, **options), device)
    expected = theirs(make, every=3, max_norm=0.5, after=average)
    with optim.ema_weights(g):
        means = (x.detach().numpy() for x in averages[0].module)
        assert_params(g, dict(zip(START, means, strict=True)))
    assert_params(g, expected)


def warm_then_cosine(sgd):
    parts = [schedulers.LinearLR(sgd, 0.1, 1, 3), schedulers.CosineAnnealingLR(sgd, 9, 0.25)]
    return schedulers.SequentialLR(sgd, parts, [3])


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (optim.linear_schedule(0.5, 2, 5), lambda x: schedulers.LinearLR(x, 0.25, 1, 5)),
        (
            optim.cosine_decay_schedule(2, 12, 0.1),
            lambda x: schedulers.CosineAnnealingLR(x, 12, 0.2),
        ),
        (optim.warmup_cosine_decay_schedule(0.2, 2, 3, 12, 0.25), warm_then_cosine),
        (optim.exponential_decay(2, 1, 0.9), lambda x: schedulers.ExponentialLR(x, 0.9)),
        (
            optim.exponential_decay(2, 5, 0.5, staircase=True),
            lambda x: schedulers.StepLR(x, 5, 0.5),
        ),
        (
            optim.piecewise_constant_schedule(2, {7: 0.1, 2: 0.1}),
            lambda x: schedulers.MultiStepLR(x, [2, 7]),
        ),
        (lambda step: 2 / (step + 1), lambda x: schedulers.LambdaLR(x, lambda n: 1 / (n + 1))),
    ],
)
def test_schedules(schedule, scheduler, device):
    sgd, rates = torch.optim.SGD([torch.zeros(1)], 2), []
    stepped = scheduler(sgd)
    for _ in range(12):
        rates += stepped.get_last_lr()
        sgd.step(), stepped.step()
    assert_close(schedule(np.arange(12)), rates)
    w = (g := graphc.Graph()).param("w", np.float32(0))
    updates = optim.SGD(schedule).minimize(-w * g.input("one", ()))
    assert_close(
        graphc.compile(updates[w], updates=updates, on=device).loop(one=np.ones(12)),
        np.cumsum(rates),
    )
