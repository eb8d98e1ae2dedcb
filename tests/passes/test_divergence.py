"""Replicas stay bit-identical on uneven shards, for which the ranks have different plans."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.spmd import partition
from tests.helpers import assert_close, normal
from tests.passes.test_shard import classifier


def split_keys(g):
    """Attention splits a long cache only if no other needs gradients, as on a rank with no rows."""
    q, k = g.constant(normal(1, 2, 8, 16)), g.param("cache", normal(1, 2, 512, 16, seed=1))
    x = g.input("x", ("batch", 1, 8, 16))
    (grad,) = graphc.grad(graphc.sum(nn.attention(x, x, x)), [x])
    return [nn.attention(q, k, k), grad], {"x": normal(2, 1, 8, 16)}


def stored_intermediate(g):
    """A rank that has rows stores the weights, rounded, for its product. The others need not."""
    w = g.param("w", normal(64, 64, dtype="bfloat16"))
    scaled, x = graphc.tanh(w) * w, g.input("x", ("batch", 64), "bfloat16")
    return [scaled.T * w, x @ scaled], {"x": normal(2, 64)}


def replicas_agree(model, on):
    outputs, feed = model(graphc.Graph())
    results = graphc.compile(outputs, on=on, parallel="data")(feed)
    expected = graphc.compile(outputs, on="cpu")(feed)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, 1e-5 if actual.dtype == np.float32 else 1e-2)
    return len({x.numpy().tobytes() for x in results[0].shards}) == 1


@pytest.mark.parametrize("model", [split_keys, stored_intermediate])
def test_work_that_every_rank_repeats(model, several):
    assert replicas_agree(model, several(3))


@pytest.mark.parametrize("model", [split_keys, stored_intermediate])
def test_those_models_need_the_exchange(model, monkeypatch):
    monkeypatch.setattr(partition, "divergent_cut", lambda *_: set())
    assert not replicas_agree(model, "emulator/3")


@pytest.mark.parametrize(("max_grad_norm", "added"), [(None, []), (0.5, [4])])
def test_training_exchanges_no_more_than_the_gradients_norm(max_grad_norm, added):
    step = classifier("emulator/3", optimizer=optim.Adam(max_grad_norm=max_grad_norm))
    even, uneven = (
        [x.unit * sum(x.sources) for each in plan.of_rank(0).exchanges for x in each.routes]
        for plan in (step.plan(batch=6), step.plan(batch=7))
    )
    assert uneven == even + added


def test_a_sparse_update_sends_no_table():
    g = graphc.Graph()
    rows = nn.embedding(g.input("ids", ("batch",), "int32"), 100_000, 8, dtype="bfloat16")
    loss = graphc.sum(rows.astype("float32") ** 2)
    step = graphc.compile(
        loss, updates=optim.SGD(0.1).minimize(loss), on="emulator/3", parallel="data"
    )
    assert np.max(step.plan(batch=7).traffic(0)) < 1000
