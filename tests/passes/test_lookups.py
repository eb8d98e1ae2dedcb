"""Rows of a sharded table travel once, and so do their gradients."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.spmd import lookups
from tests.helpers import integers
from tests.passes.test_fully_sharded import assert_trains_alike

OPTIMIZERS = {
    "sparse": lambda: optim.SGD(0.5),
    "lazy and clipped": lambda: optim.Adam(0.1, eps=1e-2, lazy=True, max_grad_norm=0.1),
    "dense": lambda: optim.SGD(0.5, momentum=0.9),
}


def step_of(on, optimizer, rows=23, width=5, bags=False):
    ids = graphc.Graph().input("ids", ("batch", 16), "int32")
    layer = nn.embedding_bag if bags else nn.embedding
    found = layer(ids, rows, width, padding_idx=3, sharded=True, name="words")
    loss = graphc.mean(graphc.tanh(found) ** 2)
    return graphc.compile(
        loss, updates=OPTIMIZERS[optimizer]().minimize(loss), on=on, parallel="data"
    )


def feeds(rows=23):
    spread, one = integers(0, rows, 7, 16), integers(rows - 1, rows, 7, 16)
    return [{"ids": spread}, {"ids": one}, {"ids": spread[:2]}]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_routed_rows_train_as_on_one_context(optimizer, several, monkeypatch):
    monkeypatch.setattr(lookups, "_LEAST_ROUTED_BYTES", 1)
    step, reference = step_of(several(3), optimizer), step_of("cpu", optimizer)
    routes = [x for each in step.plan(batch=7).of_rank(0).exchanges for x in each.routes]
    assert sum(route.is_ragged for route in routes) == 2
    assert_trains_alike(step, reference, feeds())
    stack = {"ids": integers(0, 23, 5, 7, 16)}
    assert abs(step.loop(stack) - reference.loop(stack)).max() < 1e-6


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_bags_train_as_on_one_context(optimizer, several):
    step, reference = (step_of(on, optimizer, bags=True) for on in (several(3), "cpu"))
    assert_trains_alike(step, reference, feeds())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("bags", [False, True])
def test_the_traffic(bags, optimizer):
    count, batch, row = 8, 4096, 4 * 256
    plan = step_of(f"cpu/{count}", optimizer, 100_000, 256, bags).plan(batch=batch)
    # Each row there and back; or from each rank a row for each bag, and its gradient to each.
    rows = 2 * batch * (count if bags else 16)
    assert 0.8 < sum(plan.traffic(rank)[0] for rank in range(count)) / (rows * row) < 1.1


def test_a_row_keeps_its_bits_among_many_contexts():
    g, table = graphc.Graph(), np.float32([[-0.0, 0.0, -1e-45, np.inf]] * 11)
    rows = graphc.shard(g.param("table", table), 0)[g.input("ids", ("batch",), "int32")]
    program = graphc.compile(rows, on="cpu/9", parallel="data")
    assert program(ids=np.arange(11)).numpy().tobytes() == table.tobytes()
