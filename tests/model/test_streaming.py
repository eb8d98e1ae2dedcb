"""`streamed` and `program.stream`, and drawing tokens with `nn.sample`."""

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.model import streaming


def countdown(start, keeps=lambda x: x, **options):
    def step(x):
        return keeps(x - 1)

    return graphc.while_loop(lambda x: x[0] > 0, step, start, **{"max_steps": 50} | options)


@pytest.mark.parametrize("dtype", ["int8", "int64", "bfloat16", "float32"])
def test_each_step_of_a_while_loop(dtype, device):
    start = graphc.Graph().input("start", (2,), dtype)
    program = graphc.compile({"last": countdown(start, graphc.streamed)}, on=device)
    for first in (3, 0, 60):
        call = program.stream(start=[first, 9])
        steps, count = list(call), min(first, 50)
        assert [x.tolist() for x in steps] == [[first - n, 9 - n] for n in range(1, count + 1)]
        assert all(x.dtype == start.dtype for x in steps)
        assert call.results["last"].tolist() == [first - count, 9 - count]
    assert program(start=[2, 0])["last"].tolist() == [0, -2]


def test_a_scan_and_a_branch_that_streams_only_when_taken(device):
    def step(total, x):
        return total + graphc.cond(x % 2 == 1, lambda: graphc.streamed(x * x), lambda: 0 * x), None

    total, _ = graphc.scan(step, 0, graphc.Graph().arange(6))
    call = graphc.compile(total, on=device).stream()
    assert list(map(int, call)) == [1, 9, 25] and call.results == 35


def test_a_value_that_looks_unwritten_still_comes():
    odd = np.full(4, 0xA5, np.uint8).view("int32")[0]
    x = graphc.Graph().constant(np.int32([2, odd + 1]))
    steps = graphc.compile(countdown(x, graphc.streamed), on="cpu").stream()
    assert [x[1] for x in steps] == [odd, odd - 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_values_come_before_the_loop_ends(device, monkeypatch):
    monkeypatch.setattr(streaming, "_NAP_SECONDS", 0)
    steps = 20_000 if device == "cuda:0" else 400
    start = graphc.Graph().input("start", (1,), "int32")
    program = graphc.compile(countdown(start, graphc.streamed, max_steps=steps), on=device)
    call = program.stream(start=[steps])
    values = iter(call)
    assert next(values) == steps - 1 and not call.results.ready()
    assert np.concatenate(list(values)).tolist() == list(range(steps - 1))[::-1]


def test_what_cannot_be_streamed():
    x = graphc.Graph().input("x", (2,), "int32")
    with pytest.raises(graphc.Error, match="no result of this program is computed from `streamed`"):
        graphc.compile(x + 1, on="cpu").stream(x=[1, 2])
    for y, message in [
        (graphc.streamed(x), "steps of one loop"),
        (countdown(x, graphc.streamed, max_steps=None), "a number as length or max_steps"),
        (countdown(x, lambda y: graphc.streamed(graphc.streamed(y))), "only one value"),
        (countdown(x.graph.input("y", ("n",), "int32"), graphc.streamed), "sizes must be numbers"),
    ]:
        with pytest.raises(graphc.Error, match=message):
            graphc.compile(y, on="cpu")


PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 9, "top_p": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_the_frequencies_of_samples(options, weights, device):
    logits = graphc.broadcast_to(
        graphc.Graph().constant(np.log(PROBABILITIES), "float32"), (4000, 5)
    )
    counts = np.bincount(
        graphc.compile(nn.sample(logits, **options), on=device)().numpy(), minlength=5
    )
    expected = np.divide(weights, np.sum(weights))
    assert abs(counts / 4000 - expected).max() < 0.03 and not counts[expected == 0].any()


def test_a_temperature_for_each_row():
    g = graphc.Graph()
    drawn = nn.sample(g.zeros((200, 2, 9)) + (g.arange(9) == 4), g.input("t", (2,)), top_k=5)
    greedy, warm = drawn.eval(t=[0, 5]).numpy().T
    assert set(greedy) == {4} and len(set(warm)) == 5
