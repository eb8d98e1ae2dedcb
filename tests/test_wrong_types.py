"""An argument of the wrong Python type works, or raises `graphc.Error`."""

import contextlib
import inspect
import os

import networkx as nx
import numpy as np
import pytest

import graphc
from graphc import collectives, estimators, nn, optim, testing
from graphc.ops.vocabulary import VOCABULARY
from tests.helpers import EXAMPLES

SURROGATE = "a\udc80"  # as `os.listdir` gives a name that is not UTF-8
WRONG = [os, None, {"a": 1}, SURROGATE, b"x", 1.5, 3, [None]]
X = np.ones((2, 2), "float32")


def try_each_argument(make_call):
    """`make_call` gives a fresh function, and arguments that it takes."""
    for name, parameter in inspect.signature(make_call()[0]).parameters.items():
        for wrong in WRONG if parameter.kind is not parameter.VAR_KEYWORD else ():
            function, arguments = make_call()
            call = inspect.signature(function).bind_partial()
            is_many = parameter.kind is parameter.VAR_POSITIONAL
            call.arguments.update(arguments | {name: (wrong,) if is_many else wrong})
            with contextlib.suppress(graphc.Error):
                function(*call.args, **call.kwargs)


def model():
    g = graphc.Graph()
    x, w = g.input("x", X.shape), g.param("w", X)
    return g, x, (x @ w).sum()


def program():
    return graphc.compile(model()[2], on="cpu")


CALLS = {
    "Graph": lambda g, x, y: (graphc.Graph, {}),
    "g[]": lambda g, x, y: (g.__getitem__, {}),
    "in g": lambda g, x, y: (g.__contains__, {}),
    "context": lambda g, x, y: (g.context, {}),
    "named": lambda g, x, y: (y.named, {}),
    "params[]": lambda g, x, y: (g.params.__setitem__, {"name": "w", "value": X}),
    "update": lambda g, x, y: (g.params.update, {}),
    "load": lambda g, x, y: (graphc.load, {"path": EXAMPLES / "mnist.yaml"}),
    "from_networkx": lambda g, x, y: (graphc.from_networkx, {"declared": nx.DiGraph()}),
    "compile": lambda g, x, y: (graphc.compile, {"outputs": y, "on": "cpu"}),
    "call": lambda g, x, y: (program().__call__, {}),
    "loop": lambda g, x, y: (program().loop, {}),
    "array": lambda g, x, y: (graphc.array, {"data": X, "on": "cpu"}),
    "array[]": lambda g, x, y: (graphc.array(X, on="cpu").__getitem__, {}),
    "reshape": lambda g, x, y: (graphc.array(X, on="cpu").reshape, {}),
    "from_shards": lambda g, x, y: (graphc.Array.from_shards, {"shards": []}),
    "scatter": lambda g, x, y: (collectives.scatter, {"data": X, "contexts": "cpu/2"}),
    "draw": lambda g, x, y: (graphc.draw(program()).save, {}),
    "snapshot": lambda g, x, y: (
        testing.assert_snapshot,
        {"program": program(), "path": "plan", "update": True},
    ),
    "load_data": lambda g, x, y: (graphc.load_data, {"graph": g, "data": {"x": X}}),
    "train": lambda g, x, y: (
        graphc.train,
        {"graph": g, "data": {"x": X}, "minimize": y, "optimizer": optim.SGD(), "epochs": 1},
    ),
    "vmap": lambda g, x, y: (
        lambda function, in_axes, out_axes, x: graphc.vmap(function, in_axes, out_axes)(x),
        {"function": graphc.tanh, "in_axes": 0, "out_axes": 0, "x": x},
    ),
    "jvp": lambda g, x, y: (graphc.jvp, {"outputs": [y], "values": [x], "tangents": [X]}),
    "Adam": lambda g, x, y: (optim.Adam, {}),
    "Muon": lambda g, x, y: (optim.Muon, {}),
    "ema_weights": lambda g, x, y: (lambda graph: optim.ema_weights(graph).__enter__(), {}),
    "join": lambda g, x, y: (optim.join_schedules, {"schedules": [abs], "boundaries": []}),
    "piecewise": lambda g, x, y: (
        optim.piecewise_constant_schedule,
        {"init_value": 1, "boundaries_and_scales": {}},
    ),
    "save": lambda g, x, y: (lambda params: g.save("weights", params=params), {}),
    "restore": lambda g, x, y: (g.restore, {"path": {"w": X}}),
    "minimize": lambda g, x, y: (optim.SGD().minimize, {"loss": y}),
    "apply_gradients": lambda g, x, y: (optim.SGD().apply_gradients, {}),
    "clip": lambda g, x, y: (optim.clip_grad_value, {"gradients": [x], "clip_value": 1}),
    "RBM": lambda g, x, y: (estimators.RBM, {"visible": 2, "hidden": 2}),
    "DeepBeliefNet": lambda g, x, y: (estimators.DeepBeliefNet, {"layers": [2, 2]}),
    "Ridge": lambda g, x, y: (estimators.Ridge, {"features": x, "targets": x}),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_argument_of_a_public_function(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try_each_argument(lambda: CALLS[call](*model()))


def test_every_argument_of_every_op():
    def call_of(op):
        g, function = graphc.Graph(), VOCABULARY[op]
        is_sequential = "1d" in op or op in ("rnn", "gru", "lstm", "reservoir")
        is_image = "2d" in op or op in ("attention", "interpolate")
        x = g.input("x", (2,) * (5 if "3d" in op else 4 if is_image else 2 + is_sequential))
        usual = {"graph": g, "self": g, "arrays": [x, x], "name": "y", "shape": x.shape}
        usual |= dict.fromkeys(["ids", "indices", "labels"], g.input("i", (2,), "int32"))
        return function, {
            name: usual.get(name, x if each.annotation in ("Value", "Any") else 2)
            for name, each in inspect.signature(function).parameters.items()
            if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        }

    modules = (graphc, nn, graphc.random)
    public = [op for op in VOCABULARY if any(op in module.__all__ for module in modules)]
    assert len(public) > 100
    for op in [*public, "input", "param", "constant"]:
        try_each_argument(lambda op=op: call_of(op))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x, y: graphc.load(os), "path of a model file or an ONNX file, not module"),
        (lambda g, x, y: nn.mse_loss(X, x), "prediction must be Value, not ndarray"),
        (lambda g, x, y: nn.dense(x, 2, bias=X), "bias must be bool, not ndarray"),
        (
            lambda g, x, y: optim.SGD().apply_gradients({g["w"]: X}),
            r"gradients must be Mapping\[Value, Value\], not dict of ndarray",
        ),
        (lambda g, x, y: nn.dense(x, 2, name=SURROGATE), "lone surrogate"),
        (lambda g, x, y: graphc.random.uniform(g, 2).named(SURROGATE), "lone surrogate"),
    ],
)
def test_the_error_names_the_argument(mistake, message):
    with pytest.raises(graphc.Error, match=message):
        mistake(*model())


def test_a_users_own_exception_stays_theirs():
    def activation(_):
        raise TypeError("mine")

    with pytest.raises(TypeError, match="mine"):
        nn.dense(model()[1], 2, activation=activation)


def lookup_with_odd_names(device):
    g = graphc.Graph()
    with g.context(SURROGATE):
        y = g.arange(3)[g.input(SURROGATE, (), "int32")].named(SURROGATE * 2)
    return graphc.compile({SURROGATE: y}, on=device)


def test_a_name_that_is_never_saved_may_be_any_string(device):
    assert lookup_with_odd_names(device)({SURROGATE: 2})[SURROGATE] == 2


def test_a_name_that_is_drawn_may_be_any_string():
    assert "udc80" in graphc.draw(lookup_with_odd_names("cpu")).svg
