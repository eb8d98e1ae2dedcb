"""A training step of a sigmoid net with one hidden layer: float32, momentum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds

BATCHES = 92


def torch_step(
    params: list[torch.Tensor], x: torch.Tensor, target: torch.Tensor
) -> Callable[[], None]:
    """With the gradient by hand, which is the fastest form for PyTorch."""
    velocities = [torch.zeros_like(param) for param in params]

    def step() -> None:
        w1, b1, w2, b2 = params
        h = torch.sigmoid(x @ w1 + b1)
        dz = (torch.sigmoid(h @ w2 + b2) - target) / len(x)
        dh = dz @ w2.T * h * (1 - h)
        gradients = x.T @ dh, dh.sum(0), h.T @ dz, dz.sum(0)
        for param, velocity, gradient in zip(params, velocities, gradients, strict=True):
            param.sub_(0.01 * velocity.mul_(0.9).add_(gradient))

    return step


def jax_step(state: Any, batch: Any) -> Any:
    import jax

    def loss(params: Any) -> Any:
        w1, b1, w2, b2 = params
        z = jax.nn.sigmoid(batch[0] @ w1 + b1) @ w2 + b2
        return (jax.nn.softplus(z) - batch[1] * z).mean()

    params, velocities = state
    velocities = jax.tree.map(lambda v, g: 0.9 * v + g, velocities, jax.grad(loss)(params))
    return (jax.tree.map(lambda p, v: p - 0.01 * v, params, velocities), velocities), None


def mlp(batch: int, inputs: int, hidden: int) -> Comparison:
    rng = np.random.default_rng(0)
    xs = rng.random((BATCHES, batch, inputs), np.float32)
    targets = rng.random((BATCHES, batch, 1), np.float32).round()
    step = models.mlp_step(GPU, batch, inputs, hidden)
    start = [param.numpy() for param in step.graph.params.values()]
    on_gpu = [graphc.array(each, on=GPU) for each in (xs, targets)]

    def in_torch(dtype: torch.dtype) -> tuple[list[torch.Tensor], Callable[[], None]]:
        *params, x, target = (
            torch.tensor(a, dtype=dtype, device="cuda") for a in (*start, xs[0], targets[0])
        )
        return params, torch_step(params, x, target)

    expected, reference_step = in_torch(torch.float64)
    step.loop(x=np.repeat(xs[:1], BATCHES, 0), target=np.repeat(targets[:1], BATCHES, 0))
    for _ in range(BATCHES):
        reference_step()
    for (name, ours), theirs, first in zip(step.graph.params.items(), expected, start, strict=True):
        check(name, ours.numpy() - first, peers.to_numpy(theirs) - first, 1e-3)

    timers = peers.torch_modes(in_torch(torch.float32)[1], calls=100)
    timers |= peers.jax_scans(jax_step, (start, [0 * p for p in start]), (xs, targets), BATCHES)
    theirs = peers.timed(timers)
    ours = our_seconds(lambda: step.loop(x=on_gpu[0], target=on_gpu[1]), 3, BATCHES)
    case = f"{inputs}-{hidden}-1, batch {batch}"
    return Comparison(case, ours, theirs, step.loop_plan(BATCHES).peak_bytes)
