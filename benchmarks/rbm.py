"""A CD-1 step of a restricted Boltzmann machine: float32, momentum."""

from __future__ import annotations

import numpy as np
import torch
from scipy.special import expit

import graphc
from benchmarks import peers
from benchmarks.measure import GPU, Comparison, check, our_seconds
from graphc.estimators import RBM

BATCHES = 40


def rbm(batch: int, visible: int, hidden: int) -> Comparison:
    batches = np.random.default_rng(0).random((BATCHES, batch, visible), np.float32)
    machine = RBM(visible, hidden, on=GPU)
    _check_first_step(machine, batches[0])
    on_gpu = graphc.array(batches, on=GPU)
    machine.step.loop(visible=on_gpu)

    v0 = torch.tensor(batches[0], device="cuda")
    w = torch.randn(visible, hidden, device="cuda") * 0.1
    velocity, a, c = (torch.zeros(shape, device="cuda") for shape in (w.shape, *w.shape))

    def torch_step() -> None:
        p0 = torch.sigmoid(v0 @ w + c)
        v1 = torch.sigmoid((torch.rand_like(p0) < p0).float() @ w.T + a)
        p1 = torch.sigmoid(v1 @ w + c)
        w.add_(velocity.mul_(0.9).add_(v0.T @ p0 - v1.T @ p1) * (0.1 / batch))
        a.add_(0.1 * (v0 - v1).mean(0))
        c.add_(0.1 * (p0 - p1).mean(0))

    peak_bytes = machine.step.loop_plan(BATCHES, batch=batch).peak_bytes
    case = f"{visible} x {hidden}, batch {batch}"
    theirs = peers.timed(peers.torch_modes(torch_step, 100))
    ours = our_seconds(lambda: machine.step.loop(visible=on_gpu), 3, BATCHES)
    return Comparison(case, ours, theirs, peak_bytes)


def _check_first_step(machine: RBM, v0: np.ndarray) -> None:
    """With the same draws. A rare one lies so near its probability that rounding decides it."""
    w = machine.weights.astype(np.float64)
    draws = graphc.random.uniform(graphc.Graph(), (len(v0), w.shape[1]), name="sample")
    p0 = expit(v0 @ w)
    v1 = expit((graphc.compile(draws, on="cpu")().numpy() < p0) @ w.T)
    machine.step.loop(visible=v0[None])
    check(
        "the update", machine.weights - w, 0.1 * (v0.T @ p0 - v1.T @ expit(v1 @ w)) / len(v0), 1e-3
    )
