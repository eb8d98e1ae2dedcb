"""Sorts and top k of float32 rows. Both sides give the values and their indices."""

from __future__ import annotations

import numpy as np
import torch

import graphc
from benchmarks import peers
from benchmarks.measure import GPU, Comparison, check, our_seconds


def sorting(rows: int, length: int, k: int | None = None) -> Comparison:
    data = torch.randn((rows, length), device="cuda")
    x, ours = graphc.Graph().input("x", (rows, length)), graphc.array(peers.to_numpy(data), on=GPU)
    outputs = graphc.top_k(x, k) if k else (graphc.sort(x), graphc.argsort(x))
    program = graphc.compile(outputs, on=GPU)

    def theirs() -> object:
        return data.topk(k) if k else data.sort(stable=True)

    values, indices = (x[:, :k] for x in data.sort(stable=True, descending=bool(k)))
    found = program(x=ours)
    check("the values", found[0], peers.to_numpy(values), 0)
    np.testing.assert_array_equal(found[1].numpy(), peers.to_numpy(indices))
    our_time = our_seconds(lambda: program(x=ours))
    times = {
        "torch eager": peers.torch_seconds(theirs),
        "torch in a CUDA graph": peers.torch_seconds(peers.in_cuda_graph(theirs)),
    }
    return Comparison(f"{f'{k} of ' * bool(k)}{rows} x {length}", our_time, times)
