"""One token of a decoder in the shape of a Llama, in bfloat16, from a half-full KV cache."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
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


def llama_1b(batch: int, time: int = 1) -> Llama:
    return Llama(batch, time, 16, 2048, 32, 8, 8192, 128256)


def inputs_of(model: Llama) -> Data:
    drawn = model.data()
    data = {name: drawn[name].astype(ml_dtypes.bfloat16) for name in ("cos", "sin")}
    return data | {"tokens": drawn["tokens"], "at": np.int32([POSITION])}


def step_of(model: Llama, data: Data) -> tuple[graphc.Value, dict[graphc.Value, graphc.Value]]:
    """Build the logits and the caches' updates: of one token, or of a prompt with no cache."""
    g, updates = graphc.Graph(), {}
    x, shape = inputs_like(g, data), (model.batch, model.key_heads, CACHE_LENGTH, model.head_dim)

    def appended(name: str, rows: graphc.Value) -> graphc.Value:
        cache = g.param(name, shape=shape, dtype="bfloat16", trainable=False)
        updates[cache] = cache.at[:, :, x["at"]].set(rows)
        return updates[cache]

    def attend(layer: int, q: Any, k: Any, v: Any) -> graphc.Value:
        if model.time > 1:
            return nn.attention(q, k, v, is_causal=True)
        is_seen = g.arange(CACHE_LENGTH) <= x["at"][:, None]
        return nn.attention(q, appended(f"keys{layer}", k), appended(f"values{layer}", v), is_seen)

    return model.logits(GraphcLayers("bfloat16"), x["tokens"], x["cos"], x["sin"], attend), updates


def our_step(model: Llama, data: Data, on: Any) -> graphc.Program:
    logits, updates = step_of(model, data)
    return graphc.compile(logits, updates=updates, training=False, on=on)


def bandwidth(program: graphc.Program, seconds: float) -> str:
    """Say how fast a step reads its dense layers' weights and the filled part of its caches."""
    shares = {"table": 0, "keys": POSITION / CACHE_LENGTH, "values": POSITION / CACHE_LENGTH}
    params = program.graph.params.items()
    nbytes = sum(x.nbytes * shares.get(re.split(r"[\d.]", name)[0], 1) for name, x in params)
    return f"{nbytes / seconds / 1e12:.2f} TB/s"


def _with_equal_layers(model: Llama, bits: int | None, **options: Any) -> graphc.Program:
    """Compile a step whose layers all have the first's weights, which saves minutes of drawing."""
    (logits, updates), (first, _) = (
        step_of(x, inputs_of(x)) for x in (model, replace(model, layers=1))
    )
    for graph in (logits.graph, first.graph) if bits else ():
        graph.quantize(bits)
    program = graphc.compile(logits, updates=updates, training=False, on=GPU, **options)
    own = {name: graphc.array(x, on=GPU) for name, x in first.graph.params.items()}
    logits.graph.params.update({x: own[re.sub(r"\d+", "0", x)] for x in logits.graph.params})
    return program


def quantized(bits: int) -> Comparison:
    """Set a model in the shape of Llama 3.1 8B against itself in bfloat16."""
    model = Llama(1, 1, 32, 4096, 32, 8, 14336, 128256)
    packed, plain = (_with_equal_layers(model, each) for each in (bits, None))
    inputs, one = on_gpu(inputs_of(model)), _with_equal_layers(replace(model, layers=1), bits)
    check(
        "a layer",
        one(inputs),
        _with_equal_layers(replace(model, layers=1), None)(inputs),
        8 / 2**bits,
    )
    packed(inputs), plain(inputs)
    ours, theirs = (our_seconds(functools.partial(x, inputs)) for x in (packed, plain))
    case = f"int{bits}, {bandwidth(packed, ours)}"
    return Comparison(
        case, ours, {f"bfloat16, {bandwidth(plain, theirs)}": theirs}, packed.plan().peak_bytes
    )


def invariant(batch: int, time: int) -> Comparison:
    """Set `batch_invariant=True` against the default."""
    model = llama_1b(batch, time)
    programs = [_with_equal_layers(model, None, batch_invariant=each) for each in (True, False)]
    inputs = on_gpu(inputs_of(model))
    actual, expected = (x(inputs)[0, :8] for x in programs)
    check("the logits", actual, expected, 5e-2)
    ours, default = (our_seconds(functools.partial(x, inputs)) for x in programs)
    return Comparison(f"{batch} x {time}", ours, {"the default": default})


@torch.no_grad()
def decoding(batch: int) -> Comparison:
    data = inputs_of(model := llama_1b(batch))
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
    return Comparison(
        f"batch {batch}, {bandwidth(program, ours)}", ours, times, program.plan().peak_bytes
    )
