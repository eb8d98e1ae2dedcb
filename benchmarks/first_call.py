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

CACHES = ("GRAPHC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(model: str, is_warm: bool = False) -> Comparison:
    take_turn()
    ours, theirs = (in_fresh_process(__name__, f"{x}_{model}", is_warm) for x in ("our", "torch"))
    return Comparison(model, ours, {"torch.compile": theirs})


def in_fresh_process(module: str, argument: str, is_warm: bool = False) -> float:
    """Return the seconds that a module prints. Caches are empty, or as one such run left them."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {name: os.path.join(empty, name) for name in CACHES}
        command = [sys.executable, "-m", module, argument]
        outputs = [subprocess.check_output(command, env=environment) for _ in range(1 + is_warm)]
    return float(outputs[-1].split()[-1])


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def our_mlp() -> float:
    x, target = (graphc.array(np.ones((128, n), np.float32), on=GPU).sync() for n in (784, 1))
    return wall_seconds(lambda: models.mlp_step(GPU)(x=x, target=target).sync())


def torch_mlp() -> float:
    import torch

    from benchmarks.mlp import torch_step

    shapes = (784, 1024), (1024,), (1024, 1), (1,), (128, 784), (128, 1)
    *params, x, target = (torch.rand(shape, device="cuda") for shape in shapes)
    step = torch_step(params, x, target)
    step()
    compiled = torch.compile(step)
    torch.cuda.synchronize()
    return wall_seconds(lambda: (compiled(), torch.cuda.synchronize()))


def our_gpt2() -> float:
    """With building the model and drawing its weights, which the peer has done beforehand."""
    tokens = graphc.array(np.ones((8, 1024), np.int32), on=GPU).sync()
    inputs = {"tokens": tokens, "targets": tokens}
    return wall_seconds(lambda: models.gpt2_step(GPU, models.GPT2_124M, 8, 1024)(inputs).sync())


def torch_gpt2() -> float:
    import torch

    from benchmarks.gpt2 import torch_step

    tokens = torch.ones((8, 1024), dtype=torch.int64, device="cuda")
    weights = models.gpt2_step("cpu", models.GPT2_124M, 8, 1024).graph
    torch_step(models.GPT2_124M, weights, tokens, tokens, compiles=False)().item()
    step = torch_step(models.GPT2_124M, weights, tokens, tokens, compiles=True)
    return wall_seconds(lambda: step().item())


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
