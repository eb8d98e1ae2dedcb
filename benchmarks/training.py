"""A step of AdamW on each of the `networks`, against torch.compile in a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable

import torch

import graphc
from benchmarks import peers
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds
from benchmarks.networks import LEARNING_RATE, Network
from benchmarks.torch_layers import TorchLayers


def torch_step(network: Network, graph: graphc.Graph, device: str) -> Callable[[], torch.Tensor]:
    """Return the peer's step, from the params that `graph` has now. On a GPU it is compiled."""
    layers, is_gpu = TorchLayers(graph, device), device == "cuda"
    tensors = {name: peers.to_torch(x, device) for name, x in network.data().items()}
    trained = [x for x in layers.params.values() if x.requires_grad]
    adamw = torch.optim.AdamW(trained, LEARNING_RATE, fused=True, capturable=is_gpu)

    @torch.compile(dynamic=False, disable=not is_gpu)
    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=network.precision == "bfloat16"):
            return network.loss(layers, **tensors)

    def step() -> torch.Tensor:
        adamw.zero_grad()
        (value := loss()).backward()
        adamw.step()
        return value.detach()

    return step


def training(network: Network) -> Comparison:
    torch.backends.cudnn.benchmark = True
    program, inputs = network.step(GPU), on_gpu(network.data())
    step = torch_step(network, program.graph, "cuda")
    ours, theirs = ([float(each()) for _ in range(4)] for each in (lambda: program(inputs), step))
    check(str(network), ours, theirs, network.tolerance)
    torch.cuda.reset_peak_memory_stats()  # the first steps also held what cuDNN's trials took
    step()
    peaks = program.plan().peak_bytes, torch.cuda.max_memory_allocated()
    replay = peers.in_cuda_graph(step)
    times = {"torch.compile in a CUDA graph": peers.torch_seconds(replay, 5)}
    return Comparison(str(network), our_seconds(lambda: program(inputs), 5), times, *peaks)
