import threading
from collections import namedtuple

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.model import plans
from tests.helpers import assert_close, integers, normal, to_numpy


def counter(on):
    g = graphc.Graph()
    count, by = g.param("count", np.zeros(3, "float32")), g.input("by", (3,))
    return g, graphc.compile(count, updates={count: count + by}, on=on)


def test_results_come_in_the_structure_of_the_outputs(device):
    x = graphc.Graph().input("x", (2,))
    pair = namedtuple("pair", "first second")
    outputs = {"same": x, "twice": [x + 1] * 2, "pair": pair(-x, x.graph.constant(3))}
    results = graphc.compile(outputs, on=device)({"x": [1, 2]})
    assert isinstance(results["twice"], list)
    assert int(results["pair"].second) == 3
    np.testing.assert_equal(
        to_numpy(results), {"same": [1, 2], "twice": [[2, 3]] * 2, "pair": [[-1, -2], 3]}
    )


def test_inputs_of_any_layout_and_type(device):
    x = graphc.Graph().input("x", (2, 3))
    program, data = graphc.compile(x * 2, on=device), np.arange(6).reshape(2, 3)

    class Foreign:
        __dlpack__, __dlpack_device__ = data.__dlpack__, data.__dlpack_device__

    for given in (
        *(
            data.tolist(),
            np.asfortranarray(data),
            data.astype(">f8"),
            np.repeat(data, 2, 1)[:, ::2],
        ),
        *(graphc.array(data, on="cpu"), graphc.array(data, on=device, dtype="float32"), Foreign()),
    ):
        np.testing.assert_array_equal(program(x=given), data * 2)


def test_nothing_that_is_held_ever_changes(device):
    g, step = counter(device)
    by, results, held = np.zeros(3, "float32"), [], []
    for n in range(40):
        by[:] = n  # a host input may be reused at once
        held.append(g.params["count"][1:])
        results.append(step(by=by))
    expected = [n * (n - 1) / 2 for n in range(40)]
    assert [float(x[0]) for x in results] == [float(x[0]) for x in held] == expected
    step(by=g.params["count"])
    assert g.params["count"].numpy().tolist() == [40 * 39] * 3


def test_assigning_a_param_copies_it(device):
    g, step = counter(device)
    source = graphc.array([1.0, 2, 3], on=device)
    g.params["count"] = source
    step(by=source)
    assert (source.numpy().tolist(), g.params["count"].numpy().tolist()) == ([1, 2, 3], [2, 4, 6])
    with pytest.raises(graphc.Error, match=r"'count', which is float32\[3\].*shape \(2,\)"):
        g.params["count"] = [1, 2]
    with pytest.raises(graphc.Error, match="did you mean 'count'"):
        g.params["cuont"]


def test_params_follow_the_programs_that_need_them(cuda_device):
    g, there = counter(cuda_device)
    here = graphc.compile([], updates={"count": g["count"] * 10}, on="cpu")
    for _ in range(2):
        there(by=[1, 2, 3])
        here()
    there(by=[0, 0, 0])
    assert g.params["count"].numpy().tolist() == [110, 220, 330]
    assert graphc.compile(g["count"]).contexts == graphc.contexts(cuda_device)


def test_calls_from_several_threads(device):
    g, step = counter(device)
    threads = [
        threading.Thread(target=lambda: [step(by=[1, 1, 1]).numpy() for _ in range(50)])
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert float(g.params["count"][0]) == 200


@pytest.mark.filterwarnings("ignore:.*compiled for the 5th time")
def test_plans_are_cached_and_the_cache_is_bounded(monkeypatch):
    made, make_plan = [], plans.make_plan
    monkeypatch.setattr(
        plans, "make_plan", lambda *a: made.append(a[1].sizes["n"]) or make_plan(*a)
    )
    program = graphc.compile(graphc.sum(graphc.Graph().input("x", ("n",))), on="cpu")
    many = list(range(3, 3 + plans.PLANS_KEPT))
    for n in [1, 2, 1, 2, *many, 1]:
        assert float(program(x=np.ones(n))) == n
    assert made == [1, 2, *many, 1]


def test_an_input_that_is_not_needed_is_ignored_but_may_give_a_size():
    g = graphc.Graph()
    g.input("x", ("batch", 2))
    assert float(graphc.compile(g.ones(()), on="cpu")(x="anything")) == 1
    program = graphc.compile(g.arange("batch"), on="cpu")
    assert program(x=np.zeros((3, 2))).numpy().tolist() == [0, 1, 2]
    with pytest.raises(graphc.Error, match="nothing gives the size 'batch'"):
        program()


def train_small_net(on):
    g = graphc.Graph(seed=3)
    x, label = g.input("x", ("batch", 20)), g.input("label", ("batch",), "int32")
    hidden = nn.dropout(graphc.gelu(nn.layer_norm(nn.dense(x, 48))), 0.2)
    loss = nn.cross_entropy(nn.dense(hidden, 5), label)
    step = graphc.compile(loss, updates=optim.AdamW(0.01, max_grad_norm=0.5).minimize(loss), on=on)
    losses = [step(x=normal(rows, 20), label=integers(0, 5, rows)) for rows in (32, 32, 7) * 4]
    return {"losses": np.array(to_numpy(losses)), **to_numpy(dict(g.params))}


def test_training_agrees_between_devices_and_repeats_to_the_bit(cuda_device):
    first, second, expected = map(train_small_net, (cuda_device, cuda_device, "cpu"))
    np.testing.assert_equal(first, second)
    assert first["losses"][-3] < first["losses"][0]
    for name in expected:
        assert_close(first[name], expected[name], 1e-4, name)


def test_closing(device):
    g, step = counter(device)
    with step:
        result = step(by=[1, 2, 3])
    with pytest.raises(graphc.Error, match="the program is closed"):
        step(by=[1, 2, 3])
    with g:
        held = g.params["count"]
    with pytest.raises(graphc.Error, match="the graph is closed"):
        g.params["count"]
    assert (result.numpy().tolist(), held.numpy().tolist()) == ([0, 0, 0], [1, 2, 3])


def test_a_plan_says_whose_time_it_predicts():
    y = graphc.Graph().input("x", (4,)) + 1
    on_cpu, emulated = (str(graphc.compile(y, on=on).plan()) for on in ("cpu", "emulator"))
    assert "µs in NumPy on the CPU" in on_cpu and "planned for" not in on_cpu
    assert "planned for sm_90a" in emulated and "NumPy" not in emulated


def test_a_repeated_call_still_sees_each_change(device):
    g = graphc.Graph()
    x, y = g.input("x", ("n",)), g.input("y", (3,), "int8")
    program = graphc.compile(x.sum() * g.param("w", 1.0) + y.sum(), on=device)
    ones, few = np.ones(4, "float32"), np.int8([1, 2, 3])
    assert [float(program(x=n * ones, y=few)) for n in (1, 2)] == [10, 14]
    g.params["w"] = 2.0
    assert float(program(x=ones, y=few)) == 14
    assert float(program(x=graphc.array(ones, on=device), y=few)) == 14
    assert float(program(x=np.arange(8, dtype="float32")[::2], y=few[::-1])) == 30
    assert float(program(x=ones.astype("float64"), y=few)) == 14
    assert float(program(x=ones[:3], y=few)) == 12
    with pytest.raises(graphc.Error, match="input 'z'"):
        program(x=ones[:3], z=few)
    program.close()
    with pytest.raises(graphc.Error, match="closed"):
        program(x=ones[:3], y=few)
