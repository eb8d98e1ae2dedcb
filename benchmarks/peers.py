"""The configurations in which PyTorch and JAX are timed."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from benchmarks.measure import seconds

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the card is shared with PyTorch and us


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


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


def torch_modes(call: Callable[[], Any], calls: int = 20) -> dict[str, float]:
    torch.compiler.reset()  # or many sizes of one function would meet its limit on recompiling
    compiled = torch.compile(call, dynamic=False)
    return {
        "torch eager": torch_seconds(call, calls),
        "torch.compile": torch_seconds(compiled, calls),
        "torch.compile in a CUDA graph": torch_seconds(in_cuda_graph(compiled), calls),
    }


def jax_scans(step: Callable[..., Any], state: Any, xs: Any, steps: int) -> dict[str, float]:
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    state, xs = jax.device_put((state, xs))

    def timed(unroll: int) -> float:
        loop = jax.jit(lambda state, xs: jax.lax.scan(step, state, xs, unroll=unroll))
        return seconds(lambda: loop(state, xs), jax.block_until_ready, 3, steps)

    return {f"JAX scan, unrolled {unroll}": timed(unroll) for unroll in (1, 16)}
