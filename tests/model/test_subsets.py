"""Saving and restoring some of the params, and params that are never saved."""

import pickle

import numpy as np
import pytest
import safetensors.numpy

import graphc
from graphc import nn, optim
from tests.helpers import normal, to_numpy

X = normal(3, 5, 4)


def adapted(seed=0):
    g = graphc.Graph(seed)
    x, cache = g.input("x", (5, 4)), g.param("cache", shape=(5, 4), persistent=False)
    low = nn.dense(nn.dropout(x, name="drop"), 2, bias=False, name="lora.a")
    y = nn.dense(x, 4, bias=False, name="base") + nn.dense(low, 4, bias=False, name="lora.b")
    updates = optim.SGD(0.1, 0.9).minimize(graphc.mean(y**2), "lora.*")
    return g, graphc.compile(y, updates=updates | {cache: y}, on="cpu")


def values(g, *names):
    return to_numpy({name: g.params[name] for name in names or g.params})


def test_adapters_are_saved_with_their_state_alone_and_resume_to_the_same_bits(tmp_path):
    (g, step), (other, later), path = adapted(), adapted(), tmp_path / "adapters"
    step.loop(x=X)
    g.save(path, params="lora.*")
    names = ["lora.a.weight", "lora.b.weight"]
    slots = [f"optimizer/{name}/momentum" for name in names]
    assert sorted(safetensors.numpy.load_file(path)) == [*names, *slots, "random/drop"]
    with pytest.raises(graphc.Error, match=r"'base\.weight' is not in the file"):
        other.restore(path)
    assert other.restore(path, params=[other[name] for name in names]) == []
    step.loop(x=X), later.loop(x=X)
    np.testing.assert_equal(values(other), values(g))


def test_a_subset_of_a_larger_file_leaves_the_rest_alone():
    g, _ = adapted()
    before, new = values(g), {"base.weight": normal(4, 4), "lora.a.weight": X, "unknown": X}
    assert g.restore(new, params="base.*") == []
    np.testing.assert_equal(values(g), before | {"base.weight": new["base.weight"]})
    with pytest.raises(graphc.Error, match=r"'lora\.b\.weight' is not in the mapping"):
        g.restore(new, params="lora.b.*")
    with pytest.raises(graphc.Error, match=r"unknown param 'adapter\*'"):
        g.restore(new, params="adapter*")


def test_later_sources_lie_over_earlier_ones(tmp_path):
    (g, step), (other, _) = adapted(), adapted(seed=1)
    g.save(tmp_path / "base")
    step.loop(x=X)
    g.save(tmp_path / "adapters", params="lora.*")
    other.restore([tmp_path / "base", tmp_path / "adapters"])
    np.testing.assert_equal(values(other), values(g) | {"cache": np.zeros((5, 4))})


def test_a_param_that_is_not_persistent_is_neither_saved_nor_restored(tmp_path):
    g, step = adapted()
    for each in (g, pickle.loads(pickle.dumps(g)), graphc.from_networkx(g.to_networkx())):
        each.save(tmp_path / "weights")
        saved = safetensors.numpy.load_file(tmp_path / "weights")
        assert "cache" not in saved
    last = step(x=X[0]).numpy()
    g.restore(tmp_path / "weights")
    g.restore(saved | {"cache": X})
    np.testing.assert_equal(g.params["cache"].numpy(), last)
