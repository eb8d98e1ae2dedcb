"""Kernels that memory should bound: 32768 x 4096 bfloat16 in, and the same out."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import functional

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds


def rows(shape: tuple[int, int] = (32768, 4096)) -> Iterator[Comparison]:
    x, gain = (
        torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in (shape, shape[1:])
    )
    ours = graphc.array(peers.to_numpy(x), on=GPU)
    norm = models.layer_norm_gelu(GPU, shape)
    norm.graph.params.update(dict.fromkeys(norm.graph.params, peers.to_numpy(gain)))
    cases = {
        "softmax": (models.softmax(GPU, shape), lambda x, gain: x.softmax(-1)),
        "layer norm + GELU": (
            norm,
            lambda x, gain: functional.gelu(functional.layer_norm(x, shape[1:], gain, gain)),
        ),
    }
    for case, (program, function) in cases.items():
        expected = function(x[-512:].double(), gain.double())
        check(case, program(x=ours)[-512:], peers.to_numpy(expected), 4e-3)
        our_time = our_seconds(lambda program=program: program(x=ours))
        theirs = peers.torch_modes(lambda function=function: function(x, gain))
        yield Comparison(case, our_time, theirs, program.plan().peak_bytes)
