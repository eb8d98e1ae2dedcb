"""A training step of GPT-2: bfloat16 products, float32 weights, and AdamW."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

import graphc
from benchmarks import models, peers
from benchmarks.measure import GPU, Comparison, check, our_seconds
from examples.gpt2 import GPT2


def torch_logits(
    model: GPT2, params: Mapping[str, torch.Tensor], tokens: torch.Tensor
) -> torch.Tensor:
    def dense(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, params[f"{name}.weight"].T, params[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(
            x, x.shape[2:], params[f"{name}.weight"], params[f"{name}.bias"]
        )

    x = functional.embedding(tokens, params["wte.weight"]) + params["wpe.weight"][: tokens.shape[1]]
    for name in (f"h.{layer}" for layer in range(model.n_layer)):
        packed = dense(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        heads = packed.unflatten(2, (3, model.n_head, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"{name}.attn.c_proj")
        hidden = dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        x = x + dense(functional.gelu(hidden, approximate="tanh"), f"{name}.mlp.c_proj")
    return norm(x, "ln_f") @ params["wte.weight"].T


def torch_step(
    model: GPT2,
    ours: graphc.Graph,
    tokens: torch.Tensor,
    targets: torch.Tensor,
    compiles: bool,
    rate: float = 1e-3,
) -> Callable[[], torch.Tensor]:
    """From the weights that our graph has now."""
    device = tokens.device
    params = {
        name: torch.tensor(x.numpy(), device=device, requires_grad=True)
        for name, x in ours.params.items()
    }
    adamw = torch.optim.AdamW(params.values(), rate, fused=True, capturable=tokens.is_cuda)

    def loss() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            logits = torch_logits(model, params, tokens)
            return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward = torch.compile(loss, dynamic=False) if compiles else loss

    def step() -> torch.Tensor:
        adamw.zero_grad()
        (value := forward()).backward()
        adamw.step()
        return value.detach()

    return step


def gpt2(batch: int, time: int, vocabulary: int) -> Comparison:
    model = GPT2(vocab_size=vocabulary)
    tokens, targets = torch.randint(model.vocab_size, (2, batch, time), device="cuda")
    given = {"tokens": tokens, "targets": targets}
    inputs = {name: graphc.array(peers.to_numpy(x.int()), on=GPU) for name, x in given.items()}
    program = models.gpt2_step(GPU, model, batch, time)
    before = torch.cuda.memory_allocated()
    step = torch_step(model, program.graph, tokens, targets, compiles=True)
    check(
        "gpt2", [float(program(inputs)) for _ in range(5)], [float(step()) for _ in range(5)], 2e-3
    )
    torch.cuda.reset_peak_memory_stats()
    theirs = {"torch.compile": peers.torch_seconds(step, 5)}
    peaks = program.plan().peak_bytes, torch.cuda.max_memory_allocated() - before
    theirs["torch.compile in a CUDA graph"] = peers.torch_seconds(peers.in_cuda_graph(step), 5)
    return Comparison(
        f"{batch} x {time}, {vocabulary} words",
        our_seconds(lambda: program(inputs), 5),
        theirs,
        *peaks,
    )
