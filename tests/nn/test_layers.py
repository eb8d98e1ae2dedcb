import operator

import numpy as np
import pytest

import graphc
from graphc import nn


def test_layers_are_numbered_and_equal_names_share_params():
    x = graphc.Graph().input("x", ("batch", 6))
    nn.dense(nn.dense(nn.layer_norm(nn.dense(x, 6, name="tied")), 6, name="tied"), 2, bias=False)
    assert {name: array.shape for name, array in x.graph.params.items()} == {
        "tied.weight": (6, 6),
        "tied.bias": (6,),
        "layer_norm_0.weight": (6,),
        "layer_norm_0.bias": (6,),
        "dense_0.weight": (6, 2),
    }


@pytest.mark.parametrize(
    ("init", "mean", "variance"),
    [
        ("lecun_normal", 0, 1 / 400),
        ("lecun_uniform", 0, 1 / 400),
        ("he_normal", 0, 2 / 400),
        ("glorot_uniform", 0, 2 / 500),
        ({"op": "normal", "mean": 3, "std": 0.5}, 3, 0.25),
        ({"op": "uniform", "low": -1}, 0, 1 / 3),
        (lambda rng, shape: rng.integers(0, 2, shape), 0.5, 0.25),
        (0.5, 0.5, 0),
    ],
)
def test_initializers(init, mean, variance):
    g = graphc.Graph()
    g.param("w", shape=(400, 100), init=init)
    w = g.params["w"].numpy()
    assert w.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert w.var() == pytest.approx(variance, rel=0.03)


def test_initial_values_depend_on_the_seed_and_the_name_alone():
    def weights(seed, *names):
        g = graphc.Graph(seed)
        for name in names:
            g.param(name, shape=4, init="normal")
        return g.params[names[-1]].numpy()

    np.testing.assert_array_equal(weights(0, "a"), weights(0, "b", "a"))
    assert len({weights(*case).tobytes() for case in [(0, "a"), (1, "a"), (0, "b")]}) == 3


def test_a_layers_name_finds_its_result():
    g = graphc.Graph()
    x = g.input("x", (2, 3, 4))
    first, numbered = nn.dense(x, 3, name="fc", activation="relu"), nn.layer_norm(x)
    (outputs, _), dropped = nn.lstm(x, 2, name="memory"), nn.dropout(x, name="drop")
    found = [g[name] for name in ("fc", "layer_norm_0", "memory", "drop")]
    assert all(map(operator.is_, found, (first, numbered, outputs, dropped))) and "fc" in g
    with pytest.raises(graphc.Error, match="did you mean 'memory'"):
        g["memori"]


def test_layers_that_share_a_name_leave_it_to_a_value():
    x = graphc.Graph().input("x", (2, 2))
    twice = nn.dense(nn.dense(x, 2, name="fc"), 2, name="fc")
    with pytest.raises(graphc.Error, match=r"2 layers share the name 'fc'.*\.named"):
        x.graph["fc"]
    assert (-twice).named("fc") is x.graph["fc"]


@pytest.mark.parametrize(
    ("key", "layer"),
    [
        ("units", lambda x: nn.dense(x, -2)),
        ("dropout", lambda x: nn.gru(x, 2, num_layers=2, dropout=-2)),
        ("dropout_p", lambda x: nn.attention(*[x[None]] * 3, dropout_p=-2)),
        ("hidden", lambda x: graphc.estimators.RBM(2, -2)),
        ("outputs", lambda x: graphc.estimators.EchoStateNetwork(2, 2, -2)),
    ],
)
def test_a_bad_number_is_reported_under_its_own_name(key, layer):
    with pytest.raises(graphc.Error, match=f": {key} must be .*, not -2"):
        layer(graphc.Graph().input("x", (2, 3, 4)))
