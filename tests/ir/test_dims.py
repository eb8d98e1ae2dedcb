import numpy as np
import pytest

import graphc
from graphc.ir import dims
from graphc.ir.dims import Dim
from tests.helpers import to_numpy

B, T = Dim.named("batch"), Dim.named("time")


def test_equal_sizes_look_equal():
    assert (B + 1) * (B - 1) == B * B - 1
    assert B * T * 12 // (T * 4) == 3 * B
    assert B - B == 0
    assert B == "batch"
    assert dims.smaller(B, 3) + dims.positive_part(B - 3) == B


def test_sizes_evaluate():
    assert dims.evaluate((B + 3) // 4 * T - B % 5, {"batch": 14, "time": 2}) == 4
    assert dims.names_in(dims.positive_part(B // T - 1)) == {"batch", "time"}


def test_a_size_is_no_number_yet():
    for use in (int, lambda size: size / 2, lambda size: size * 0.5):
        with pytest.raises(graphc.Error, match="size"):
            use(B)


def test_named_sizes_serve_wherever_a_number_does(device):
    g = graphc.Graph()
    x = g.input("x", ("batch", "time", 4))
    batch, time, _ = x.shape
    table = np.arange(9, dtype="float32")
    outputs = [
        x.reshape(batch * time * 2, -1),
        graphc.concat([x[:, 1:] - x[:, :-1], g.ones((batch, 1, 4))], axis=1) + x,
        g.constant(table)[:time] + g.arange(time) / batch,
        x[-1, time - 1] * time,
    ]
    program = graphc.compile(outputs, on=device)
    for b, t in [(2, 3), (1, 1)]:
        data = np.arange(b * t * 4, dtype="float32").reshape(b, t, 4)
        steps = np.concat([np.diff(data, axis=1), np.ones((b, 1, 4))], axis=1)
        expected = [
            data.reshape(-1, 2),
            steps + data,
            table[:t] + np.arange(t) / b,
            data[-1, -1] * t,
        ]
        np.testing.assert_equal(to_numpy(program(x=data)), expected)
    with pytest.raises(graphc.Error, match="index 9 is outside axis 0"):
        program(x=np.zeros((1, 10, 4)))
