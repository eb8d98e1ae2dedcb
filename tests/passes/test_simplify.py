import numpy as np
import pytest

import graphc
from graphc.ir.dag import Computation
from graphc.passes.simplify import simplify


def ops_left(function):
    x = graphc.Graph().input("x", (4, 6))
    result = simplify(Computation(x.graph.dag, (function(x).node,)))
    return [result.dag[node].op.name for node in result.live_nodes()][1:]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: [graphc.exp(x), -x][1], ["negative"]),
        (lambda x: graphc.exp(x) + graphc.exp(x), ["exp", "add"]),
        (lambda x: x + graphc.exp(x.graph.ones((4, 6)) * 2), ["full", "add"]),
        (lambda x: x + graphc.sum(x.graph.constant(np.eye(3), "float32")), ["full", "add"]),
        (lambda x: (x.T.T.reshape(24).reshape(4, 6) * 1 / 1 - 0) ** 1, []),
        (lambda x: x[1:][::-1][1:], ["narrow"]),
        (lambda x: x**2 / 4, ["square", "full", "multiply"]),
        (lambda x: x / 3, ["full", "divide"]),
        (lambda x: x.astype("float64").astype("float32"), []),
        (lambda x: x.astype("float16").astype("float32"), ["astype", "astype"]),
        (lambda x: x * 0 + 0, ["full", "multiply", "add"]),
    ],
)
def test_what_is_left(function, expected):
    assert ops_left(function) == expected


def test_constants_that_compare_equal_are_not_confused():
    x = graphc.Graph().input("x", ())
    results = graphc.compile([graphc.copysign(x, 0.0), graphc.copysign(x, -0.0)], on="cpu")(x=1)
    assert [float(result) for result in results] == [1, -1]
