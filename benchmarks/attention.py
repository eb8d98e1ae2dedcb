"""Causal attention in bfloat16, against PyTorch's fused backends."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds

_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def attention(shape: tuple[int, ...], with_gradients: bool) -> Comparison:
    def theirs(*arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y = torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=True)
        return torch.autograd.grad(y, arrays, arrays[0]) if with_gradients else (y,)

    arrays = [
        torch.randn(shape, dtype=torch.bfloat16, device="cuda").requires_grad_() for _ in "qkv"
    ]
    inputs = {
        name: graphc.array(peers.to_numpy(x), on=GPU) for name, x in zip("qkv", arrays, strict=True)
    }
    program = models.attention(GPU, shape, with_gradients)
    expected = theirs(*(x[-1:, -1:].detach().double().requires_grad_() for x in arrays))
    for actual, wanted in zip(program(inputs), expected, strict=True):
        check("attention", actual[-1, -1], peers.to_numpy(wanted[0, 0]), 8e-3)
    times = {}
    for name, backend in _BACKENDS.items():
        with sdpa_kernel(backend):
            times[name] = peers.torch_seconds(peers.in_cuda_graph(lambda: theirs(*arrays)))
    ours = our_seconds(lambda: program(inputs)[0])
    return Comparison(" x ".join(map(str, shape)), ours, times, program.plan().peak_bytes)
