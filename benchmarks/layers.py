"""Our side of the layers that `networks.py` is written in. `torch_layers.py` has the peer's."""

from __future__ import annotations

import graphc
from graphc import Value, nn

_SMALL_WEIGHTS = {"op": "uniform", "low": -0.03, "high": 0.03}
GROUPS = 32  # of a group norm
EPS = 1e-5


class GraphcLayers:
    relu, silu, gelu = map(staticmethod, (graphc.relu, nn.silu, graphc.gelu))
    concat, permute = map(staticmethod, (graphc.concat, graphc.permute_dims))
    dropout, cross_entropy = map(staticmethod, (nn.dropout, nn.cross_entropy))

    def __init__(self, table_dtype: str = "float32") -> None:
        self._table_dtype = table_dtype

    def dense(self, x: Value, units: int, name: str, bias: bool = True) -> Value:
        return nn.dense(x, units, bias=bias, init=_SMALL_WEIGHTS, name=name)

    def conv(self, x: Value, channels: int, size: int, name: str, stride: int = 1) -> Value:
        return nn.conv2d(x, channels, size, stride=stride, padding=size // 2, bias=False, name=name)

    def upsample(self, x: Value, channels: int, name: str) -> Value:
        return nn.conv_transpose2d(x, channels, 4, stride=2, padding=1, bias=False, name=name)

    def max_pool(self, x: Value) -> Value:
        return nn.max_pool2d(x, 3, stride=2, padding=1)

    def embedding(self, ids: Value, rows: int, width: int) -> Value:
        dtype = self._table_dtype
        return nn.embedding(ids, rows, width, dtype=dtype, init=_SMALL_WEIGHTS, name="table")

    def batch_norm(self, x: Value, name: str) -> Value:
        return nn.batch_norm(x, eps=EPS, name=name)

    def group_norm(self, x: Value, name: str) -> Value:
        return nn.group_norm(x, GROUPS, eps=EPS, name=name)

    def layer_norm(self, x: Value, name: str) -> Value:
        return nn.layer_norm(x, eps=EPS, name=name)

    def rms_norm(self, x: Value, name: str) -> Value:
        return nn.rms_norm(x, eps=EPS, name=name)

    def attention(
        self, q: Value, k: Value, v: Value, is_causal: bool = False, dropout_p: float = 0.0
    ) -> Value:
        return nn.attention(q, k, v, is_causal=is_causal, dropout_p=dropout_p)

    def sum_of_neighbours(self, x: Value, sources: Value, targets: Value) -> Value:
        return graphc.scatter_add(graphc.zeros_like(x), targets, x[sources])
