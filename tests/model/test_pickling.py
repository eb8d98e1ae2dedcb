import copy
import pickle

import numpy as np
import pytest

import graphc
from graphc import estimators, nn, optim
from graphc.ir import dtypes
from tests.helpers import EXAMPLES, declare, integers, normal, run_python, to_numpy
from tests.ops import examples
from tests.ops.test_elementwise import smooth_examples

FEED = {"x": normal(4, 8), "label": integers(0, 3, 4)}


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.fixture(params=[pickled, copy.deepcopy])
def copied(request):
    return request.param


def training_step(on, **options):
    g = graphc.Graph(seed=3)
    x, label = g.input("x", ("batch", 8)), g.input("label", ("batch",), "int32")
    hidden = nn.dropout(nn.dense(x, 6, init=lambda rng, shape: rng.random(shape)))
    loss = nn.cross_entropy(nn.dense(hidden, 3), label).named("loss")
    return graphc.compile({"loss": loss}, updates=optim.Adam(0.1).minimize(loss), on=on, **options)


def test_arrays_keep_their_type_and_their_place(copied, several):
    contexts = several(2)
    for dtype in dtypes.ALL:
        data = integers(0, 9, 3, 4).astype(dtype)
        split, alone = graphc.array(data, on=contexts, axis=1), graphc.array(data, on=contexts[1])
        for x in (split, alone, alone[1, 2], alone[:0], alone.to(contexts)):
            assert repr(copied(x)) == repr(x)
            np.testing.assert_array_equal(copied(x).numpy(), x.numpy(), strict=True)


def test_copied_params_stay_as_they_were_and_can_be_assigned_back(copied, device):
    step = training_step(device)
    step(FEED)
    before, kept = to_numpy(dict(step.graph.params)), copied(dict(step.graph.params))
    step(FEED)
    step.graph.params.update(kept)
    np.testing.assert_equal(to_numpy(dict(step.graph.params)), before)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_copy_trains_on_as_the_original_does_and_apart_from_it(copied, steps_before, device):
    step = training_step(device)
    for _ in range(steps_before):
        step(FEED)
    twin = copied(step)
    assert twin.contexts == step.contexts and twin.graph is not step.graph
    ours, theirs = ([float(each(FEED)["loss"]) for _ in range(3)] for each in (step, twin))
    assert ours == theirs and len({*ours}) == 3


def test_a_program_keeps_its_options_and_its_pins(copied):
    g = graphc.Graph()
    with g.context("far"):
        y = g.input("x", (2,)) * 2
    pinned = graphc.compile(y, on=["cpu", {"far": "cpu#1"}])
    for program, sizes in ((pinned, {}), (training_step("cpu/2", parallel="data"), {"batch": 4})):
        assert str(copied(program).plan(**sizes)) == str(program.plan(**sizes))


def test_a_copied_graph_can_be_built_on_saved_and_restored(copied, tmp_path):
    step = training_step("cpu")
    step.graph.save(first := tmp_path / "first.safetensors")
    loss = float(step(FEED)["loss"])
    g = copied(step.graph)
    for name, graph in (("ours", step.graph), ("theirs", g)):
        graph.save(tmp_path / name)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    g.restore(first)
    more = g["loss"] + g.param("more", np.float32(0))
    assert float(graphc.compile(more, updates=optim.SGD(1).minimize(more))(FEED)) == loss
    assert float(g.params["more"]) == -1 and "more" not in step.graph.params


def test_every_op_survives(copied):
    for example in examples.EXAMPLES + smooth_examples():
        inputs, _ = declare(*example.arrays)
        program = graphc.compile(example.ours(*inputs), on="cpu")
        assert str(copied(program)._signature.computation) == str(program._signature.computation), (
            example.op
        )


def test_scans_and_model_files_survive(copied):
    g = graphc.load(EXAMPLES / "mnist.yaml")
    assert copied(g).train_options.keys() == g.train_options.keys()
    outputs, _ = nn.lstm(graphc.Graph().input("x", ("batch", "time", 3)), 4)
    twin, x = copied(outputs), normal(2, 5, 3)
    ours, theirs = (graphc.compile(graphc.grad(y.sum(), [y.graph["x"]])) for y in (outputs, twin))
    np.testing.assert_array_equal(ours(x=x), theirs(x=x))


def test_depth_is_no_limit(copied):
    h = x = graphc.Graph().input("x", ())
    for _ in range(2000):
        h = h * x
    assert len(copied(h).graph.dag) == len(x.graph.dag) > 2000


def test_estimators_predict_alike_and_go_on_learning_alike(copied, device):
    rows, sequences = normal(16, 6) > 0, normal(5, 7, 2)
    net = estimators.DeepBeliefNet([6, 4], on=device)
    net.fit(rows, batch=16)
    twin = copied(net)
    assert twin.fit(rows, batch=16) == net.fit(rows, batch=16)
    echo = estimators.EchoStateNetwork(2, 8, 1, ridge=0.1, on=device)
    echo.fit(sequences, sequences[..., :1])
    np.testing.assert_array_equal(copied(echo).predict(sequences), echo.predict(sequences))


def test_another_process_finds_users_ops_by_name(tmp_path):
    (tmp_path / "own_ops.py").write_text(
        "from graphc import custom\n"
        "@custom.elementwise('x * x * x', gradient=lambda grad, out, x: 3 * x * x * grad)\n"
        "def cubed(x):\n"
        "    return x ** 3\n"
    )
    start = "import pickle, sys, graphc; sys.path.append(sys.argv[1]); file = sys.argv[1] + '/y'\n"
    writing = """import own_ops
y = graphc.tanh(own_ops.cubed(graphc.Graph().input("x", ())) - 8)
with open(file, "wb") as opened: pickle.dump(y, opened)"""
    reading = """y = pickle.load(open(file, "rb"))
print(*graphc.compile(graphc.grad(y, [y.graph["x"]]), on="cpu")(x=2))"""
    done = [run_python(tmp_path, script=start + script) for script in (writing, reading)]
    assert done[1].stdout == "12.0\n", [each.stderr for each in done]


def test_what_was_on_a_device_that_is_absent_goes_to_cpu():
    stored = pickle.dumps(graphc.array([1, 2], on="emulator#7")).replace(
        b"emulator#7", b"cuda:99999"
    )
    with pytest.warns(UserWarning, match="pickled on cuda:99999 goes to cpu"):
        assert repr(pickle.loads(stored)) == "Array([1, 2], int64[2] on cpu)"


def test_a_closed_graph_is_refused():
    with graphc.Graph() as g:
        g.param("w", 1.0)
    with pytest.raises(graphc.Error, match="closed"):
        pickle.dumps(g)
