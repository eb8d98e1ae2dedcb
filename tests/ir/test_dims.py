import copy
import operator
import pickle
import random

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


def test_nested_formulas_collapse():
    assert ((B - 1) // 2 + 1 - 1) // 2 + 1 == (B + 3) // 4
    assert dims.positive_part(dims.positive_part(B - 1) - 2) == dims.positive_part(B - 3)
    assert dims.positive_part((B - 1) // 8 + 1) == (B + 7) // 8
    assert (4 * B + 4 * T) // (B + T) == 4


@pytest.mark.parametrize("seed", range(4))
def test_random_formulas_keep_their_values_and_stay_short(seed):
    rng = random.Random(seed)
    cases = [{"batch": b, "time": t} for b in (0, 1, 2, 7) for t in (0, 1, 30)]
    functions = [
        *[(f, f) for f in (operator.add, operator.sub, operator.mul)],
        *[(f, f) for f in (operator.floordiv, operator.floordiv, operator.mod)],
        (dims.smaller, min),
        (lambda a, b: dims.positive_part(a - b), lambda a, b: max(a - b, 0)),
        (lambda a, b: dims.is_positive(a - b), lambda a, b: int(a > b)),
    ]
    for _ in range(60):
        made = [(x, [dims.evaluate(x, each) for each in cases]) for x in (B, T, 1, 2, 3, 8, -2)]
        for _ in range(12):
            (ours, exact), (a, xs) = rng.choice(functions), rng.choice(made[:2] + made[-2:])
            b, ys = rng.choice(made)
            if all(ys) or ours not in (operator.floordiv, operator.mod):
                made.append((size := ours(a, b), values := list(map(exact, xs, ys))))
                assert [dims.evaluate(size, each) for each in cases] == values, size
                assert len(str(size)) < 10_000


def test_formulas_nest_to_any_depth():
    size, number = B, 1000
    for _ in range(1500):
        size, number = (3 * size + T) // 3, (3 * number + 5) // 3
    assert len(str(size)) < 200
    assert dims.evaluate(size, {"batch": 1000, "time": 5}) == number
    assert dims.names_in(size) == {"batch", "time"}


def test_a_deep_formula_can_be_copied():
    size = B
    for _ in range(300):
        size = 3 * size // 2
    for twin in (pickle.loads(pickle.dumps(size)), copy.deepcopy(size)):
        assert dims.evaluate(twin, {"batch": 1}) == 1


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
