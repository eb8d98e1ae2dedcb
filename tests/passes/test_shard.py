from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.artifact import Launch
from graphc.runtime.executor import Executable
from graphc.spmd import shards
from tests.helpers import assert_close, declare, evaluate, integers, normal, to_numpy
from tests.ops.examples import EXAMPLES
from tests.ops.test_conformance import as_list, with_gradients


def classifier(on, is_hybrid=False, optimizer=None, parallel="data"):
    g = graphc.Graph(seed=3)
    x, label = g.input("x", ("batch", 3, 4)), g.input("label", ("batch",), "int32")
    hidden = nn.dense(graphc.flatten(x, 1), 10, activation="tanh", name="early")
    hidden = nn.dropout(nn.layer_norm(hidden - graphc.mean(hidden, axis=0)), 0.25)
    for name in ("first", "second"):
        hidden = nn.dense(hidden, 9, activation="relu", name=name)
        hidden = nn.dropout(graphc.shard(hidden, 1) if is_hybrid else hidden, 0.1)
    loss = nn.cross_entropy(nn.dense(hidden, 5, name="out"), label)
    updates = (optimizer or optim.SGD(0.2, momentum=0.9)).minimize(loss)
    return graphc.compile(loss, updates=updates, on=on, parallel=parallel)


def batch(rows, seed=0):
    return {"x": normal(rows, 3, 4, seed=seed), "label": integers(0, 5, rows, seed=seed)}


@pytest.mark.parametrize("is_hybrid", [False, True], ids=["data", "hybrid"])
@pytest.mark.parametrize("count", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_params_equal_those_of_one_context_after_every_step(count, is_hybrid, several):
    step, reference = classifier(several(count), is_hybrid), classifier("cpu")
    for seed in range(4):
        assert_close(step(batch(11, seed)), reference(batch(11, seed)), 1e-5)
        for name, param in step.graph.params.items():
            assert_close(param, reference.graph.params[name], 1e-5, name)
    replicas = step.graph.params["early.weight"].shards
    assert [each.context for each in replicas] == step.contexts
    assert len({each.numpy().tobytes() for each in replicas}) == 1
    for name in ("first.weight", "second.bias"):
        units = (
            [len(each) for each in np.array_split(range(9), count)] if is_hybrid else [9] * count
        )
        assert [each.shape[-1] for each in step.graph.params[name].shards] == units


@pytest.mark.parametrize("is_hybrid", [False, True], ids=["data", "hybrid"])
def test_any_batch_works_and_checkpoints_do_not_depend_on_the_contexts(is_hybrid, tmp_path):
    step, reference = (classifier(on, is_hybrid, optim.Adam(eps=1e-3)) for on in ("cpu/3", "cpu"))
    for rows in (2, 5):
        assert_close(step(batch(rows)), reference(batch(rows)), 1e-5)
    step.graph.save(tmp_path / "weights")
    resumed = classifier("cpu/2", not is_hybrid, optim.Adam(eps=1e-3))
    resumed.graph.restore(tmp_path / "weights")
    for _ in range(2):
        assert_close(resumed(batch(7)), reference(batch(7)), 1e-5)


def test_linear_regression_converges_on_every_replica(several):
    contexts, weights = several(2), np.float32([2, 6, 5, 0, 1])
    samples = np.random.default_rng(0).integers(0, 2, (50, 5)).astype("float32")
    g = graphc.Graph()
    x, y = g.input("x", ("batch", 5)), g.input("y", ("batch",))
    w, b = g.param("w", np.zeros(5, "float32")), g.param("b", np.float32(0))
    loss = graphc.mean((x @ w + b - y) ** 2) / 2
    step = graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=contexts, parallel="data")
    for number in range(2000):
        rows = samples[2 * number % 50 :][:2]
        step(x=rows, y=rows @ weights)
    assert len(g.params["w"].shards) == 2
    for replica in g.params["w"].shards:
        np.testing.assert_allclose(replica, weights, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("op", sorted({example.op for example in EXAMPLES}))
def test_every_op_means_the_same_on_split_operands(op):
    contexts = graphc.contexts("cpu/3")
    for example in (each for each in EXAMPLES if each.op == op and len(each.arrays)):
        function = with_gradients(example.ours)
        expected = evaluate(function, *example.arrays)
        inputs, feed = declare(*example.arrays)
        program = graphc.compile(function(*inputs), on=contexts)
        for name, axis in [(key, axis) for key, x in feed.items() for axis in range(x.ndim)]:
            actual = to_numpy(
                program(feed | {name: graphc.array(feed[name], on=contexts, axis=axis)})
            )
            for ours, theirs in zip(
                *(as_list(x[0]) + x[1] for x in (actual, expected)), strict=True
            ):
                assert_close(ours, theirs, label=f"{name} split along {axis}")


def test_gradients_are_exchanged_in_buckets_while_the_backward_pass_goes_on(monkeypatch):
    def plan():
        x = graphc.Graph().input("x", ("batch", 1024))
        for _ in range(6):
            x = nn.dense(x, 1024, activation="relu")
        loss = graphc.mean(x * x)
        updates = optim.SGD(0.1).minimize(loss)
        return graphc.compile(loss, updates=updates, on="emulator/2", parallel="data").plan(
            batch=4096
        )

    bucketed = plan()
    own = [step for step in bucketed.steps if step.queue.context == 0]
    bodies = {x: bucketed.origins.kernels[x.number].bodies for x in own if isinstance(x, Launch)}
    products = [x for x in bodies if any("GEMM" in str(body.config) for body in bodies[x])]
    first = next(x for x in own if x in bucketed.transfers and x.reads[0].nbytes > 4)
    assert own.index(first) < own.index(products[-1])
    assert first.queue != products[-1].queue
    monkeypatch.setattr(shards, "_BUCKET_BYTES", 1)
    assert 2 * len(bucketed.transfers) < len(plan().transfers)


def test_assigning_a_param_sets_every_replica_and_other_programs_share_it(several):
    g = graphc.Graph()
    x, w = g.input("x", ("batch", 2)), g.param("w", np.ones(2, "float32"))
    step = graphc.compile(x * w, updates={w: w + x.sum(0)}, on=several(2), parallel="data")
    assert [each.shape for each in step(x=np.ones((3, 2))).shards] == [(2, 2), (1, 2)]
    held, g.params["w"] = g.params["w"], [5, 6]
    assert graphc.compile(w * 2)().numpy().tolist() == [10, 12]
    assert [each.numpy().tolist() for each in g.params["w"].shards] == [[5, 6]] * 2
    graphc.compile([], updates={w: -w}, on=several(2)[1])()
    step(x=np.ones((1, 2)))
    assert [each.numpy().tolist() for each in g.params["w"].shards] == [[-4, -5]] * 2
    assert held.numpy().tolist() == [4, 4]


def test_a_bad_index_on_one_replica_holds_back_them_all(several):
    step = classifier(several(2))
    step(batch(4))
    before = step.graph.params["out.bias"].numpy()
    with pytest.raises(graphc.Error, match="out of range"):
        float(step(batch(4) | {"label": [0, 1, 2, 5]}))
    for replica in step.graph.params["out.bias"].shards:
        np.testing.assert_array_equal(replica, before)


def test_misuse_is_named():
    x = graphc.Graph().input("x", ("rows", 2))
    with pytest.warns(UserWarning, match="no size is named 'batch'"):
        graphc.compile(x + 1, on="cpu/2", parallel="data")
    with pytest.raises(graphc.Error, match="did you mean 'data'"):
        graphc.compile(x + 1, parallel="date")
    with pytest.raises(graphc.Error, match="axis 2 does not exist"):
        graphc.shard(x, 2)


@pytest.mark.parametrize("parallel", ["data", "fully_sharded"])
@pytest.mark.parametrize("source", ["host", "whole", "split"])
@pytest.mark.slow
def test_a_loop_has_the_bits_of_its_calls_and_takes_few_launches(source, parallel, several):
    contexts, steps = several(2), [batch(7, seed) for seed in range(41)]
    looped, called = (classifier(contexts, parallel=parallel) for _ in range(2))
    stacks = {name: np.stack([each[name] for each in steps]) for name in steps[0]}
    if source != "host":
        where = {"on": contexts[1]} if source == "whole" else {"on": contexts, "axis": 1}
        stacks = {name: graphc.array(x, **where) for name, x in stacks.items()}
    with mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as runs:
        losses = looped.loop(stacks)
    assert runs.call_count < len(steps) / 4
    assert all(
        (x.args[0]._joint is not None) == ("cuda" in str(contexts)) for x in runs.call_args_list
    )
    np.testing.assert_array_equal(losses, [called(each).numpy() for each in steps])
    for name, param in looped.graph.params.items():
        np.testing.assert_array_equal(param, called.graph.params[name])


WIDE = 600  # a context's half of a layer is a large transfer


def wide_layers(on, parallel=None):
    x = graphc.Graph().input("x", ("batch", WIDE))
    loss = graphc.mean(nn.dense(graphc.tanh(nn.dense(x, WIDE)), WIDE) ** 2)
    return graphc.compile(loss, updates=optim.SGD(1.0).minimize(loss), on=on, parallel=parallel)


@pytest.mark.parametrize("parallel", ["data", "fully_sharded"])
@pytest.mark.slow
def test_calls_and_loops_with_large_transfers_equal_those_on_one_context(parallel, several):
    shared, alone = wide_layers(several(2), parallel), wide_layers("cpu")
    steps = np.random.default_rng(0).standard_normal((7, 3, WIDE), np.float32)
    losses = [*(shared(x=x) for x in steps[:3]), *shared.loop(x=steps[3:])]
    np.testing.assert_allclose([float(x) for x in losses], alone.loop(x=steps), rtol=1e-5)
    for name, param in shared.graph.params.items():
        np.testing.assert_allclose(param, alone.graph.params[name], atol=1e-5)


def test_a_loop_with_dynamic_sizes_odd_bytes_and_a_bad_index(several):
    g = graphc.Graph()
    x, ids = g.input("x", ("batch", "time"), "int8"), g.input("ids", ("batch",), "int32")
    total = g.param("total", np.zeros(3, "int32"))
    updates = {total: total.at[ids].add(x.sum(1).astype("int32"))}
    step = graphc.compile(
        x + 1, updates=updates, on=several(2), parallel="data", dynamic={"time": 7}
    )
    data = integers(-9, 9, 6, 3, 5, dtype="int8")
    np.testing.assert_array_equal(step.loop(x=data, ids=[2, 0, 1]), data + 1)
    with pytest.raises(graphc.Error, match="out of range"):
        step.loop(x=data, ids=[[0, 1, 2]] * 2 + [[0, 1, 3]] + [[0, 1, 2]] * 3).numpy()
    assert g.params["total"].tolist() == list(data.sum((0, 2))[[1, 2, 0]] + data[:2].sum((0, 2)))
