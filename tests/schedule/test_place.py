import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, normal


def two_products(size, on):
    g = graphc.Graph()
    a, b, c, d = (g.input(name, (size, size)) for name in "abcd")
    return graphc.compile([a @ b, c @ d], on=on)


def used(plan):
    return [kernel.context for kernel in plan.kernels]


def deep_step(on, layers=6, width=256):
    x = graphc.Graph().input("x", ("batch", width))
    for _ in range(layers):
        x = nn.dense(x, width, activation="tanh")
    loss = graphc.mean(x * x)
    return graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=on)


def limited(contexts, nbytes, monkeypatch):
    for context in contexts:
        monkeypatch.setattr(context, "memory_limit", nbytes)
    return contexts


def test_large_independent_work_is_spread(several):
    contexts = several(2)
    plan, alone = (two_products(4096, on).plan() for on in (contexts, contexts[0]))
    assert {*used(plan)} == {*contexts}
    assert not plan.transfers
    assert plan.predicted_seconds < 0.6 * alone.predicted_seconds


def test_a_graph_stays_together_when_spreading_would_lose(several):
    assert len({*used(two_products(16, several(2)).plan())}) == 1
    x = graphc.Graph().input("x", (2048, 2048))
    assert len({*used(graphc.compile(x @ x @ x @ x, on=several(2)).plan())}) == 1


def test_the_faster_kind_of_context_gets_the_work():
    assert {*used(two_products(2048, "cpu,emulator").plan())} == {"emulator"}


def test_independent_branches_of_one_context_take_different_streams(cuda_device):
    g = graphc.Graph()
    w, rows = g.input("w", (256, 256)), g.input("rows", (32, 32768))
    branches = [w @ w @ w @ w, graphc.softmax(rows)]
    data = {"w": normal(256, 256), "rows": normal(32, 32768)}
    program = graphc.compile(branches, on=cuda_device)
    assert len({launch.queue for launch in program.plan().launches}) == 2
    for ours, theirs in zip(program(data), graphc.compile(branches, on="cpu")(data), strict=True):
        assert_close(ours, theirs, 1e-5)


def test_a_model_too_large_for_one_context_is_spread(several, monkeypatch):
    reference, x = deep_step("cpu"), normal(4, 256)
    limit = int(0.45 * reference.plan(batch=4).peak_bytes)
    step = deep_step(limited(several(3), limit, monkeypatch))
    plan = step.plan(batch=4)
    assert all(0 < plan.nbytes(number) <= limit for number in range(3))
    for _ in range(3):
        assert_close(step(x=x), reference(x=x), 1e-5)
    assert {param.context for param in step.graph.params.values()} == {*step.contexts}


def test_a_model_too_large_for_all_is_refused_before_anything_is_allocated(monkeypatch):
    step = deep_step(contexts := limited(graphc.contexts("cpu/2"), 500_000, monkeypatch))
    for context in contexts:
        monkeypatch.setattr(context, "allocate", None)
    with pytest.raises(graphc.Error, match=r"(?s)over 2 contexts.*256\.0 KiB  dense_\d\.weight"):
        step(x=normal(4, 256))


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        ("cpu", ["cpu", "cpu", "cpu"]),
        ("cpu/2", ["cpu/2#0", "cpu/2#1", "cpu/2#0"]),
        ({"c": "cpu", "a": "emulator", "b": "cpu/2#1"}, ["emulator", "cpu/2#1", "cpu"]),
        ("b=cpu,cpu", ["cpu#1", "cpu", "cpu#1"]),
    ],
)
def test_names_are_bound_to_contexts(on, expected):
    g, outputs = graphc.Graph(), []
    for name in "abc":
        with g.context(name):
            outputs.append(nn.dense(g.ones((2, 3)), 4).named(f"layer {name}"))
    assert [each.context for each in graphc.compile(outputs, on=on)()] == expected
    assert [g.params[f"dense_{number}.weight"].context for number in range(3)] == expected
    assert g["layer b"].site.label == "layer b"


def test_a_pinned_model_trains_as_an_unpinned_one_does(several):
    def losses(on):
        g = graphc.Graph()
        x, y = g.input("x", (8, 6)), g.input("y", (8,), "int32")
        with g.context("left"):
            hidden = nn.dropout(nn.dense(x, 16, activation="relu"), 0.2).named("dropped")
        with g.context("right"):
            loss = nn.cross_entropy(nn.dense(hidden, 3), y)
        step = graphc.compile(loss, updates=optim.Adam(0.05).minimize(loss), on=on)
        return step, [step(x=normal(8, 6), y=np.arange(8) % 3) for _ in range(5)]

    step, actual = losses(left_right := several(2))
    assert_close(np.float32(actual), np.float32(losses("cpu")[1]), 1e-5)
    assert [step.graph.params[f"dense_{n}.bias"].context for n in range(2)] == left_right
    with pytest.raises(graphc.Error, match="out of range"):
        float(step(x=normal(8, 6), y=np.arange(8)))


@pytest.mark.parametrize(
    ("on", "message"),
    [
        ({"lefft": "cpu"}, "did you mean 'left'"),
        ({"left": "cpu/2"}, "several contexts"),
        ("cpu/0", "from 1 to"),
        ("cpu:1", "unknown context"),
        ([], "expected a context"),
    ],
)
def test_bad_specs(on, message):
    g = graphc.Graph()
    with g.context("left"), pytest.raises(graphc.Error, match=message):
        graphc.compile(g.ones(3), on=on)
