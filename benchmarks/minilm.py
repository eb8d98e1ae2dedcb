"""An encoder in the shape of all-MiniLM-L6-v2, brought in through ONNX: float32."""

from __future__ import annotations

import copy
import math
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import graphc
from benchmarks import peers
from benchmarks.measure import GPU, Comparison, check, our_seconds

WORDS, POSITIONS, WIDTH, HEADS, LAYERS = 30522, 512, 384, 12, 6
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, eps=1e-12) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            each(x).view(*x.shape[:2], HEADS, WIDTH // HEADS).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        # The file has attention written out, as the published one does. The peer gets it fused.
        if torch.jit.is_tracing():
            scores = q @ k.transpose(2, 3) / math.sqrt(WIDTH // HEADS) + mask
            mixed = scores.softmax(-1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        x = self.norms[0](x + self.out(mixed.transpose(1, 2).reshape(x.shape)))
        return self.norms[1](x + self.down(functional.gelu(self.up(x))))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions, self.types = (
            nn.Embedding(rows, WIDTH) for rows in (WORDS, POSITIONS, 2)
        )
        self.norm = nn.LayerNorm(WIDTH, eps=1e-12)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, ids: Tensor, is_token: Tensor, types: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.types(types) + self.positions.weight[: ids.shape[1]])
        mask = (1 - is_token[:, None, None].to(x.dtype)) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, mask)
        return x


def sentences(batch: int, tokens: int) -> tuple[Tensor, ...]:
    """Up to a quarter of each is padding."""
    ids = torch.randint(WORDS, (batch, tokens))
    lengths = torch.randint(3 * tokens // 4, tokens + 1, (batch, 1))
    return ids, (torch.arange(tokens) < lengths).long(), torch.zeros_like(ids)


def imported(encoder: Encoder) -> graphc.Graph:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder,
            sentences(2, 16),
            path := str(Path(folder, "minilm.onnx")),
            input_names=list(INPUTS),
            output_names=["states"],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in INPUTS},
            opset_version=14,
            dynamo=False,
        )
        return graphc.load(path)


@torch.no_grad()
def minilm(batch: int, tokens: int) -> Comparison:
    torch.manual_seed(0)
    encoder = Encoder().eval()
    program = graphc.compile(imported(encoder)["states"], on=GPU)
    reference = copy.deepcopy(encoder.cuda()).double()
    case, theirs = f"batch {batch}, {tokens} tokens", [x.cuda() for x in sentences(batch, tokens)]
    ours = {name: graphc.array(x.cpu(), on=GPU) for name, x in zip(INPUTS, theirs, strict=True)}
    check(case, program(ours), peers.to_numpy(reference(*theirs)), 1e-5)
    replay = peers.frozen(encoder, *theirs)
    times = peers.timed(peers.torch_modes(lambda: encoder(*theirs))) | {
        peers.FROZEN: peers.torch_seconds(replay)
    }
    our_time = our_seconds(lambda: program(ours))
    return Comparison(case, our_time, times, program.plan(batch=batch, tokens=tokens).peak_bytes)
