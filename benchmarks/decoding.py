"""One token of a decoder in the shape of Llama 3.2 1B, in bfloat16, from a half-full KV cache."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import graphc
from benchmarks import peers
from benchmarks.layers import GraphcLayers
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds
from benchmarks.networks import Data, Llama, inputs_like
from benchmarks.torch_layers import TorchLayers
from graphc import nn

CACHE_LENGTH, POSITION = 2048, 1000


def our_step(model: Llama, data: Data, on: Any) -> graphc.Program:
    g, updates = graphc.Graph(), {}
    x, shape = inputs_like(g, data), (model.batch, model.key_heads, CACHE_LENGTH, model.head_dim)

    def appended(name: str, rows: graphc.Value) -> graphc.Value:
        cache = g.param(name, shape=shape, dtype="bfloat16", trainable=False)
        updates[cache] = cache.at[:, :, x["at"]].set(rows)
        return updates[cache]

    def attend(layer: int, q: Any, k: Any, v: Any) -> graphc.Value:
        is_seen = g.arange(CACHE_LENGTH) <= x["at"][:, None]
        return nn.attention(q, appended(f"keys{layer}", k), appended(f"values{layer}", v), is_seen)

    logits = model.logits(GraphcLayers("bfloat16"), x["tokens"], x["cos"], x["sin"], attend)
    return graphc.compile(logits, updates=updates, training=False, on=on)


@torch.no_grad()
def decoding(batch: int) -> Comparison:
    model = Llama(batch, 1, 16, 2048, 32, 8, 8192, 128256)
    drawn = model.data()
    data = {name: drawn[name].astype(ml_dtypes.bfloat16) for name in ("cos", "sin")}
    data |= {"tokens": drawn["tokens"], "at": np.int32([POSITION])}
    program, inputs = our_step(model, data, GPU), on_gpu(data)
    layers = TorchLayers(program.graph, "cuda", is_trained=False)
    x = {name: peers.to_torch(each, "cuda") for name, each in data.items()}

    def attend(layer: int, q: Any, k: Any, v: Any) -> torch.Tensor:
        keys = layers.params[f"keys{layer}"].index_copy_(2, x["at"], k)
        values = layers.params[f"values{layer}"].index_copy_(2, x["at"], v)
        is_seen = torch.arange(CACHE_LENGTH, device="cuda") <= x["at"][:, None, None, None]
        return functional.scaled_dot_product_attention(q, keys, values, is_seen, enable_gqa=True)

    # At batch 1 the products are GEMVs, where a tuned Inductor beats cuBLAS.
    tuning = dict.fromkeys(("max_autotune", "coordinate_descent_tuning"), batch == 1)

    @torch.compile(dynamic=False, options=tuning)
    def step() -> torch.Tensor:
        return model.logits(layers, x["tokens"], x["cos"], x["sin"], attend)

    check("the logits", program(inputs), peers.to_numpy(step()), 5e-2)
    replay = peers.in_cuda_graph(step)
    times = {"torch.compile in a CUDA graph": peers.torch_seconds(replay)}
    ours = our_seconds(lambda: program(inputs))
    return Comparison(f"batch {batch}", ours, times, program.plan().peak_bytes)
