"""Every op, with a named size that turns out to be 0."""

import numpy as np
import pytest

import graphc
from graphc import nn
from tests.helpers import to_numpy
from tests.ops.examples import EXAMPLES
from tests.ops.test_conformance import as_list


def results(example, extent, size, arrays):
    """And the gradients, with `size` in place of every axis of that `extent`."""
    g = graphc.Graph()
    inputs = [
        g.input(f"x{n}", [size if each == extent else each for each in np.shape(x)], empty.dtype)
        for n, (x, empty) in enumerate(zip(example.arrays, arrays, strict=True))
    ]
    values = as_list(example.ours(*inputs))
    losses = [graphc.sum(x) for x in values if x.dtype == "float64"]
    floats = [x for x in inputs if x.dtype == "float64"]
    program = graphc.compile(
        values + (graphc.grad(sum(losses), floats) if losses else []), on="cpu"
    )
    feed = {f"x{n}": x for n, x in enumerate(arrays) if f"x{n}" in program.input_names}
    return lambda: to_numpy(program(feed))


@pytest.mark.filterwarnings("ignore:the loss does not depend")
@pytest.mark.parametrize("op", sorted({example.op for example in EXAMPLES}))
def test_a_named_size_of_zero_acts_like_the_number(op):
    for example in (each for each in EXAMPLES if each.op == op):
        for extent in {size for x in example.arrays for size in np.shape(x)} - {1}:
            cuts = [[slice(0 if n == extent else n) for n in np.shape(x)] for x in example.arrays]
            arrays = [np.asarray(x)[*cut] for x, cut in zip(example.arrays, cuts, strict=True)]
            try:
                expected = results(example, extent, 0, arrays)()
                named = results(example, extent, "n", arrays)
            except graphc.Error:
                continue  # as an empty maximum is, or a named number of channels
            np.testing.assert_equal(named(), expected, f"with its {extent} as 0")


def test_empty_axes(device):
    g = graphc.Graph()
    x, y = g.input("x", (2, "n")), g.input("y", (2, "m"))
    joined = graphc.concat([x, y], 1)
    empties = [
        graphc.roll(x, 1, 1),
        graphc.roll(x, -3),
        graphc.softmax(x),
        graphc.log_softmax(x),
        graphc.pad(x, [(0, 0), (0, 0)], "wrap"),
        joined.reshape(-1, joined.shape[1]),
        graphc.grad(graphc.sum(graphc.logsumexp(x, 1)), [x])[0],
    ]
    program = graphc.compile([empties, graphc.logsumexp(x, 1), nn.cross_entropy(x, x)], on=device)
    found = to_numpy(program(x=np.zeros((2, 0)), y=np.zeros((2, 0))))
    np.testing.assert_equal(found, [np.zeros((len(empties), 2, 0)), [-np.inf] * 2, -0.0])
