"""Batch norm's statistics, mixed precision, recomputation, and a net that is parallel both ways."""

import contextlib

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import assert_close, integers, normal, to_numpy

IMAGES = 3 * normal(7, 2, 8, 8, dtype="float64") + 5


def test_batch_norm_is_declared_once_for_training_and_evaluation(device):
    g = graphc.Graph()
    y = nn.batch_norm(g.input("x", ("batch", 2, 8, 8), "float64"), momentum=0.25, name="norm")
    training, evaluation = (graphc.compile(y, training=x, on=device) for x in (True, False))
    mean, variance = IMAGES.mean((0, 2, 3), keepdims=True), IMAGES.var((0, 2, 3), keepdims=True)
    assert_close(training(x=IMAGES), (IMAGES - mean) / np.sqrt(variance + 1e-5))
    mean, variance = mean / 4, 0.75 + variance * (448 / 447) / 4
    for _ in range(2):
        assert_close(evaluation(x=IMAGES), (IMAGES - mean) / np.sqrt(variance + 1e-5))
    assert_close(g.params["norm.running_var"], variance.ravel())


def test_a_shared_batch_norm_moves_its_statistics_twice():
    g = graphc.Graph()
    x = g.input("x", (4, 1))
    ys = [nn.batch_norm(x + shift, momentum=0.5, name="norm") for shift in (8, 4)]
    graphc.compile(ys, training=True, on="cpu")(x=np.zeros((4, 1)))
    assert float(g.params["norm.running_mean"]) == 4


def convnet(on="cpu", dtype="float64", recomputes=False, shards=False, **options):
    g = graphc.Graph()
    x, labels = g.input("x", ("batch", 2, 8, 8), dtype), g.input("labels", ("batch",), "int32")
    with g.recompute() if recomputes else contextlib.nullcontext():
        x = nn.relu(nn.batch_norm(nn.conv2d(x, 8, 3, padding=1, bias=False), name="norm"))
        x = nn.dropout(nn.max_pool2d(nn.conv2d(x, 8, 3, activation="tanh"), 2), 0.2)
    hidden = nn.dense(graphc.flatten(x), 16, activation="relu", name="hidden")
    loss = nn.cross_entropy(nn.dense(graphc.shard(hidden, 1) if shards else hidden, 4), labels)
    return graphc.compile(loss, updates=optim.SGD(0.1, 0.9).minimize(loss), on=on, **options)


def trained(step):
    losses = [step(x=IMAGES, labels=integers(0, 4, 7)) for _ in range(4)]
    return [np.array(to_numpy(losses)), step.graph.params["norm.running_var"].numpy()]


def assert_same_training(step, reference, tolerance=1e-12):
    for actual, expected in zip(trained(step), trained(reference), strict=True):
        assert_close(actual, expected, tolerance)


def test_convolutions_are_data_parallel_and_dense_layers_model_parallel(several):
    step = convnet(several(2), shards=True, parallel="data")
    assert_same_training(step, convnet())
    assert [x.shape for x in step.graph.params["hidden.weight"].shards] == [(72, 8)] * 2


def test_recomputing_changes_no_result(device):
    assert_same_training(convnet(device, recomputes=True), convnet())


def test_recomputing_saves_memory():
    def plan(recomputes):
        g = graphc.Graph()
        x = g.input("x", (8192, 256))
        for _ in range(12):
            with g.recompute() if recomputes else contextlib.nullcontext():
                x += nn.dense(nn.dense(nn.layer_norm(x), 1024, activation="gelu"), 256)
        updates = optim.SGD().minimize(loss := x.mean())
        return graphc.compile(loss, updates=updates, on="cpu", precision="bfloat16").plan()

    assert plan(True).scratch_bytes < 0.5 * plan(False).scratch_bytes


def test_mixed_precision_keeps_float32_weights_and_follows_float32(device):
    step = convnet(device, "float32", precision="bfloat16")
    assert_same_training(step, convnet(dtype="float32"), 3e-2)
    assert {x.dtype.name for x in step.graph.params.values()} == {"float32"}
    parts = [body.fusion for kernel in step.plan(batch=7).kernels for body in kernel.bodies]
    operands = [x.dag[node] for x in parts for gemm in x.anchors for node in x.dag.operands(gemm)]
    assert {node.type.dtype.name for node in operands} == {"bfloat16"}


@pytest.mark.parametrize("words", [50304, 50257])
def test_cross_entropy_makes_no_float32_copy_of_the_logits(words):
    g = graphc.Graph()
    loss = nn.cross_entropy(
        nn.dense(g.input("x", (8192, 64)), words), g.input("t", (8192,), "int32")
    )
    step = graphc.compile(
        loss, updates=optim.AdamW().minimize(loss), on="cpu", precision="bfloat16"
    )
    assert step.plan().scratch_bytes < 1.1 * 2 * 8192 * words, "their gradient takes their place"


def test_small_updates_share_a_few_kernels():
    g = graphc.Graph()
    params = [g.param(f"p{n}", shape=100 + n) for n in range(64)]
    gradients = {x: g.input(f"g{n}", x.shape) for n, x in enumerate(params)}
    step = graphc.compile([], updates=optim.AdamW().apply_gradients(gradients), on="cpu")
    assert len(step.plan().kernels) <= 8
