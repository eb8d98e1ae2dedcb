"""Training through time: an LSTM against cuDNN, and a selective scan against JAX."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds, seconds
from benchmarks.networks import normal


def lstm_train(batch: int, steps: int, units: int) -> Comparison:
    """A step of SGD on two layers in float16."""
    program, x = models.lstm_step(GPU, batch, steps, units), normal(batch, steps, units)
    layers = torch.nn.LSTM(units, units, 2, batch_first=True, device="cuda", dtype=torch.float16)
    for name, param in layers.named_parameters():
        param.data.copy_(peers.to_torch(program.graph.params[f"lstm.{name}"].numpy().T, "cuda"))
    sgd = torch.optim.SGD(layers.parameters(), 0.1, fused=True)
    inputs, sequences = on_gpu({"x": x.astype(np.float16)}), peers.to_torch(x, "cuda").half()

    def step() -> torch.Tensor:
        sgd.zero_grad()
        (loss := layers(sequences)[0].float().square().mean()).backward()
        sgd.step()
        return loss.detach()

    ours, theirs = ([float(each()) for _ in range(4)] for each in (lambda: program(inputs), step))
    check("the losses", ours, theirs, 5e-3)
    peaks = program.plan().peak_bytes, torch.cuda.max_memory_allocated()
    calls = {"cuDNN": step, "cuDNN in a CUDA graph": peers.in_cuda_graph(step)}
    times = {name: peers.torch_seconds(call, 5) for name, call in calls.items()}
    case = f"{units} units, batch {batch}, {steps} steps"
    return Comparison(case, our_seconds(lambda: program(inputs), 5), times, *peaks)


def selective_scan_train(steps: int, batch: int, channels: int, states: int) -> Comparison:
    """The gradients of Mamba's recurrence in float32, by all five of its arguments."""
    import jax

    data = models.selective_scan_data(steps, batch, channels, states)
    program, inputs = models.selective_scan_gradients(GPU, data), on_gpu(data)

    def scan(*arguments: Any) -> Any:
        return jax.lax.scan(*arguments, unroll=8)

    def loss(x: dict[str, Any]) -> Any:
        start = jax.numpy.zeros((batch, channels, states))
        return models.selective_scan_loss(jax.numpy.exp, scan, start, **x)

    gradients, theirs = jax.jit(jax.grad(loss)), jax.device_put(data)
    expected = gradients(theirs)
    for name, actual in zip(data, program(inputs), strict=True):
        check(f"the gradient of {name}", actual, expected[name], 1e-4)
    peaks = program.plan().peak_bytes, jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    times = {"JAX scan, unrolled 8": seconds(lambda: gradients(theirs), jax.block_until_ready, 5)}
    case = f"{steps} steps of {batch} x {channels} x {states}"
    return Comparison(case, our_seconds(lambda: program(inputs)[0], 5), times, *peaks)
