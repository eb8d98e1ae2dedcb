"""Attention, on our fused op wherever that covers the arguments."""

from __future__ import annotations

from typing import Any

from graphc.frontends.onnx.ops.shapes import pad_axis
from graphc.frontends.onnx.table import OnnxNode, translates
from graphc.frontends.onnx.tensors import as_dtype
from graphc.ir import dtypes
from graphc.nn import attention
from graphc.ops.core import Value
from graphc.ops.movement import swapaxes
from graphc.ops.passing import where
from graphc.ops.slicing import concat


@translates("Attention")
def attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    node: OnnxNode,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Any:
    is_wider = softmax_precision is not None and as_dtype(softmax_precision) == dtypes.FLOAT64
    if softcap or is_wider or node.wants(3) or not q.dtype == k.dtype == v.dtype:
        return NotImplemented
    is_flat = q.ndim == 3
    if is_flat:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    offset: Any = 0  # of the first query among the keys
    if past_key is not None:
        k, v, offset = concat([past_key, k], 2), concat([past_value, v], 2), past_key.shape[2]
    if lengths is not None:
        offset = lengths.reshape(-1, 1, 1, 1) - q.shape[2]
    ahead = q.graph.arange(k.shape[2]) - (q.graph.arange(q.shape[2])[:, None] + offset)
    is_triangle = bool(is_causal) and past_key is None and lengths is None
    rules = [ahead <= 0] if is_causal and not is_triangle else []
    rules += [ahead <= right_window_size] if right_window_size >= 0 else []
    rules += [ahead >= -left_window_size] if left_window_size >= 0 else []
    y = attention(
        q, k, v, _joined(mask, rules, k), is_causal=is_triangle, lengths=lengths, scale=scale
    )
    if is_flat:
        y = swapaxes(y, 1, 2).reshape(y.shape[0], y.shape[2], y.shape[1] * y.shape[3])
    return y, k, v


def _heads(x: Value, count: int) -> Value:
    return swapaxes(x.reshape(*x.shape[:2], count, x.shape[2] // count), 1, 2)


def _joined(mask: Value | None, rules: list[Value], k: Value) -> Value | None:
    """Combine a mask, which may be shorter than the keys, with `rules` of what may be seen."""
    hidden = False if mask is None or mask.dtype == dtypes.BOOL else -float("inf")
    if mask is not None:
        mask = mask.astype(k.dtype) if mask.dtype in dtypes.INTEGERS else mask
        mask = pad_axis(mask, mask.ndim - 1, 0, k.shape[2] - mask.shape[-1], fill=hidden)
    for rule in rules:
        mask = rule if mask is None else where(rule, mask, hidden)
    return mask
