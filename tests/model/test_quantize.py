"""`Graph.quantize`: packed weights in memory, in files, and under every transform."""

import pickle

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, normal

X = normal(5, 100)


def model(dtype="float32", seed=0):
    g = graphc.Graph(seed)
    hidden = nn.dense(g.input("x", ("batch", 100), dtype), 130, activation="tanh", name="first")
    table = g.param("table", shape=(70, 130), init="glorot_uniform", dtype=dtype)
    g.outputs["y"] = nn.dense(hidden @ table.T + table[3, :70], 1, name="tiny")
    return g, g.outputs["y"]


def float_twin(g, dtype="float32"):
    """The same model with plain params, which hold the weights that the packed ones stand for."""
    twin, y = model(dtype)
    for name in twin.params:
        twin.params[name] = g[name].eval()
    return y


@pytest.mark.parametrize(("bits", "error"), [(8, 7e-3), (4, 0.1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_weights_stay_close_and_take_little_room(bits, error, dtype):
    g = graphc.Graph()
    w = g.param("w", weights := normal(256, 72, dtype=dtype))
    g.input("x", (1, 256), dtype) @ w
    assert g.quantize(bits) == ["w"] and list(g.params) == ["w.codes", "w.scales"]
    assert sum(x.nbytes for x in g.params.values()) * 8 == weights.size * (bits + 0.25)
    assert_close(w.eval().numpy(), weights, error)


@pytest.mark.parametrize("precision", [None, "bfloat16", "fma"])
def test_results_are_those_of_the_rounded_weights(precision, device):
    g, y = model()
    assert g.quantize(4) == ["first.weight", "table"]
    program = graphc.compile(y, on=device, precision=precision)
    expected = graphc.compile(float_twin(g), on="cpu", precision=precision)(x=X).numpy()
    assert_close(program(x=X).numpy(), expected, 1e-2 if precision == "bfloat16" else None)
    assert not program.plan(batch=5).transformed or precision == "bfloat16"
    assert ("from int4" in str(program.plan(batch=5))) == (precision != "fma")


def test_gradients_pass_through_and_the_rest_trains(device):
    g, y = model()
    g.quantize(8)
    twin = float_twin(g)
    actual, expected = (
        graphc.compile(graphc.grad((each**2).sum(), [each.graph.inputs["x"]])[0], on=on)(
            x=X
        ).numpy()
        for each, on in ((y, device), (twin, "cpu"))
    )
    assert_close(actual, expected)
    loss, codes = (y**2).mean(), g.params["table.codes"].numpy()
    losses = graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=device).loop(9, x=X)
    assert losses[-1] < losses[0] / 2 and (g.params["table.codes"].numpy() == codes).all()


@pytest.mark.parametrize(
    "options", [{"dynamic": {"batch": 300}}, {"parallel": "data", "on": "emulator/2"}], ids=str
)
def test_with_dynamic_sizes_and_shards(options):
    g, y = model()
    g.quantize(4)
    actual = graphc.compile(y, **{"on": "emulator"} | options)(x=X).numpy()
    assert_close(actual, float_twin(g).eval(x=X).numpy())


def test_in_a_loop_the_weights_stay_packed(device):
    g = graphc.Graph()
    x = g.input("x", (2, 128), "bfloat16")

    def layer(h):
        return nn.dense(h, 128, activation="tanh", name="cell")

    looped = graphc.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, layer(s[1])), (0, x))[1]
    g.quantize(8)
    program, feed = graphc.compile(looped, on=device), {"x": normal(2, 128, dtype="bfloat16")}
    assert_close(program(feed).numpy(), layer(layer(layer(x))).eval(**feed).numpy())
    assert "from int8" in str(program.plan()) and program.plan().peak_bytes < 128 * 128 * 2


def test_checkpoints_model_files_and_pickles_hold_the_packed_form(tmp_path):
    g, y = model()
    g.quantize(4)
    expected = y.eval(x=X).numpy()
    graphc.save_model(g, tmp_path / "model.yaml")
    assert (tmp_path / "model.safetensors").stat().st_size < 20_000
    other, _ = model(seed=1)
    other.quantize(4)
    other.restore(tmp_path / "model.safetensors")
    for each in (other, graphc.load(tmp_path / "model.yaml"), pickle.loads(pickle.dumps(g))):
        np.testing.assert_array_equal(each.outputs["y"].eval(x=X).numpy(), expected)
    other, _ = model()
    other.quantize(8)
    with pytest.raises(graphc.Error, match=r"first\.weight\.codes"):
        other.restore(tmp_path / "model.safetensors")


def test_refusals_change_nothing():
    g, y = model()
    program, names = graphc.compile(y, on="cpu"), list(g.params)
    g.params["table"] = np.full((70, 130), np.inf)
    for options, message in [
        ({"bits": 3}, "bits must be 4 or 8"),
        ({"group_size": 48}, "group_size must be"),
        ({"params": "*.bias"}, "'first.bias' is not the weight of a dense layer"),
        ({}, "'table' has NaNs or infinities"),
    ]:
        with pytest.raises(graphc.Error, match=message):
            g.quantize(**options)
    assert list(g.params) == names and program(x=X).shape == (5, 1)
    g.quantize(params="first.weight")
    with pytest.raises(graphc.Error, match="quantized since this program was compiled"):
        program(x=X)
    with pytest.raises(graphc.Error, match="only params can be updated"):
        graphc.compile(y, updates={g["first.weight"]: 0.0})


def test_a_model_from_pytorch():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(100, 64), torch.nn.ReLU(), torch.nn.Linear(64, 40))
    g = graphc.from_torch(module, (torch.tensor(X),))
    assert g.quantize(8) == ["0.weight", "2.weight"]
    program = graphc.compile(list(g.outputs.values()), on="cpu")
    assert_close(program(input=X)[0].numpy(), module(torch.tensor(X)).detach().numpy(), 2e-2)
    assert str(program.plan()).count("from int8") == 2
