"""Loops of short steps: a regression's training, a reservoir, and an LSTM."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds

STEPS = 2000


def linreg(width: int) -> Comparison:
    import jax

    rng = np.random.default_rng(0)
    xs, targets = (rng.standard_normal(shape, np.float32) for shape in ((STEPS, width), STEPS))
    xs *= (5 / width) ** 0.5  # or the rate would be too large for wide samples
    step = models.linreg_step(GPU, width)
    inputs = {"x": graphc.array(xs, on=GPU), "target": graphc.array(targets, on=GPU)}

    w, b, losses = np.zeros(width), 0.0, []
    for x, target in zip(xs.astype(np.float64), targets, strict=True):
        error = x @ w + b - target
        w, b = w - 0.1 * error * x, b - 0.1 * error
        losses.append(error**2 / 2)
    check("the losses", step.loop(inputs), losses, 1e-5)

    def jax_step(params: Any, sample: Any) -> Any:
        slopes = jax.grad(lambda p: 0.5 * (sample[0] @ p[0] + p[1] - sample[1]) ** 2)(params)
        return (params[0] - 0.1 * slopes[0], params[1] - 0.1 * slopes[1]), None

    start = np.zeros(width, np.float32), np.float32(0)
    theirs = peers.timed(peers.jax_scans(jax_step, start, (xs, targets), STEPS))
    ours = our_seconds(lambda: step.loop(inputs), 3, STEPS)
    return Comparison(
        f"{width} to 1, {STEPS} steps", ours, theirs, step.loop_plan(STEPS).peak_bytes
    )


def reservoir(units: int) -> Comparison:
    """The peers are handed the input's projection. Our time includes computing it."""
    import jax.numpy as jnp

    program = models.reservoir(GPU, STEPS, 77, units)
    x = np.random.default_rng(0).standard_normal((1, STEPS, 77), np.float32)
    on_gpu = graphc.array(x, on=GPU)
    w, w_in = (program.graph.params[f"pool.{key}"].numpy() for key in ("weight", "input_weight"))
    drive = x[0] @ w_in

    states, wide = [np.zeros(units)], w.astype(np.float64)
    for u in x[0].astype(np.float64) @ w_in:
        states.append(0.9 * states[-1] + 0.1 * np.tanh(states[-1] @ wide + u))
    check("the states", program(x=on_gpu)[0], states[1:], 1e-5)

    def jax_step(h: Any, u: Any) -> Any:
        return (h := 0.9 * h + 0.1 * jnp.tanh(jax_w @ h + u)), h

    def torch_steps() -> None:
        for n in range(STEPS):
            torch.lerp(hs[n], torch.addmv(us[n], torch_w, hs[n]).tanh_(), 0.1, out=hs[n + 1])

    jax_w, hs = jnp.array(w.T.copy()), torch.zeros(STEPS + 1, units, device="cuda")
    torch_w, us = (torch.tensor(each, device="cuda") for each in (w.T.copy(), drive))
    theirs = peers.timed(peers.jax_scans(jax_step, np.zeros(units, np.float32), drive, STEPS))
    theirs["torch in a CUDA graph"] = peers.torch_seconds(
        peers.in_cuda_graph(torch_steps), 3, STEPS
    )
    ours = our_seconds(lambda: program(x=on_gpu), 3, STEPS)
    return Comparison(f"{units} units, {STEPS} steps", ours, theirs, program.plan().peak_bytes)


@torch.no_grad()
def lstm(batch: int, steps: int, units: int) -> Comparison:
    """The peer has its sequences with time first, which is its faster order."""
    program = models.lstm(GPU, batch, steps, units)
    layer = torch.nn.LSTM(units, units, device="cuda").half()
    x = torch.randn(steps, batch, units, device="cuda").half()
    for name, param in layer.named_parameters():
        program.graph.params[f"lstm.{name}"] = peers.to_numpy(param).T
    on_gpu = graphc.array(peers.to_numpy(x).swapaxes(0, 1), on=GPU)

    expected = peers.to_numpy(copy.deepcopy(layer).double()(x.double())[0]).swapaxes(0, 1)
    check("the outputs", program(x=on_gpu)[0], expected, 2e-3)
    cudnn = peers.torch_seconds(peers.in_cuda_graph(lambda: layer(x)), 20, steps)
    ours = our_seconds(lambda: program(x=on_gpu)[0], 20, steps)
    return Comparison(
        f"{units} units, batch {batch}", ours, {"cuDNN": cudnn}, program.plan().peak_bytes
    )
