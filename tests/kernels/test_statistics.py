"""A norm's sums in one pass over memory."""

import numpy as np
import pytest

import graphc
from graphc import nn
from tests.helpers import assert_close, evaluate, normal, plan_of

SHAPE = 24, 16, 16, 16
NORMS = {"batch": nn.batch_norm, "group": lambda x: nn.group_norm(x, 4)}


def with_gradient(norm):
    def apply(x, weights):
        y = graphc.relu(NORMS[norm](x.transpose(0, 3, 1, 2))).transpose(0, 2, 3, 1)
        return [y, *graphc.grad((y * weights).sum(), [x])]

    return apply


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_and_its_gradient_each_sum_in_one_pass(norm):
    def apply(x, weights):
        return with_gradient(norm)(nn.conv2d(x, 64, 1, bias=False).transpose(0, 2, 3, 1), weights)

    x, weights = np.zeros((32, 16, 56, 56), "float32"), np.zeros((32, 56, 56, 64), "float32")
    plan = plan_of(apply, x, weights, training=True)
    groups = (body.fusion.group for kernel in plan.kernels for body in kernel.bodies)
    assert sum(x.elements == weights.size and x.reduce_shape is not None for x in groups) == 2


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("mean", "outlier"), [(0, 0), (1000, 0), (0, 1e4)])
def test_nothing_cancels_beside_a_large_mean_or_an_outlier(mean, outlier, norm, device):
    x = normal(*SHAPE) + np.float32(mean)
    x[0, 0, 0] += outlier  # the first of the samples
    axes, shape = ((0, 1, 2), SHAPE) if norm == "batch" else ((1, 2, 4), (*SHAPE[:3], 4, 4))
    wide = x.astype("float64").reshape(shape)
    variance = wide.var(axes, keepdims=True)
    expected = ((wide - wide.mean(axes, keepdims=True)) / np.sqrt(variance + 1e-5)).reshape(SHAPE)

    def apply(x):
        return NORMS[norm](x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

    actual = evaluate(apply, x, on=device, training=True)
    # The mean itself is a float32, whose rounding shifts the results. Their spread it leaves alone.
    assert_close(
        actual.reshape(shape).std(axes, "float64"), expected.reshape(shape).std(axes), 1e-6
    )
    assert_close(actual, expected, 1e-6 + mean * np.finfo("float32").eps)


@pytest.mark.parametrize("norm", NORMS)
def test_the_gradient_is_that_of_separate_sums(norm, device, monkeypatch):
    arrays = normal(2, *SHAPE) + np.float32(3)
    actual = evaluate(with_gradient(norm), *arrays, on=device, training=True)
    monkeypatch.setattr("graphc.kernels.reduce.statistics.LEAST_ELEMENTS", np.inf)
    expected = evaluate(with_gradient(norm), *arrays.astype("float64"), training=True)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)
