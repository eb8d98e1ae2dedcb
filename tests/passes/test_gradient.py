import pytest

import graphc
from tests.helpers import declare, evaluate, normal


def test_a_gradient_can_be_differentiated_again(device):
    def derivatives(x):
        results = [x**4]
        for _ in range(5):
            results += graphc.grad(results[-1], [x])
        return results

    assert evaluate(derivatives, 2.0, on=device) == [16, 32, 48, 48, 24, 0]


def test_stopped_unconnected_and_intermediate_values():
    def gradients(x, unused):
        y = x * 3
        return graphc.grad(y * graphc.stop_gradient(x), [x, unused, y])

    with pytest.warns(UserWarning, match="does not depend on"):
        assert evaluate(gradients, 2.0, 1.0) == [6, 0, 2]


def test_ties_share_the_gradient():
    (slopes,) = evaluate(lambda x: graphc.grad(graphc.max(x), [x]), [3.0, 1.0, 3.0])
    assert slopes.tolist() == [0.5, 0, 0.5]


def test_what_has_no_gradient():
    (x, n), _ = declare(normal(3), 1)
    with pytest.raises(graphc.Error, match="must be a single float"):
        graphc.grad(x, [x])
    with pytest.raises(graphc.Error, match="x1 is int64"):
        graphc.grad(graphc.sum(x * n), [n])
    with pytest.raises(graphc.Error, match="list of values"):
        graphc.grad(graphc.sum(x), x)
