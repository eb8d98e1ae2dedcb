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
