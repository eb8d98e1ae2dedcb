"""`x.at[key]` on a large param or carry touches only the part that changes."""

import numpy as np
import pytest

import graphc
from graphc.ops import subscript
from graphc.views import work
from tests.helpers import normal, to_numpy

ROWS, PLACES = np.arange(4), np.array([5, 0, -1, 5])
# Of the rows and a place for each.
KEYS = {
    "apart": lambda b, p: (b, slice(None), p),
    "ellipsis": lambda b, p: (b, ..., p, slice(None)),
    "several places": lambda b, p: (b[:, None], slice(None), p[None, :2]),
    "some heads": lambda b, p: (b, slice(1, None, 2), p),
    "some columns": lambda b, p: (b, slice(None), p, slice(None, 3)),
    "reversed": lambda b, p: (b, slice(None, None, -1), p),
    "one row": lambda b, p: (2, slice(None), p[:3]),
    "new axes": lambda b, p: (None, b, slice(None), p, None),
    "fixed": lambda b, p: (slice(None), slice(None), 5),
    "fixed range": lambda b, p: (..., slice(3, 5), slice(None)),
}


def updated(shape, key, method):
    g = graphc.Graph()
    cache = g.param("cache", shape=shape)
    key = KEYS[key](g.arange(4), g.input("places", (4,), "int32"))
    new = g.input("new", cache[key].shape)
    return cache, new, getattr(cache.at[key], method)(new)


@pytest.mark.parametrize("key", KEYS)
def test_nothing_else_is_read_or_written(key):
    cache, new, result = updated((4, 8, 4096, 128), key, "set")
    plan = graphc.compile(new.sum(), updates={cache: result}, on="cpu").plan()
    assert sum(map(work.bytes_moved, plan.kernels)) < cache.type.nbytes / 20


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(
    ("method", "function"), [("set", None), ("add", np.add), ("max", np.maximum)]
)
def test_values_and_gradients(key, method, function, device, monkeypatch):
    def results(least_bytes, on):
        monkeypatch.setattr(subscript, "_LEAST_BYTES", least_bytes)
        cache, new, result = updated(first.shape, key, method)
        cache.graph.params["cache"] = first
        grads = graphc.grad(graphc.sum(result * normal(*first.shape, seed=2)), [cache, new])
        program = graphc.compile(grads, updates={cache: result}, on=on)
        found = to_numpy(program(places=PLACES, new=normal(*new.shape, seed=1)))
        return cache.graph.params["cache"].numpy(), found

    first, index = normal(4, 3, 32, 8), KEYS[key](ROWS, PLACES)
    expected, new = first.copy(), normal(*first[index].shape, seed=1)
    function.at(expected, index, new) if function else expected.__setitem__(index, new)
    (actual, grads), (_, of_copies) = results(0, device), results(1 << 60, "cpu")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_equal(grads, of_copies)


def test_a_while_loop_updates_its_carry_in_place():
    g = graphc.Graph()
    cache, places = g.param("cache", shape=(4, 2, 4096, 16)), g.input("places", (4,), "int32")

    def step(carry):
        cache, places = carry
        return cache.at[g.arange(4), :, places].set(1).at[0, :, places[:1]].add(1), places + 1

    filled, _ = graphc.while_loop(lambda carry: carry[1].max() < 9, step, (cache, places))
    program = graphc.compile(filled.sum((1, 2, 3)), on="cpu")
    assert program(places=[0, 2, 6, 1]).tolist() == [192, 96, 96, 96]
    large = [x for x in program.plan().kernels if work.bytes_moved(x) >= cache.type.nbytes]
    assert len(large) <= 3  # the carry's first copy, its last, and the sum
