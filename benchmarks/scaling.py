"""Two equal halves of the card against one. The products are plain FMA, so power is no limit."""

from __future__ import annotations

import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU, Comparison, check, our_seconds, seconds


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
