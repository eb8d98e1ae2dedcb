"""The forms that the compiler gives attention. No model contains them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType, TupleType
from graphc.kernels.attention.tiles import AttentionTile
from graphc.kernels.config import ceil_div
from graphc.kernels.ordered import ordered_matmul, ordered_reduce
from graphc.ops.attention import BIAS, GUARDED, KEY, VALUE, Attention, is_void

TIME_MAJOR = 0, 2, 1, 3


@dataclass(frozen=True)
class FlashAttention(Attention):
    """Attention in tiles. Results that are `time_major` have their heads and time swapped."""

    tile: AttentionTile
    time_major: tuple[bool, ...]
    stores_bias: bool = False  # since computing it would hold up the tensor cores
    split_keys: int = 0  # after so many it starts afresh, to have the bits of a `SplitAttention`

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return ordered_matmul(a, b).astype(a.dtype) if self.split_keys else a @ b

    def row_sums(self, x: np.ndarray) -> np.ndarray:
        return (
            ordered_reduce(np.add, x, -1).astype(x.dtype)
            if self.split_keys
            else super().row_sums(x)
        )

    def rereads(self, slot: int) -> bool:
        return self.stores_bias if slot == BIAS else super().rereads(slot)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TupleType:
        pairs = zip(super().infer(q, k, v, *rest).members, self.time_major, strict=True)
        return TupleType.of(
            TensorType(tuple(x.shape[axis] for axis in TIME_MAJOR), x.dtype) if is_turned else x
            for x, is_turned in pairs
        )

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs = zip(super().reference(*operands), self.time_major, strict=True)
        return tuple(x.transpose(TIME_MAJOR) if is_turned else x for x, is_turned in pairs)


@dataclass(frozen=True)
class SplitAttention(Op):
    """The online softmax of each split of the keys: its o, and then its m and its l.

    It takes query, key, value, bias, lengths and select, with a head of queries for each of keys.
    """

    name, kind, is_contraction = "split_attention", Kind.ANCHOR, True

    scale: float
    masked_rows: str
    tile: AttentionTile
    split_keys: int
    copies_async: bool  # the keys and the values, which then have aligned strides

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType) -> TensorType:
        splits = ceil_div(k.extents[2], self.split_keys)
        return TensorType((*q.shape[:3], splits, v.extents[3] + 2), dtypes.widened(q.dtype))

    def rereads(self, slot: int) -> bool:
        return slot in (KEY, VALUE)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        q, k, v = (x.astype(dtypes.widened(x.dtype), copy=False) for x in operands[:3])
        (bias, lengths, select), size = operands[3:], self.split_keys
        is_seen = (np.arange(k.shape[2]) < lengths[:, None, None, None]) & (bias != -np.inf)
        scores = np.where(is_seen, np.where(select, self.scale * (q @ k.mT), 0) + bias, -np.inf)
        splits = []
        for keys in (slice(first, first + size) for first in range(0, k.shape[2], size)):
            powers, peak = _exponentials(scores[..., keys])
            terms = powers @ v[:, :, keys], peak, powers.sum(-1, keepdims=True)
            splits.append(np.concatenate(terms, -1))
        return np.stack(splits, -2)


@dataclass(frozen=True)
class MergeSplits(Op):
    """The output of attention, from a `SplitAttention`."""

    name, kind, takes_buffers = "merge_splits", Kind.ANCHOR, True

    dtype: DType
    masked_rows: str

    def infer(self, splits: TensorType) -> TensorType:
        return TensorType((*splits.shape[:3], splits.extents[4] - 2), self.dtype)

    def reference(self, splits: np.ndarray) -> Any:
        totals = (_exponentials(splits[..., -2])[0][..., None, :] @ splits)[..., 0, :]
        void = is_void(totals[..., -1:], self.masked_rows)
        output = totals[..., :-2] * np.where(void, 0, 1 / totals[..., -1:])
        return np.where(void & (self.masked_rows == GUARDED), 0, output).astype(self.dtype)


def _exponentials(scores: np.ndarray) -> Sequence[np.ndarray]:
    """Return the exponentials of each row's scores less their maximum, and that maximum."""
    peak = scores.max(-1, keepdims=True)
    return np.exp(scores - np.where(peak == -np.inf, 0, peak)), peak
