"""Losses with ignored targets and class weights, and the Huber loss, against PyTorch's."""

import itertools

import numpy as np
import pytest

import graphc
from graphc import nn
from tests.helpers import assert_close, evaluate, normal, to_numpy

LOGITS, WEIGHT = normal(7, 4, dtype="float64"), np.array([0.5, 2, 0, 1.25])
LABELS = np.array([-100, 3, 0, -100, -100, 2, 1])


def with_gradient(loss):
    return lambda x, *rest: [(y := loss(x, *rest)), *graphc.grad(graphc.sum(y), [x])]


def in_pytorch(name, *arrays, **options):
    torch = pytest.importorskip("torch")
    x, target = map(torch.tensor, arrays)
    options = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    y = getattr(torch.nn.functional, name)(x.requires_grad_(), target, **options)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (LABELS, {"ignore_index": -100}),
        (LABELS, {"ignore_index": -100, "weight": WEIGHT}),
        (LABELS % 4, {"ignore_index": 3, "weight": WEIGHT}),
        (LABELS % 4, {"weight": WEIGHT}),
        (np.random.default_rng(0).dirichlet(np.ones(4), 7), {"weight": WEIGHT}),
    ],
)
def test_cross_entropy(target, options):
    for reduction, smoothing in itertools.product(["mean", "sum", "none"], [0, 0.2]):
        each = options | {"reduction": reduction, "label_smoothing": smoothing}
        loss = with_gradient(lambda x, t, each=each: nn.cross_entropy(x, t, **each))
        expected = in_pytorch("cross_entropy", LOGITS, target, **each)
        list(map(assert_close, evaluate(loss, LOGITS, target), expected))


def test_the_divisor_is_that_of_the_whole_batch_though_a_context_has_nothing_to_count(several):
    g, options = graphc.Graph(), {"ignore_index": -100, "weight": WEIGHT}
    x, labels = g.input("x", ("batch", 4), "float64"), g.input("labels", ("batch",), "int32")
    outputs = with_gradient(lambda x: nn.cross_entropy(x, labels, **options))(x)
    program = graphc.compile(outputs, on=several(3), parallel="data")
    expected = in_pytorch("cross_entropy", LOGITS, LABELS, **options)
    list(map(assert_close, to_numpy(program(x=LOGITS, labels=LABELS)), expected))


def test_a_mean_of_nothing_is_nan_and_has_no_gradient(device):
    loss = with_gradient(lambda x, t: nn.cross_entropy(x, t, ignore_index=255, weight=WEIGHT))
    mean, gradient = evaluate(loss, LOGITS, np.full(7, 255, "uint8"), on=device)
    assert np.isnan(mean) and not gradient.any()


def test_other_targets_out_of_range_are_still_errors():
    with pytest.raises(graphc.Error, match="out of range"):
        evaluate(lambda x, t: nn.cross_entropy(x, t, ignore_index=-1), LOGITS, LABELS)


def test_accuracy_leaves_out_what_is_ignored():
    labels = np.array([0, -1, 1, -1, 0])
    share = evaluate(lambda x, t: nn.accuracy(x, t, ignore_index=-1), np.eye(5), labels)
    assert share == np.float32(1 / 3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_huber_loss(reduction):
    x, options = np.array([-3, -0.5, -0.2, 0, 0.5, 0.7, 1e200]), {"reduction": reduction}
    loss = with_gradient(lambda x, t: nn.huber_loss(x, t, delta=0.5, **options))
    expected = in_pytorch("huber_loss", x, 0 * x, delta=0.5, **options)
    list(map(np.testing.assert_allclose, evaluate(loss, x, 0 * x), expected))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: nn.cross_entropy(x, LABELS, weight=[1, 2]), "there are 4 classes"),
        (lambda x: nn.cross_entropy(x, x, ignore_index=0), "needs class indices"),
        (lambda x: nn.accuracy(x, x, ignore_index=0), "needs class indices"),
        (lambda x: nn.cross_entropy(x, LABELS, ignore_index=0.5), "ignore_index"),
        (lambda x: nn.huber_loss(x, x, delta=0), "delta must be positive"),
    ],
)
def test_mistakes(loss, message):
    with pytest.raises(graphc.Error, match=message):
        loss(graphc.Graph().constant(LOGITS))
