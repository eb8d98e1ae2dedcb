"""Per-example gradients of a small convolutional net, against the gradient of its whole batch."""

from __future__ import annotations

import functools

import graphc
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds
from benchmarks.networks import integers, normal
from graphc import nn


def gradients(images: graphc.Value, digits: graphc.Value) -> list[graphc.Value]:
    x = images
    for number, channels in enumerate((32, 64)):
        x = nn.max_pool2d(graphc.relu(nn.conv2d(x, channels, 3, name=f"conv{number}")), 2)
    x = nn.dense(x.reshape(x.shape[0], -1), 128, activation="relu", name="hidden")
    loss = nn.cross_entropy(nn.dense(x, 10, name="out"), digits)
    graph = images.graph
    return graphc.grad(loss, [graph.states[name] for name in graph.params])


def per_example(batch: int) -> Comparison:
    g = graphc.Graph()
    images, digits = g.input("images", (batch, 1, 28, 28)), g.input("digits", (batch,), "int32")
    each = graphc.vmap(gradients)(images[:, None], digits[:, None])
    programs = [graphc.compile(x, on=GPU) for x in (each, gradients(images, digits))]
    inputs = on_gpu({"images": normal(batch, 1, 28, 28), "digits": integers(10, batch)})
    for stack, mean in zip(*(program(inputs) for program in programs), strict=True):
        check("the mean gradient", stack.numpy().mean(0, "float64"), mean.numpy(), 1e-3)
    ours, whole = (our_seconds(functools.partial(program, inputs)) for program in programs)
    return Comparison(f"batch {batch}", ours, {"the batch's gradient": whole})
