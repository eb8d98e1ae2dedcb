"""Tables whose gradients are ids and rows."""

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.artifact import Replay
from graphc.kernels.sort import family as sort_family
from graphc.ops.scatter_rows import ScatterRows
from tests.helpers import assert_close, integers, normal, row_writes_of

ROWS, WIDTH = 50, 8
RULES = {
    "sgd": lambda **more: optim.SGD(0.1, **more),
    "clipped": lambda **more: optim.SGD(0.1, max_grad_norm=0.01, **more),
    "adagrad": lambda **more: optim.Adagrad(0.1, lr_decay=0.1, **more),
    "momentum": lambda **more: optim.SGD(0.1, momentum=0.9, weight_decay=0.1, **more),
    "adam": lambda **more: optim.Adam(0.1, weight_decay=0.1, **more),
    "adamw": lambda **more: optim.AdamW(0.1, amsgrad=True, **more),
}


def looked_up(ids, dtype="float64", rows=ROWS, **options):
    return nn.embedding(ids, rows, WIDTH, dtype=dtype, name="table", **options)


def by_product(ids, dtype="float64"):
    """The same numbers, with a gradient that is dense."""
    looked_up(ids, dtype)
    return nn.one_hot(ids, ROWS, dtype) @ ids.graph["table.weight"]


def step_of(model, optimizer, on="cpu", **options):
    g = graphc.Graph()
    loss = graphc.mean(graphc.sin(model(g.input("ids", ("batch", 3), "int32"))))
    return graphc.compile(loss, updates=optimizer.minimize(loss), on=on, **options)


def trained(step, batches=None):
    batches = [integers(0, ROWS, 7, 3, seed=n) for n in range(4)] if batches is None else batches
    losses = [step(ids=ids) for ids in batches]
    return np.array([*map(float, losses)]), step.graph.params["table.weight"].numpy()


def assert_same_training(actual, expected, tolerance=1e-12):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", RULES)
def test_every_optimizer_keeps_its_dense_meaning(rule, dtype, device):
    sparse = step_of(lambda ids: looked_up(ids, dtype), RULES[rule](), device)
    dense = step_of(lambda ids: by_product(ids, dtype), RULES[rule]())
    assert_same_training(trained(sparse), trained(dense), 1e-5 if dtype == "float32" else 1e-12)
    assert bool(row_writes_of(sparse.plan(batch=7))) == (rule in ("sgd", "clipped", "adagrad"))


@pytest.mark.parametrize("rule", ["momentum", "adam", "adamw"])
def test_a_lazy_optimizer_touches_only_the_rows_seen(rule, device):
    always = np.arange(21).reshape(7, 3) % 5
    lazy, dense = (step_of(looked_up, RULES[rule](lazy=x), device) for x in (True, False))
    first = lazy.graph.params["table.weight"].numpy()
    (_, table), (_, expected) = (trained(x, [always] * 3) for x in (lazy, dense))
    assert_close(table[:5], expected[:5], 1e-12)
    np.testing.assert_array_equal(table[5:], first[5:])
    # Momentum would move those rows on.
    np.testing.assert_array_equal(trained(lazy, [always + 5])[1][:5], table[:5])
    assert len(row_writes_of(lazy.plan(batch=7))) == 1, "the table and its state are one kernel's"


IDS = {
    "uniform": lambda rng, count: rng.integers(0, 5000, count),
    "zipf": lambda rng, count: rng.zipf(1.2, count) % 5000,
    "one": lambda rng, count: np.full(count, 4999),
}


@pytest.mark.parametrize(("count", "width"), [(1, 4), (255, 3), (1025, 1), (13_000, 4)])
def test_repeated_ids_merge_exactly(count, width, device):
    g, rng = graphc.Graph(), np.random.default_rng(0)
    table = g.param("table", shape=(5000, width))
    loss = graphc.sum(table[g.input("ids", (count,), "int64")] * g.input("rows", (count, width)))
    step = graphc.compile(loss, updates=optim.SGD(1).minimize(loss), on=device)
    expected = np.zeros((5000, width))
    for draw in IDS.values():
        ids, rows = draw(rng, count), rng.integers(-9, 10, (count, width))
        step(ids=ids, rows=rows)
        np.subtract.at(expected, ids, rows)
        np.testing.assert_array_equal(g.params["table"], expected)


@pytest.mark.parametrize(("rows", "passes"), [(256, 1), (257, 2), (70_000, 3)])
def test_many_ids_take_a_radix_pass_for_each_of_their_bytes(rows, passes, device, monkeypatch):
    monkeypatch.setattr(sort_family, "_MOST_MERGED", 0)
    g, rng = graphc.Graph(), np.random.default_rng(rows)
    table = g.param("table", shape=(rows, 2))
    loss = graphc.sum(table[g.input("ids", (4500,), "int32")] * g.input("terms", (4500, 2)))
    step = graphc.compile(loss, updates=optim.SGD(1).minimize(loss), on=device)
    ids, terms = rng.integers(-rows, rows, (2, 4500), "int32"), rng.integers(-9, 10, (2, 4500, 2))
    ids[:, ::7] = rows - 1
    step.loop(ids=ids, terms=terms)
    np.subtract.at(expected := np.zeros((rows, 2)), ids, terms)
    np.testing.assert_array_equal(g.params["table"], expected)
    assert str(step.loop_plan(2)).count("radix pass of 2 lists") == passes


def test_a_loops_loss_takes_no_launch_of_its_own():
    ids = graphc.Graph().input("ids", (4096, 16), "int32")
    loss = graphc.mean(nn.embedding_bag(ids, 10**6, 64, name="table") ** 2)
    step = graphc.compile(loss, updates=optim.SGD(1).minimize(loss), on="cpu")
    (loop,) = (x for x in step.loop_plan(8).steps if isinstance(x, Replay))
    assert len(loop.first_iteration) == 3


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam"])
def test_the_plan_does_not_grow_with_the_table(rule):
    def plan(rows):
        step = step_of(lambda ids: looked_up(ids, "float32", rows), RULES[rule](lazy=True))
        return step.plan(batch=4096)

    small, large = plan(1_000_000), plan(10_000_000)
    assert small.scratch_bytes == large.scratch_bytes < 4096 * 3 * WIDTH * 4 * 2
    assert [x.code.blocks for x in small.kernels] == [x.code.blocks for x in large.kernels]


def test_a_dense_update_stores_no_gradient():
    plan = step_of(lambda ids: looked_up(ids, "float32", 1 << 20), optim.Adam()).plan(batch=64)
    assert plan.scratch_bytes < 1.1 * 4 * (1 << 20), "an entry's number for each row is all"


@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_tied_weights(rule, device):
    def tied(lookup):
        return lambda ids: lookup(ids) @ ids.graph["table.weight"].T

    sparse = step_of(tied(looked_up), RULES[rule](lazy=True), device)
    assert_same_training(trained(sparse), trained(step_of(tied(by_product), RULES[rule]())))


def test_tables_whose_gradients_read_each_other(device):
    def model(lookup):
        def both(ids):
            other = nn.embedding(ids[:, ::-1], ROWS, WIDTH, dtype="float64", name="other")
            return lookup(ids) * other + lookup((ids + 1) % ROWS)

        return both

    sparse = step_of(model(looked_up), optim.SGD(1), device)
    assert_same_training(trained(sparse), trained(step_of(model(by_product), optim.SGD(1))))
    assert sum(row_writes_of(sparse.plan(batch=7))) == 2


def test_a_loop_of_sparse_steps(looping):
    batches = integers(0, ROWS, 5, 7, 3)
    step = step_of(looked_up, optim.Adagrad(0.1), looping)
    actual = step.loop(ids=batches).numpy(), step.graph.params["table.weight"].numpy()
    assert_same_training(actual, trained(step_of(by_product, optim.Adagrad(0.1)), batches))


def test_a_loop_sorts_the_ids_of_all_its_steps_beforehand(device):
    batches = integers(0, ROWS, 3, 400, 3)
    step = step_of(looked_up, optim.SGD(0.1), device)
    lines = str(step.loop_plan(3, batch=400)).splitlines()
    assert ["sort of 3 lists of 1200 keys" in x for x in lines if "sort of" in x] == [True, True]
    actual = step.loop(ids=batches).numpy(), step.graph.params["table.weight"].numpy()
    assert_same_training(actual, trained(step_of(by_product, optim.SGD(0.1)), batches))


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_an_id_out_of_range_changes_no_row(bad, device):
    step = step_of(looked_up, optim.SGD(0.1), device)
    _, table = trained(step)
    with pytest.raises(graphc.Error, match=r"'table'.*the valid ones are 0 to 49"):
        step(ids=[[1, bad, 2]]).sync()
    np.testing.assert_array_equal(step.graph.params["table.weight"], table)
    assert not np.array_equal(trained(step)[1], table)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_bag_leaves_out_its_padding(mode, device):
    g, table = graphc.Graph(), normal(ROWS, WIDTH)
    bags = nn.embedding_bag(
        g.input("ids", (3, 3), "int32"), ROWS, WIDTH, mode=mode, padding_idx=-1, init=table
    )
    step = graphc.compile(bags, updates=optim.SGD(1).minimize(bags.sum()), on=device)
    share = 1 if mode == "sum" else 0.5
    expected = [(table[3] + table[4]) * share, np.zeros(WIDTH), table[3]]
    assert_close(step(ids=[[3, 49, 4], [49] * 3, [49, 49, 3]]), np.array(expected))
    table[3:5] -= np.array([[1 + share], [share]], "float32")
    assert_close(g.params["embedding_0.weight"], table)


def test_the_padding_row_starts_at_zero_and_stays_there():
    _, table = trained(step_of(lambda ids: looked_up(ids % 3, padding_idx=1), optim.Adam()))
    assert np.flatnonzero(~table.any(axis=1)).tolist() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_idx": 50}, "outside a table of 50 rows"),
        ({"mode": "max"}, "unknown mode 'max'"),
        ({"dtype": "int32"}, "a table holds floats"),
        ({"per_sample_weights": np.ones((2, 3))}, "needs mode='sum'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(graphc.Error, match=message):
        nn.embedding_bag(graphc.Graph().input("ids", (2, 3), "int32"), ROWS, WIDTH, **options)


def test_a_cache_is_written_in_place_and_read_afterwards(device):
    g, expected = graphc.Graph(), np.zeros((2, 6, 4), "float32")
    cache = g.param("cache", expected, trainable=False)
    new = cache.at[:, g.input("position", (), "int32")].set(g.input("row", (2, 4)))
    program = graphc.compile(new.sum(1), updates={cache: new}, on=device)
    for position in (2, -1, 2):
        expected[:, position] = row = normal(2, 4, seed=position + 1)
        assert_close(program(position=position, row=row), expected.sum(1))
    with pytest.raises(graphc.Error, match="out of range"):
        program(position=6, row=row).sync()
    np.testing.assert_array_equal(g.params["cache"], expected)
    assert row_writes_of(program.plan()) == [1]


def test_a_scatter_whose_old_and_new_values_meet_is_not_in_place(device):
    g = graphc.Graph()
    table = g.param("table", np.arange(5.0))
    new = table.at[g.input("ids", (3,), "int32")].add(1)
    program = graphc.compile(new - table[::-1], updates={table: new}, on=device)
    assert program(ids=[4, 0, 4]).numpy().tolist() == [-3, -2, 0, 2, 6]
    assert g.params["table"].numpy().tolist() == [1, 1, 2, 3, 6]
    assert not any(
        isinstance(x.fusion.anchor, ScatterRows) for k in program.plan().kernels for x in k.bodies
    )


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("rule", "lazy"), [("sgd", False), ("adam", False), ("adam", True)])
@pytest.mark.slow
def test_replicas_exchange_ids_and_rows(rule, lazy, sharded, several):
    def step(on, rows=ROWS):
        def model(ids):
            return nn.dense(looked_up(ids, rows=rows, sharded=sharded), 2)

        return step_of(model, RULES[rule](lazy=lazy), on, parallel="data")

    assert_same_training(trained(step(several(3))), trained(step("cpu")))
    plan = step(several(3), 300_000).plan(batch=7)
    assert max(each.reads[0].nbytes for each in plan.transfers) <= 7 * 3 * WIDTH * 8
    whole = 300_000 * WIDTH * 8 * (1 if rule == "sgd" else 3)
    assert plan.nbytes(0) < 1.1 * whole / (3 if sharded else 1)


def test_a_sharded_table_may_have_fewer_rows_than_there_are_contexts():
    def step(on):
        return step_of(lambda x: looked_up(x % 2, rows=2, sharded=True), optim.SGD(1), on)

    assert_same_training(trained(step("cpu/3")), trained(step("cpu")))
