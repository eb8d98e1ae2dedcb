"""Architectures of timm and transformers with random weights, and their way through ONNX."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

import graphc


class TextEncoder(nn.Module):
    """A model of transformers, as a function from tokens and their mask to the last states."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        # In float16 the fused form exports an ill-typed file, so only the peer gets it.
        self.model.config._attn_implementation = "eager" if torch.jit.is_tracing() else "sdpa"
        return self.model(ids, mask).last_hidden_state


def image_model(name: str, batch: int) -> tuple[nn.Module, list[Tensor]]:
    import timm

    model = timm.create_model(name)
    return model, [torch.randn(batch, *model.default_cfg["input_size"])]


def text_model(name: str, batch: int, tokens: int) -> tuple[nn.Module, list[Tensor]]:
    """Up to half of each sequence is padding."""
    import transformers

    config = transformers.AutoConfig.for_model(name)
    lengths = torch.randint(tokens // 2, tokens, (batch, 1))
    inputs = torch.randint(config.vocab_size, (batch, tokens)), torch.arange(tokens) < lengths
    return TextEncoder(transformers.AutoModel.from_config(config)), [x.long() for x in inputs]


def in_float16(model: nn.Module, inputs: list[Tensor], device: str) -> list[Tensor]:
    """Convert a model for inference, and return its inputs to match."""
    model.eval().to(device, torch.float16)
    return [x.to(device, torch.float16 if x.is_floating_point() else None) for x in inputs]


@torch.no_grad()
def export(model: nn.Module, inputs: list[Tensor], path: Path) -> None:
    """Write an ONNX file with the inputs x0, x1, … and the output y."""
    names = {"input_names": [f"x{n}" for n in range(len(inputs))], "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, tuple(inputs), str(path), opset_version=17, dynamo=False, **names)


def through_onnx(model: nn.Module, inputs: list[Tensor]) -> graphc.Graph:
    with tempfile.TemporaryDirectory() as folder:
        export(model, inputs, path := Path(folder, "model.onnx"))
        return graphc.load(path)
