"""The first call of a model, in a fresh process with empty caches.

Imports and the start of the GPU's context are left out on both sides.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU, Comparison
from benchmarks.turns import take_turn

_CACHES = ("GRAPHC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(model: str) -> Comparison:
    take_turn()
    ours, theirs = (_in_fresh_process(f"{side}_{model}") for side in ("our", "torch"))
    return Comparison(model, ours, {"torch.compile": theirs})


def _in_fresh_process(function: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {name: os.path.join(empty, name) for name in _CACHES}
        command = [sys.executable, "-m", "benchmarks.first_call", function]
        return float(subprocess.check_output(command, env=environment).split()[-1])


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def our_mlp() -> float:
    x, target = (graphc.array(np.ones((128, n), np.float32), on=GPU).sync() for n in (784, 1))
    return _seconds(lambda: models.mlp_step(GPU)(x=x, target=target).sync())


def torch_mlp() -> float:
    import torch

    from benchmarks.mlp import torch_step

    shapes = (784, 1024), (1024,), (1024, 1), (1,), (128, 784), (128, 1)
    *params, x, target = (torch.rand(shape, device="cuda") for shape in shapes)
    step = torch_step(params, x, target)
    step()
    compiled = torch.compile(step)
    torch.cuda.synchronize()
    return _seconds(lambda: (compiled(), torch.cuda.synchronize()))


def our_gpt2() -> float:
    """With building the model and drawing its weights, which the peer has done beforehand."""
    tokens = graphc.array(np.ones((8, 1024), np.int32), on=GPU).sync()
    inputs = {"tokens": tokens, "targets": tokens}
    return _seconds(lambda: models.gpt2_step(GPU, models.GPT2_124M, 8, 1024)(inputs).sync())


def torch_gpt2() -> float:
    import torch

    from benchmarks.gpt2 import torch_step

    tokens = torch.ones((8, 1024), dtype=torch.int64, device="cuda")
    weights = models.gpt2_step("cpu", models.GPT2_124M, 8, 1024).graph
    torch_step(models.GPT2_124M, weights, tokens, tokens, compiles=False)().item()
    step = torch_step(models.GPT2_124M, weights, tokens, tokens, compiles=True)
    return _seconds(lambda: step().item())


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
