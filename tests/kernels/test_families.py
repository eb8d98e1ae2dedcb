"""Each template, at shapes that reach all its branches, against float64."""

import itertools

import numpy as np
import pytest
from scipy import special

import graphc
from graphc import nn
from graphc.card import H100
from tests.helpers import assert_close, evaluate, integers, normal, plan_of


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8"])
def test_maps_with_and_without_a_tail(dtype, cuda_device):
    arrays = [
        integers(-5, 5, *shape, dtype=dtype)
        for shape in [(1, 1), (255, 1), (257, 1), (64, 32), (33, 63)]
    ]

    def apply(*arrays):
        return [x * x[:1] - x[:, :1] for x in arrays]

    np.testing.assert_equal(evaluate(apply, *arrays, on=cuda_device), apply(*arrays))


LINES = [
    *[(1, 2, 1), (300, 3, 1), (33, 10, 1), (5, 64, 1), (9, 1000, 1), (3, 1027, 1), (2, 9000, 1)],
    *[(2, 32768, 1), (2, 40_001, 1), (1, 200_000, 1), (3, 70_001, 1)],
    *[
        (1, 2, 2),
        (1, 128, 1024),
        (1, 77, 10),
        (7, 5, 3),
        (3, 300, 36),
        (1, 3, 9000),
        (1, 30_011, 6),
        (1, 2048, 40),
        (2, 777, 34),
    ],
]


@pytest.mark.parametrize("shape", LINES, ids=str)
def test_reductions_and_chains_of_them(shape, cuda_device):
    x = normal(*shape) + 1
    half, wide = x.astype("bfloat16"), x.astype("float64")

    def ours(x, half):
        return [
            graphc.sum(x, 1),
            graphc.argmax(x, 1),
            graphc.softmax(x, 1),
            graphc.var(x.astype("float64"), 1),
            graphc.softmax(half, 1),
        ]

    expected = [wide.sum(1), wide.argmax(1), special.softmax(wide, 1), wide.var(1)]
    expected.append(special.softmax(half.astype("float64"), 1))
    for actual, wanted in zip(evaluate(ours, x, half, on=cuda_device), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1 << 24,), 0),
        ((3, 5_000_001), 1),
        ((1 << 22, 4), 0),
        ((4096, 4096), 0),
        ((4096, 4096), 1),
        ((1 << 22, 4), 1),
    ],
)
def test_reductions_fill_the_card_at_any_shape(shape, axis):
    plan = graphc.compile(graphc.sum(graphc.Graph().input("x", shape), axis), on="cpu").plan()
    assert plan.kernels[0].code.blocks >= 2 * H100.multiprocessors
    assert len(plan.kernels) <= 2


@pytest.mark.parametrize(("dtype", "blocks"), [("bfloat16", 63), ("float32", 125)])
def test_a_vector_times_a_matrix_has_a_block_for_each_sector_of_a_row(dtype, blocks):
    g = graphc.Graph()
    product = g.input("x", (1, 2048), dtype) @ g.input("w", (2048, 1000), dtype)
    (kernel,) = graphc.compile(product, precision="fma", on="cpu").plan().kernels
    assert kernel.code.blocks == blocks


def test_thin_products_in_every_orientation(cuda_device):
    a, u, v = normal(70, 130), normal(70), normal(130)

    def apply(a, u, v):
        return [a @ v, u @ a, a.T @ u, v @ a.T, u[:, None] @ v[None], v @ v]

    expected = apply(*(x.astype("float64") for x in (a, u, v)))
    for actual, wanted in zip(evaluate(apply, a, u, v, on=cuda_device), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    "shape", [(1, 5, 1), (70, 100, 1), (1, 100_003, 1), (2, 3000, 3), (3, 9, 300)], ids=str
)
def test_running_totals(shape, cuda_device):
    x = integers(-9, 9, *shape)
    totals = evaluate(lambda x: graphc.cumulative_sum(x, 1), x, on=cuda_device)
    np.testing.assert_array_equal(totals, x.cumsum(1))


@pytest.mark.parametrize(
    ("shape", "count"),
    [((1, 9000, 1), 70), ((1, 50, 70), 333), ((40, 7, 1), 65), ((3, 1, 5), 4)],
    ids=str,
)
def test_scatters_add_all_updates_or_set_the_last(shape, count, cuda_device):
    x, indices = integers(-99, 99, *shape, dtype="float32"), integers(-shape[1], shape[1], count)
    updates = integers(-9999, 9999, shape[0], count, shape[2], dtype="float32")
    added, assigned = x.copy(), x.copy()
    np.add.at(added, (slice(None), indices), updates)
    assigned[:, indices] = updates

    def ours(x, indices, updates):
        return x.at[:, indices].add(updates), x.at[:, indices].set(updates)

    np.testing.assert_equal(evaluate(ours, x, indices, updates, on=cuda_device), [added, assigned])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns"), list(itertools.product([1000, 8192], [768, 4096, 5001]))
)
def test_large_rows(rows, columns):
    x = normal(rows, columns)

    def ours(x):
        loss = graphc.sum(graphc.gelu(nn.layer_norm(x, name="norm")) * graphc.softmax(x))
        return [loss, *graphc.grad(loss, [x, x.graph["norm.weight"]])]

    for actual, wanted in zip(evaluate(ours, x, on="cuda:0"), evaluate(ours, x), strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_transposing_maps(dtype, cuda_device):
    shapes = [(64, 128), (17, 50), (3, 70, 24), (130, 33)]
    arrays = [integers(-50, 50, *shape, dtype=dtype) for shape in shapes]

    def apply(*arrays):
        return [x.mT * 2 for x in arrays]

    assert str(plan_of(apply, *arrays)).count("transposing") == len(shapes)
    np.testing.assert_equal(evaluate(apply, *arrays, on=cuda_device), apply(*arrays))


@pytest.mark.parametrize(("edges", "hub"), [(40, 0), (700, 500)])
def test_message_passing_stores_nothing_for_an_edge(edges, hub, device):
    def apply(x, sources, targets):
        y = graphc.scatter_add(x, targets, x[sources] * 2) / 3
        return y, graphc.grad(graphc.sum(y * y), [x])[0]

    x, (sources, targets) = normal(30, 64), integers(1, 29, 2, edges)
    targets[:hub] = 7
    counts = np.zeros((30, 30))
    np.add.at(counts, (targets, sources), 2)
    matrix = (counts + np.eye(30)) / 3
    y, grad = evaluate(apply, x, sources, targets, on=device)
    assert_close(y, matrix @ x)
    assert_close(grad, 2 * matrix.T @ matrix @ x)
    fusions = [
        body.fusion for k in plan_of(apply, x, sources, targets).kernels for body in k.bodies
    ]
    assert max(f.dag[node].type.count for f in fusions for node in f.writes) < edges * 64


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_odd_transposes_and_short_rows_store_through_shared_memory(dtype, cuda_device, monkeypatch):
    monkeypatch.setattr("graphc.kernels.staged_stores.LEAST_ELEMENTS", 1)
    shapes = [(1001, 7), (2, 133, 100), (640, 3), (701, 7), (333, 5)]

    def apply(few, odd, aligned, rows, scaled):
        centred = scaled - scaled.max(-1, keepdims=True)
        maps = few.T, odd.mT * 2, odd.mT > 0, aligned.T
        return [*maps, rows - rows.min(-1, keepdims=True), centred, centred < 0]

    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    assert "\n".join(x.source for x in plan_of(apply, *arrays).kernels).count("store_runs") == 7
    results = evaluate(apply, *arrays, on=cuda_device)
    for actual, expected in zip(results, apply(*arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)
