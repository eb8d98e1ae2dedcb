"""How planning time grows with the graph. It needs no GPU:  python -m benchmarks.planning"""

from __future__ import annotations

import time

import graphc
from graphc import nn, optim


def plan_and_render(nodes: int) -> tuple[int, int, float]:
    """Nodes, kernels and seconds for the training step of a residual net of about that size."""
    x = graphc.Graph().input("x", ("batch", 64))
    for _ in range(max(nodes // 320, 1)):
        x = x + nn.dense(nn.layer_norm(x), 64, activation="gelu")
    loss = graphc.mean(x * x)
    start = time.perf_counter()
    plan = graphc.compile(loss, updates=optim.Adam().minimize(loss), on="cpu").plan(batch=32)
    for kernel in plan.kernels:
        kernel.source  # noqa: B018
    return len(x.graph.dag), len(plan.kernels), time.perf_counter() - start


if __name__ == "__main__":
    for size in (1250, 2500, 5000, 10000, 20000):
        print("{:6} nodes {:5} kernels {:6.2f} s".format(*plan_and_render(size)))
