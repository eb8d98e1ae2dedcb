"""The configurations in which PyTorch and JAX are timed."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch._inductor import config as inductor

from benchmarks.measure import seconds

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the card is shared with PyTorch and us

FROZEN = "torch.compile, frozen, in a CUDA graph"
# Configurations that are compiled already, so that no other case waits while they are.
Timers = dict[str, Callable[[], float]]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def to_torch(array: np.ndarray, device: str) -> torch.Tensor:
    """Return a copy as a tensor. Indices become int64, which PyTorch's losses insist on."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(
        array, device=device, dtype=torch.int64 if array.dtype == np.int32 else None
    )


def torch_seconds(call: Callable[[], Any], calls: int = 20, steps: int = 1) -> float:
    return seconds(call, lambda _: torch.cuda.synchronize(), calls, steps)


def in_cuda_graph(call: Callable[[], Any]) -> Callable[[], None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # capture needs a warm-up off the default stream
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    gc.collect()  # a capture ends if this thread frees GPU memory, and by default if any other does
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        call()
    return graph.replay


def frozen(model: torch.nn.Module, *inputs: torch.Tensor) -> Callable[[], None]:
    """Return inference with the weights as constants, which Inductor folds and lays out anew."""
    torch.compiler.reset()
    with inductor.patch(freezing=True), torch.no_grad():
        compiled = torch.compile(model, dynamic=False)
        return in_cuda_graph(lambda: compiled(*inputs))


def torch_modes(call: Callable[[], Any], calls: int = 20) -> Timers:
    torch.compiler.reset()  # or many sizes of one function would meet its limit on recompiling
    compiled = torch.compile(call, dynamic=False)
    modes = {
        "torch eager": call,
        "torch.compile": compiled,
        "torch.compile in a CUDA graph": in_cuda_graph(compiled),
    }
    return {name: functools.partial(torch_seconds, each, calls) for name, each in modes.items()}


def jax_scans(step: Callable[..., Any], state: Any, xs: Any, steps: int) -> Timers:
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    state, xs = jax.device_put((state, xs))

    def compiled(unroll: int) -> Callable[[], float]:
        loop = jax.jit(lambda state, xs: jax.lax.scan(step, state, xs, unroll=unroll))
        loop(state, xs)
        return lambda: seconds(lambda: loop(state, xs), jax.block_until_ready, 3, steps)

    return {f"JAX scan, unrolled {unroll}": compiled(unroll) for unroll in (1, 16)}


def timed(timers: Timers) -> dict[str, float]:
    return {name: timer() for name, timer in timers.items()}
