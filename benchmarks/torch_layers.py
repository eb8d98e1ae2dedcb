"""PyTorch's side of the layers that `networks.py` is written in."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

import graphc
from benchmarks.layers import EPS, GROUPS
from benchmarks.peers import to_torch


class TorchLayers:
    """The layers with a graph's present params, each in the layout that PyTorch is fastest with."""

    relu, silu, gelu = map(staticmethod, (functional.relu, functional.silu, functional.gelu))
    concat, permute, dropout = map(staticmethod, (torch.cat, torch.permute, functional.dropout))

    def __init__(self, graph: graphc.Graph, device: str, is_trained: bool = True) -> None:
        self.params: dict[str, Tensor] = {}
        for name, array in graph.params.items():
            x = to_torch(array.numpy(), device)
            if name.endswith(".weight") and x.ndim == 4:
                x = x.contiguous(memory_format=torch.channels_last)
            elif x.ndim == 2 and name != "table.weight":
                x = x.T.contiguous()
            self.params[name] = x.requires_grad_(is_trained and ".running_" not in name)

    @classmethod
    def of(cls, params: dict[str, Tensor]) -> TorchLayers:
        layers = cls(graphc.Graph(), "cpu")
        layers.params = params
        return layers

    def dense(self, x: Tensor, units: int, name: str, bias: bool = True) -> Tensor:
        return functional.linear(x, *self._affine(name))

    def conv(self, x: Tensor, channels: int, size: int, name: str, stride: int = 1) -> Tensor:
        return functional.conv2d(x, *self._affine(name), stride, size // 2)

    def upsample(self, x: Tensor, channels: int, name: str) -> Tensor:
        return functional.conv_transpose2d(x, *self._affine(name), 2, 1)

    def max_pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def embedding(self, ids: Tensor, rows: int, width: int) -> Tensor:
        return functional.embedding(ids, self.params["table.weight"])

    def batch_norm(self, x: Tensor, name: str) -> Tensor:
        running = (self.params[f"{name}.running_{key}"] for key in ("mean", "var"))
        return functional.batch_norm(x, *running, *self._affine(name), training=True, eps=EPS)

    def group_norm(self, x: Tensor, name: str) -> Tensor:
        return functional.group_norm(x, GROUPS, *self._affine(name), EPS)

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._affine(name), EPS)

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.params[f"{name}.weight"], EPS)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, dropout_p: float = 0.0
    ) -> Tensor:
        return functional.scaled_dot_product_attention(
            q, k, v, None, dropout_p, is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )

    def sum_of_neighbours(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, targets, x[sources])

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())

    def _affine(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self.params[f"{name}.weight"], self.params.get(f"{name}.bias")
