"""Bad input names its cause, its node and the user's line."""

import inspect

import numpy as np
import pytest

import graphc
from graphc import nn, optim


@pytest.fixture
def g():
    g = graphc.Graph()
    g.input("image", ("batch", 4))
    g.input("digit", ("batch",), "int8")
    g.param("w", shape=(5, 3))
    return g


def test_the_form_of_an_error(g):
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(graphc.Error) as caught:
        g["image"] @ g["w"]
    assert str(caught.value).splitlines() == [
        f"{__file__}:{line}: matmul: inner sizes differ",
        "  image  float32[batch, 4]",
        "  w      float32[5, 3]",
    ]


def both(g):
    return graphc.compile(g["image"][:, 0] + g["digit"], on="cpu")


ROWS = np.zeros((2, 4))
MISTAKES = {
    "shapes do not broadcast: 3 against 4": lambda g: g["w"][0] + g["image"],
    "not defined for float32": lambda g: g["w"] & g["w"],
    "axis 2 does not exist": lambda g: graphc.sum(g["w"], axis=2),
    "15 elements do not fill": lambda g: g["w"].reshape(4, 4),
    "shapes differ outside axis 0": lambda g: graphc.concat([g["w"], g["image"]]),
    "indices must be integers": lambda g: g["w"][g["image"]],
    "different graphs": lambda g: g["w"] + graphc.Graph().zeros(3),
    "needs a value of a graph": lambda g: graphc.exp(np.ones(3)),
    "expected real numbers": lambda g: g["w"] + "one",
    "did you mean 'float32'": lambda g: g.input("x", (1,), "flaot32"),
    "did you mean 'relu'": lambda g: nn.dense(g["image"], 2, activation="rellu"),
    "did you mean 'he_normal'": lambda g: g.param("v", shape=2, init="he_norml"),
    "the name 'w' is taken": lambda g: g.input("w", ()),
    "sizes must be numbers": lambda g: g.param("v", shape=("batch",)),
    "'d.weight' is already": lambda g: nn.dense(nn.dense(g["image"], 2, name="d"), 2, name="d"),
    "the target has shape": lambda g: nn.mse_loss(g["image"][:, :1], g["image"][:, 0]),
    "no trainable param": lambda g: optim.SGD().minimize(graphc.sum(g["image"])),
    "only params can be updated": lambda g: graphc.compile([], updates={g["image"]: g["image"]}),
    "but its update is float32\\[3, 5\\]": lambda g: graphc.compile([], updates={g["w"]: g["w"].T}),
    "an output must be a value": lambda g: graphc.compile([g["w"], 3]),
    "input 'digit' .* it is missing": lambda g: both(g)(image=ROWS),
    "unknown input 'imgae'; did you mean 'image'": lambda g: both(g)(imgae=ROWS, digit=[0, 0]),
    "got shape \\(3,\\), and batch is 2 in 'image'": lambda g: both(g)(image=ROWS, digit=[0, 0, 0]),
    "input 'image' .* got shape \\(4,\\)": lambda g: both(g)(image=ROWS[0], digit=[0]),
    "0.5 at \\[1\\] cannot be held in int8": lambda g: both(g)(image=ROWS, digit=[1, 0.5]),
    "200 at \\[0\\] cannot be held in int8": lambda g: both(g)(image=ROWS, digit=[200, 0]),
    "pass the inputs by name": lambda g: both(g)(ROWS),
    "nothing gives the size 'batch'": lambda g: both(g).plan(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(g, message):
    with pytest.raises(graphc.Error, match=rf"^\S*test_errors.py:\d+: .*{message}"):
        MISTAKES[message](g)


def test_a_value_is_not_data(g):
    for use in (bool, float, np.asarray):
        with pytest.raises(graphc.Error, match=r"Value\(w: float32\[5, 3\]\)"):
            use(g["w"])
