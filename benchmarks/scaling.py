"""Two equal halves of the card. Against one, the products are plain FMA, so power is no limit."""

from __future__ import annotations

import functools

import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU, Comparison, check, our_seconds, seconds
from benchmarks.networks import integers
from examples import llama
from graphc import optim


def two_contexts(size: int) -> Comparison:
    halves, times = graphc.contexts(f"{GPU}/2"), []
    for on in (halves[0], halves):
        program = models.two_products(on, size)
        a, b, c, d = (param.numpy() for param in program.graph.params.values())
        for result, left, right in zip(program(), (a, c), (b, d), strict=True):
            check("two products", result[:4], left[:4].astype("float64") @ right, 1e-5)
        times.append(seconds(program, lambda results: [each.sync() for each in results], 3))
    return Comparison(
        f"two of {size}³", times[1], {"one half": times[0]}, program.plan().peak_bytes
    )


def data_parallel(width: int, batch: int) -> Comparison:
    halves, times, changes = graphc.contexts(f"{GPU}/2"), [], []
    x, target = np.random.default_rng(0).standard_normal((2, batch, width), np.float32)
    for on in (halves[0], halves):
        step = models.four_layers_step(on, width)
        data = {"x": graphc.array(x, on=on, axis=0), "target": graphc.array(target, on=on, axis=0)}
        before = step.graph.params["dense_3.bias"].numpy()
        for _ in range(3):
            step(data)
        changes.append(step.graph.params["dense_3.bias"].numpy() - before)
        times.append(our_seconds(lambda step=step, data=data: step(data), 3))
    check("data parallel", changes[1], changes[0], 1e-3)
    peak = step.plan(batch=batch).peak_bytes
    return Comparison(f"4 x {width}, batch {batch}", times[1], {"one half": times[0]}, peak)


def fully_sharded(batch: int, time: int) -> Comparison:
    """A step of AdamW on a Llama in mixed precision, against the same with whole replicas."""
    halves, tokens = graphc.contexts(f"{GPU}/2"), integers(32000, batch, time + 1)
    data = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}
    data = {name: graphc.array(x, on=halves, axis=0) for name, x in data.items()}
    steps, model = [], llama.Llama(32000, 1024, 2816, 8, 16, 4, dtype="float32")
    for parallel in ("fully_sharded", "data"):
        loss = model.loss(graphc.Graph(), ("batch", time))
        options = {"on": halves, "parallel": parallel, "precision": "bfloat16"}
        steps.append(graphc.compile(loss, updates=optim.AdamW(1e-4).minimize(loss), **options))
    check("the losses", *([float(step(data)) for _ in range(4)] for step in steps), 1e-3)
    ours, theirs = (our_seconds(functools.partial(step, data), 5) for step in steps)
    peaks = (step.plan(batch=batch).peak_bytes for step in steps)
    return Comparison(f"{batch} x {time}, 8 layers", ours, {"data parallel": theirs}, *peaks)
