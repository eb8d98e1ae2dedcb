import numpy as np
import pytest

import graphc
from benchmarks import models
from graphc import nn, optim
from graphc.fusion.precedence import Precedence
from tests.helpers import assert_close, evaluate, normal, plan_of


def test_a_step_of_the_mlp_takes_three_kernels_and_updates_in_place():
    plan = models.mlp_step("cpu").plan()
    assert len(plan.kernels) == 3
    assert plan.scratch_bytes < 784 * 1024 * 4  # no gradient or copy of the weight is ever stored


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(32768, 4096), (8, 50257), (4, 7, 33), (10,)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        graphc.softmax,
        lambda x: graphc.gelu(nn.layer_norm(x)),
        lambda x: graphc.argmax(x * 2, axis=-1),
    ],
)
def test_a_chain_over_rows_is_one_kernel(function, shape, dtype):
    plan = graphc.compile(function(graphc.Graph().input("x", shape, dtype)), on="cpu").plan()
    assert (len(plan.kernels), plan.scratch_bytes) == (1, 0)


def test_movement_costs_no_kernel():
    def function(x, i):
        moved = graphc.pad(graphc.concat([x.T[::2], x[i].reshape(4, 6)]), 1)
        return graphc.sum(graphc.exp(graphc.flip(moved)), axis=1)

    plan = plan_of(function, normal(6, 8), np.arange(3))
    assert (len(plan.kernels), plan.scratch_bytes) == (1, 0)


def test_normal_numbers_are_made_where_they_are_used():
    plan = graphc.compile(graphc.random.normal(graphc.Graph(), (2000, 2000)), on="cpu").plan()
    assert plan.scratch_bytes == 0


def test_small_independent_kernels_share_a_launch():
    plan = plan_of(
        lambda a, b: [graphc.sum(a, 0), graphc.max(b), a @ a.T, -b], normal(9, 7), normal(40)
    )
    assert [len(kernel.bodies) for kernel in plan.kernels] == [3]


def test_a_transposed_weight_is_still_updated_by_its_products_epilogue():
    g = graphc.Graph()
    w, x = g.param("w", shape=(512, 256)), g.input("x", (8, 256))
    loss = graphc.sum(graphc.tanh(x @ w.T))
    assert (
        graphc.compile(loss, updates=optim.Adam().minimize(loss), on="cpu").plan().scratch_bytes
        < w.type.nbytes
    )


def test_repeated_layers_share_their_code():
    x = graphc.Graph().input("x", (8, 16))
    for _ in range(10):
        x = nn.dense(x, 16, activation="relu")
    plan = graphc.compile(x, on="cpu").plan()
    assert (len(plan.kernels), len(plan.codes)) == (10, 1)


TANGLES = {
    "a reduction read across its lines": lambda m, x: x - m.sum(x, axis=1),
    "a map read transposed": lambda m, x: (y := m.exp(x)) + y.T,
    "a map read shifted": lambda m, x: (y := m.sin(x))[1:] * y[:-1],
    "rows, then columns, then both": lambda m, x: (
        (y := x / m.sum(x * x, axis=1)[:, None]) - m.max(y, axis=0)
    ),
    "a path around a product": lambda m, x: (y := m.tanh(x)) + y @ y,
    "an epilogue that feeds a product": lambda m, x: (y := m.tanh(x @ x)) * (y @ x),
    "a gather that ignores its index": lambda m, x: m.broadcast_to(x[0], (12, 12))[
        m.argmax(x, axis=0)
    ],
    "many reshapes": lambda m, x: [x := x.reshape(n, -1).T for n in (3, 16, 9, 2, 8) * 6][-1],
    "a long chain": lambda m, x: [x := m.sin(x) + x * 0.5 for _ in range(60)][-1],
}


@pytest.mark.parametrize("name", TANGLES)
def test_fusion_stops_where_it_must(name, device):
    x = normal(12, 12, dtype="float64")
    assert_close(evaluate(lambda x: TANGLES[name](graphc, x), x, on=device), TANGLES[name](np, x))


def test_precedence_refuses_cycles_and_stays_sorted():
    order = Precedence()
    for node, predecessors in enumerate([[], [0], [1, 0], [], [3]]):
        order.append(node, predecessors)
    assert not order.try_merge(0, 2)
    assert not order.try_order(2, 0)
    assert order.try_order(4, 1)
    assert not order.try_merge(3, 2)
    assert order.try_merge(0, 3)
    assert order.in_order() == [0, 4, 1, 2]
