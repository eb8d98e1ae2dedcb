"""Our side of each workload: ordinary models, written with the public API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import graphc
from benchmarks.networks import Data, inputs_like, normal
from examples.gpt2 import GPT2
from examples.resnet import with_weights
from graphc import nn, optim

GPT2_124M = GPT2(vocab_size=50304)


def mlp_step(on: Any, batch: int = 128, inputs: int = 784, hidden: int = 1024) -> graphc.Program:
    g = graphc.Graph()
    x, target = g.input("x", (batch, inputs)), g.input("target", (batch, 1))
    init = {"op": "normal", "std": 0.03}
    h = nn.dense(x, hidden, activation="sigmoid", init=init, name="hidden")
    loss = nn.binary_cross_entropy_with_logits(nn.dense(h, 1, init=init, name="out"), target)
    return graphc.compile(loss, updates=optim.SGD(0.01, momentum=0.9).minimize(loss), on=on)


def product(on: Any, m: int, k: int, n: int, dtype: str, precision: str | None) -> graphc.Program:
    g = graphc.Graph()
    a, b = g.input("a", (m, k), dtype), g.input("b", (k, n), dtype)
    return graphc.compile(a @ b, on=on, precision=precision)


def softmax(on: Any, shape: tuple[int, int]) -> graphc.Program:
    return graphc.compile(graphc.softmax(graphc.Graph().input("x", shape, "bfloat16")), on=on)


def layer_norm_gelu(on: Any, shape: tuple[int, int]) -> graphc.Program:
    x = graphc.Graph().input("x", shape, "bfloat16")
    return graphc.compile(graphc.gelu(nn.layer_norm(x, name="norm")), on=on)


def two_products(on: Any, size: int) -> graphc.Program:
    g = graphc.Graph()
    a, b, c, d = (g.param(name, shape=(size, size), init="normal") for name in "abcd")
    return graphc.compile([a @ b, c @ d], on=on, precision="fma")


def four_layers_step(on: Any, width: int) -> graphc.Program:
    g = graphc.Graph()
    x, target = (g.input(name, ("batch", width)) for name in ("x", "target"))
    for activation in ("relu", "relu", "relu", None):
        x = nn.dense(x, width, activation=activation)
    loss = nn.mse_loss(x, target)
    updates = optim.SGD(0.1, momentum=0.9).minimize(loss)
    return graphc.compile(loss, updates=updates, on=on, parallel="data", precision="fma")


def linreg_step(on: Any, inputs: int = 5) -> graphc.Program:
    g = graphc.Graph()
    x, target = g.input("x", (inputs,)), g.input("target", ())
    loss = 0.5 * (x @ g.param("w", shape=inputs) + g.param("b", shape=()) - target) ** 2
    return graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=on)


def reservoir(on: Any, steps: int, inputs: int, units: int) -> graphc.Program:
    x = graphc.Graph().input("x", (1, steps, inputs))
    states, _ = nn.reservoir(x, units=units, leak=0.1, input_scaling=0.17, name="pool")
    return graphc.compile(states, on=on)


def lstm(on: Any, batch: int, steps: int, units: int) -> graphc.Program:
    x = graphc.Graph().input("x", (batch, steps, units), "float16")
    return graphc.compile(nn.lstm(x, hidden_size=units, name="lstm"), on=on)


def lstm_step(on: Any, batch: int, steps: int, units: int) -> graphc.Program:
    x = graphc.Graph().input("x", (batch, steps, units), "float16")
    y, _ = nn.lstm(x, hidden_size=units, num_layers=2, name="lstm")
    loss = graphc.mean(y.astype("float32") ** 2)
    return graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=on)


def selective_scan_data(steps: int, batch: int, channels: int, states: int) -> Data:
    (u, dt), (b, c) = normal(2, steps, batch, channels), normal(2, steps, batch, states, seed=1)
    return {"u": u, "dt": abs(dt) / 10, "a": -abs(normal(channels, states, seed=2)), "b": b, "c": c}


def selective_scan_loss(exp: Any, scan: Any, start: Any, **x: Any) -> Any:
    """Run Mamba's recurrence with the `exp` and `scan` of either side."""

    def step(h: Any, slices: Any) -> Any:
        u, dt, b, c = slices
        h = exp(dt[..., None] * x["a"]) * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    return (scan(step, start, (x["u"], x["dt"], x["b"], x["c"]))[1] ** 2).mean()


def selective_scan_gradients(on: Any, data: Data) -> graphc.Program:
    x = inputs_like(g := graphc.Graph(), data)
    start = g.zeros((*data["u"].shape[1:], data["a"].shape[1]))
    loss = selective_scan_loss(graphc.exp, graphc.scan, start, **x)
    return graphc.compile(graphc.grad(loss, list(x.values())), on=on)


def embedding_step(
    on: Any, rows: int, width: int, bags: int, length: int, rate: float
) -> graphc.Program:
    ids = graphc.Graph().input("ids", (bags, length), "int32")
    loss = graphc.mean(nn.embedding_bag(ids, rows, width, mode="sum", name="table") ** 2)
    return graphc.compile(loss, updates=optim.SGD(rate).minimize(loss), on=on)


def attention(on: Any, shape: tuple[int, ...], with_gradients: bool) -> graphc.Program:
    g = graphc.Graph()
    q, k, v = (g.input(name, shape, "bfloat16") for name in "qkv")
    y = nn.attention(q, k, v, is_causal=True)
    gradients = graphc.grad(graphc.sum(y * graphc.stop_gradient(q)), [q, k, v])
    return graphc.compile(gradients if with_gradients else [y], on=on)


def gpt2_step(
    on: Any, model: GPT2, batch: int, time: int | str, rate: float = 1e-3, **options: Any
) -> graphc.Program:
    _, loss = model.logits_and_loss(graphc.Graph(), (batch, time))
    updates = optim.AdamW(rate).minimize(loss)
    return graphc.compile(loss, updates=updates, on=on, precision="bfloat16", **options)


def resnet(on: Any, weights: Mapping[str, Any], batch: int, size: int) -> graphc.Program:
    """The images come with their channels last, as the peer's do."""
    images = graphc.Graph().input("images", (batch, size, size, 3), "bfloat16")
    return graphc.compile(with_weights(images.transpose(0, 3, 1, 2), weights), on=on)
