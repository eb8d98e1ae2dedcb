"""Matrix products of normal numbers, against cuBLAS."""

from __future__ import annotations

import statistics

import torch

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds

_TOLERANCES = {"float32": 1e-6, "tf32": 4e-4, "bfloat16": 2e-3, "float64": 1e-13}


def matmul(kind: str, m: int, k: int, n: int) -> Comparison:
    dtype, precision = ("float32", kind) if kind == "tf32" else (kind, None)
    a, b = (torch.randn(x, dtype=getattr(torch, dtype), device="cuda") for x in ((m, k), (k, n)))
    program = models.product(GPU, m, k, n, dtype, precision)
    inputs = {name: graphc.array(peers.to_numpy(x), on=GPU) for name, x in (("a", a), ("b", b))}
    expected = peers.to_numpy(a[-256:].double() @ b.double())
    check(f"{kind} product", program(inputs)[-256:], expected, _TOLERANCES[kind])

    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    cublas = peers.in_cuda_graph(lambda: a @ b)
    torch.backends.cuda.matmul.allow_tf32 = False
    # These meet the card's power limit, and a warm card is slower. So the two sides take turns.
    calls = 1 if m * k * n > 1e12 else 20
    turns = [
        (our_seconds(lambda: program(inputs), calls), peers.torch_seconds(cublas, calls))
        for _ in range(1 if m * k * n > 1e12 else 3)
    ]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return Comparison(f"{m} x {k} x {n}", ours, {"cuBLAS": theirs}, program.plan().peak_bytes)
