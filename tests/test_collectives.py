import numpy as np
import pytest

import graphc
from graphc import collectives
from tests.helpers import assert_close, normal


def assert_parts(parts, expected, contexts):
    assert [part.context for part in parts] == contexts
    for part, wanted in zip(parts, expected, strict=True):
        np.testing.assert_array_equal(part.numpy(), wanted, strict=True)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_fragments_to_replicas_and_back(count, several):
    contexts, data = several(count), normal(24, 128)
    for axis in (0, -1):
        fragments = collectives.scatter(data, contexts, axis)
        assert_parts(fragments, np.array_split(data, count, axis), contexts)
        replicas = collectives.all_gather(fragments, axis)
        assert_parts(replicas, [data] * count, contexts)
        assert_parts(collectives.split(replicas, axis), np.array_split(data, count, axis), contexts)
    assert_parts(collectives.broadcast(data, contexts), [data] * count, contexts)


@pytest.mark.parametrize(
    ("count", "shape", "dtype"),
    [
        (1, (5,), "float32"),
        (2, (9,), "float32"),
        (3, (7, 33), "float32"),
        (4, (3,), "float32"),
        (4, (1001,), "float64"),
        (3, (50,), "float16"),
        (2, (2, 21), "bfloat16"),
        (2, (0, 4), "float32"),
    ],
)
def test_sums(count, shape, dtype, several):
    contexts = several(count)
    data = [normal(*shape, dtype=dtype, seed=number) for number in range(count)]
    parts = [graphc.array(each, on=context) for each, context in zip(data, contexts, strict=True)]
    totals = collectives.all_reduce(parts)
    assert_close(totals[0], np.sum(data, 0, "float64"), 1e-6 if dtype == "float32" else None)
    assert_parts(totals, [totals[0].numpy()] * count, contexts)
    pieces = collectives.reduce_scatter(parts)
    assert_parts(pieces, np.array_split(totals[0].numpy(), count), contexts)
    assert_parts(collectives.all_gather(pieces), [totals[0].numpy()] * count, contexts)


def test_parts_may_be_scalars_and_may_share_a_context():
    totals = collectives.all_reduce([graphc.array(x, on="cpu") for x in (1.0, 2.0, 4.0)])
    assert list(map(float, totals)) == [7] * 3


def test_collectives_are_graph_ops_with_gradients(several):
    g, parts = graphc.Graph(), []
    for name in "ab":
        with g.context(name):
            parts.append(g.input(name, (9,)) ** 2)
    totals = collectives.all_reduce(parts)
    gradient = graphc.grad(graphc.sum(totals[0] + totals[1]), [g["a"]])
    *sums, slope = graphc.compile(totals + gradient, on=several(2))(a=np.arange(9), b=np.ones(9))
    assert_parts(sums, [np.arange(9, dtype="float32") ** 2 + 1] * 2, several(2))
    np.testing.assert_array_equal(slope, 4 * np.arange(9))


def test_spread_arrays_pass_through_programs_without_being_gathered(several, monkeypatch):
    contexts, data = several(3), normal(8, 5)
    x = graphc.Graph().input("x", data.shape)
    program = graphc.compile([x.T, graphc.full_like(x, 7)], on=contexts)
    for context in contexts:
        monkeypatch.setattr(context, "copy", None)
    transposed, filled = program(x=graphc.array(data, on=contexts, axis=0))
    assert_parts(transposed.shards, np.array_split(data.T, 3, 1), contexts)
    assert_parts(filled.shards, np.array_split(np.full_like(data, 7), 3), contexts)
    assert float(transposed[4, -1]) == data[-1, 4]
    assert_parts(program(x=graphc.array(data, on=contexts))[0].shards, [data.T] * 3, contexts)
    uneven = [
        graphc.array(x, on=on) for x, on in zip(np.split(data, [1, 1]), contexts, strict=True)
    ]
    transposed, _ = program(x=graphc.Array.from_shards(uneven, 0))
    assert_parts(transposed.shards, np.split(data.T, [1, 1], 1), contexts)


def test_arrays_move_between_any_layouts(several):
    data, layouts = normal(7, 6), [(1, None), (3, 0), (2, 0), (2, 1), (3, None), (2, 0), (1, None)]
    moved = graphc.array(data, on="cpu")
    for count, axis in layouts:
        moved = graphc.array(moved, on=several(count), axis=axis)
        expected = [data] * count if axis is None else np.array_split(data, count, axis)
        assert_parts(moved.shards, expected, several(count))
        np.testing.assert_array_equal(moved[2:5], data[2:5])


def test_parts_that_do_not_match_are_refused():
    a, b = (graphc.array(np.ones(size), on="cpu") for size in (2, 3))
    for call in (collectives.all_reduce, collectives.split, graphc.Array.from_shards):
        with pytest.raises(graphc.Error, match="do not match"):
            call([a, b])
    for parts in ([], [np.ones(2)], a):
        with pytest.raises(graphc.Error, match="list of Arrays"):
            collectives.all_reduce(parts)
