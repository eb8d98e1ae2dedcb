"""Kernels that memory should bound: a large array of bfloat16 in, and the same out."""

from __future__ import annotations

import torch
from torch.nn import functional

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds

_OPS = {
    "softmax": (models.softmax, lambda x, gain: x.softmax(-1)),
    "layer norm + GELU": (
        models.layer_norm_gelu,
        lambda x, gain: functional.gelu(functional.layer_norm(x, gain.shape, gain, gain)),
    ),
}


def rows(op: str, count: int, length: int) -> Comparison:
    (model, function), shape = _OPS[op], (count, length)
    x, gain = (torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in (shape, length))
    program, ours = model(GPU, shape), graphc.array(peers.to_numpy(x), on=GPU)
    program.graph.params.update(dict.fromkeys(program.graph.params, peers.to_numpy(gain)))
    expected = function(x[-512:].double(), gain.double())
    check(op, program(x=ours)[-512:], peers.to_numpy(expected), 4e-3)
    theirs = peers.timed(peers.torch_modes(lambda: function(x, gain)))
    our_time = our_seconds(lambda: program(x=ours))
    return Comparison(f"{op}, {count} x {length}", our_time, theirs, program.plan().peak_bytes)
