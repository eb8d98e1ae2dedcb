"""The first call of a model, in a fresh process with empty caches.

Imports and the start of the GPU's context are left out on both sides.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU, Comparison

_CACHES = ("GRAPHC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call() -> Iterator[Comparison]:
    yield Comparison(
        "mlp", _in_fresh_process("ours"), {"torch.compile": _in_fresh_process("torch")}
    )


def _in_fresh_process(side: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {name: os.path.join(empty, name) for name in _CACHES}
        command = [sys.executable, "-m", "benchmarks.first_call", side]
        return float(subprocess.check_output(command, env=environment).split()[-1])


def _ours() -> float:
    x, target = (graphc.array(np.ones((128, n), np.float32), on=GPU).sync() for n in (784, 1))
    start = time.perf_counter()
    models.mlp_step(GPU)(x=x, target=target).sync()
    return time.perf_counter() - start


def _torch() -> float:
    import torch

    from benchmarks.mlp import torch_step

    shapes = (784, 1024), (1024,), (1024, 1), (1,), (128, 784), (128, 1)
    *params, x, target = (torch.rand(shape, device="cuda") for shape in shapes)
    step = torch_step(params, x, target)
    step()
    compiled = torch.compile(step)
    torch.cuda.synchronize()
    start = time.perf_counter()
    compiled()
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print({"ours": _ours, "torch": _torch}[sys.argv[1]]())
