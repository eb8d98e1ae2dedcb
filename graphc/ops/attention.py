"""Attention and its gradients, as ops that never store the scores of all queries and keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.op import Kind, Op
from graphc.ir.sharding import REPLICATED, Partition, Split
from graphc.ir.types import TensorType, same_shape
from graphc.ops import reduce
from graphc.ops.creation import zeros_like
from graphc.ops.elementwise import exp, log
from graphc.ops.movement import repeat, reshape
from graphc.ops.operation import operation
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import wide_float
from graphc.ops.value import Value

STATISTICS = "normalizer", "residual"  # of each query's softmax
# What one kernel gives together. The last three are the gradients of those operands.
KERNELS = ("output", *STATISTICS), ("query",), ("key", "value")
QUERY, KEY, VALUE, BIAS, LENGTHS, GRAD, LSE, DELTA, RESIDUAL = range(9)  # operands' slots
_ROWS_AT_ONCE = 256  # of the reference's scores


@dataclass(frozen=True)
class Attention(Op):
    """softmax(scale * query @ key.mT + bias) @ value, on (batch, heads, time, size).

    A key is masked where the bias is -inf, from its sequence's length on, and if `is_causal`, after
    the query. The `lse` is the logarithm of the softmax's divisor, or inf if that is zero.
    Its `residual` is what rounding took from it, which matters beside large scores or masks.
    A gradient also takes that of the output, the normalizer, sum(grad * output) and the residual.
    """

    name, kind = "fused_attention", Kind.ANCHOR

    gives: str
    scale: float
    is_causal: bool
    is_time_major: bool = False  # the compiler may swap the result's heads and time

    @property
    def arguments(self) -> dict[str, Any]:
        return {"gives": self.gives, "scale": self.scale, "is_causal": self.is_causal}

    @property
    def siblings(self) -> tuple[str, ...]:
        return next(each for each in KERNELS if self.gives in each)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TensorType:
        if {len(x.shape) for x in (q, k, v)} != {4}:
            raise Error("query, key and value must be (batch, heads, time, size)")
        rows, wide = q.shape[:3], dtypes.widened(q.dtype)
        if not same_shape((q.shape[0], *k.shape), (k.shape[0], *v.shape[:3], q.shape[3])):
            raise Error(
                "the keys must match the values' batch, heads and time, and the queries' size"
            )
        if q.shape[1] != k.shape[1] and (not k.shape[1] or int(q.shape[1]) % int(k.shape[1])):
            raise Error(f"{q.shape[1]} heads of queries cannot share {k.shape[1]} heads of keys")
        output, lse = TensorType((*rows, v.shape[3]), q.dtype), TensorType(rows, wide)
        wanted = [TensorType((*rows, k.shape[2]), wide), TensorType(rows[:1], dtypes.INT32)]
        wanted += [] if self.gives in KERNELS[0] else [output, *[lse] * 3]
        pairs = zip(rest, wanted, strict=False)
        if len(rest) != len(wanted) or not all(
            a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in pairs
        ):
            raise Error(f"the further operands must be {', '.join(map(str, wanted))}")
        result = {"output": output, "query": q, "key": k, "value": v}.get(self.gives, lse)
        batch, heads, time, *size = result.shape
        return (
            TensorType((batch, time, heads, *size), result.dtype) if self.is_time_major else result
        )

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        type_ = replace(self, is_time_major=False).infer(
            *(TensorType(x.shape, x.dtype) for x in operands)
        )
        q, k, v = (x.astype(dtypes.widened(x.dtype), copy=False) for x in operands[:3])
        result, group = np.zeros(type_.extents, q.dtype), q.shape[1] // k.shape[1]
        k, v = (np.repeat(x, group, 1) for x in (k, v))
        for rows, weights, *statistics in self._weights(q, k, *operands[BIAS : LENGTHS + 1]):
            if self.gives in STATISTICS:
                result[rows] = statistics[STATISTICS.index(self.gives)][..., 0]
                continue
            if self.gives == "output":
                result[rows] = weights @ v[rows[0]]
                continue
            grad = operands[GRAD][rows].astype(q.dtype)
            ds = self.scale * weights * (grad @ v[rows[0]].mT - operands[DELTA][rows][..., None])
            if self.gives == "query":
                result[rows] = ds @ k[rows[0]]
            else:
                terms = ds.mT @ q[rows] if self.gives == "key" else weights.mT @ grad
                result[rows[0]] += terms.reshape(-1, group, *terms.shape[1:]).sum(1)
        return (result.swapaxes(1, 2) if self.is_time_major else result).astype(type_.dtype)

    def _weights(
        self, q: np.ndarray, k: np.ndarray, bias: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[Any, np.ndarray, np.ndarray, np.ndarray]]:
        keys, queries = np.arange(k.shape[2]), np.arange(q.shape[2])[:, None]
        for batch, first in np.ndindex(len(q), -(-len(queries) // _ROWS_AT_ONCE)):
            rows = batch, slice(None), slice(first * _ROWS_AT_ONCE, (first + 1) * _ROWS_AT_ONCE)
            ends = np.minimum(lengths[batch], queries[rows[2]] + 1 if self.is_causal else len(keys))
            is_seen = (keys < ends) & (bias[rows] != -np.inf)
            scores = np.where(is_seen, self.scale * (q[rows] @ k[batch].mT) + bias[rows], -np.inf)
            peak = np.nan_to_num(scores.max(-1, keepdims=True), nan=np.nan, neginf=0)
            total = (powers := np.exp(scores - peak)).sum(-1, keepdims=True)
            total[total == 0] = np.inf
            lse = peak + np.log(total)
            residual = np.where(total == np.inf, 0, peak - lse + np.log(total))
            yield rows, powers / total, lse, residual

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        if self.gives != "output" or slot == BIAS:
            return NotImplemented if slot <= GRAD else None
        lse, residual = (
            out.graph.apply(replace(self, gives=each), *operands) for each in STATISTICS
        )
        delta = reduce.sum(wide_float(grad) * wide_float(out), -1)
        op = replace(self, gives=("query", "key", "value")[slot])
        rows = map(stop_gradient, (lse, delta, residual))
        return out.graph.apply(op, *operands, grad, *rows)

    def shard(self, slot: int, split: Split, *operands: TensorType) -> Partition | None:
        if split.axis == 0:
            return Partition((split,) * len(operands), split)
        group = operands[QUERY].extents[1] // operands[KEY].extents[1]
        unit = 1 if slot in (KEY, VALUE) else group
        if split.axis > 1 or any(size % unit for size in split.sizes):
            return None
        shared = Split(1, tuple(size // unit for size in split.sizes))
        own = Split(1, tuple(size * group for size in shared.sizes))
        shardings = own, shared, shared, own, REPLICATED, own, own, own, own
        return Partition(shardings[: len(operands)], shared if self.gives in KERNELS[2] else own)

    def rereads(self, slot: int) -> bool:
        return slot in (QUERY, KEY, VALUE, GRAD)

    def expanded(self, *operands: Value) -> Value:
        """By ordinary ops, whose memory grows with queries times keys."""
        q, k, v = map(wide_float, operands[:3])
        group = q.shape[1] // k.shape[1]
        k, v = (repeat(x, group, 1) if group != 1 else x for x in (k, v))
        weights, *statistics = self.weights(q, k, *operands[BIAS : LENGTHS + 1])
        if self.gives in STATISTICS:
            return statistics[STATISTICS.index(self.gives)][..., 0]
        if self.gives == "output":
            return (weights @ v).astype(operands[0].dtype)
        grad = wide_float(operands[GRAD])
        changes = grad @ v.mT
        ds = self.scale * weights * (changes - reduce.sum(weights * changes, -1, keepdims=True))
        if self.gives == "query":
            return (ds @ k).astype(operands[0].dtype)
        terms = ds.mT @ q if self.gives == "key" else weights.mT @ grad
        grouped = reshape(terms, (*operands[KEY].shape[:2], group, *terms.shape[2:]))
        return reduce.sum(grouped, 2).astype(operands[0].dtype)

    def weights(self, q: Value, k: Value, bias: Value, lengths: Value) -> tuple[Value, ...]:
        """The softmax and its `STATISTICS`, given a head of keys for each head of queries."""
        keys, queries = (q.graph.arange(x.shape[2], dtype=dtypes.INT32) for x in (k, q))
        is_seen = (keys < lengths[:, None, None, None]) & (bias != -np.inf)
        is_seen = is_seen & (keys <= queries[:, None]) if self.is_causal else is_seen
        scores = where(is_seen, self.scale * (q @ k.mT) + bias, -np.inf)
        peak = stop_gradient(reduce.peak(scores, -1))
        peak = where(peak == -np.inf, 0, peak)
        total = reduce.sum(powers := exp(scores - peak), -1, keepdims=True)
        total = where(total == 0, np.inf, total)
        lse = peak + log(total)
        return powers / total, lse, where(total == np.inf, 0, peak - lse + log(total))


@operation
def fused_attention(arrays: Sequence[Value], gives: str, scale: float, is_causal: bool) -> Value:
    """The primitive behind `attention` and its gradients."""
    if gives not in (known := [each for kernel in KERNELS for each in kernel]):
        raise unknown("result", gives, known)
    if len(arrays) < 3 or {x.dtype for x in arrays[:3]} not in [{x} for x in dtypes.FLOATS]:
        raise Error("query, key and value must be floats of one type")
    if len(arrays) == RESIDUAL:  # the residual may be left out
        arrays = [*arrays, zeros_like(arrays[LSE])]
    return arrays[0].graph.apply(Attention(gives, float(scale), bool(is_causal)), *arrays)
