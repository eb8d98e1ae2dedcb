"""Attention and its gradients, as ops that never store the scores of all queries and keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.sharding import REPLICATED, Partition, Split
from graphc.ir.types import TensorType, TupleType, same_shape
from graphc.ops import reduce
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.creation import zeros_like
from graphc.ops.elementwise import exp, log
from graphc.ops.movement import repeat, reshape
from graphc.ops.operation import operation
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import wide_float
from graphc.ops.tuples import GetTupleElement, TupleOp, element, elements

# The results of the three ops, by the names that a model file `gives`.
FORWARD, DQ, DKV = ("output", "normalizer", "residual"), ("query",), ("key", "value")
QUERY, KEY, VALUE, BIAS, LENGTHS, GRAD, LSE, DELTA, RESIDUAL = range(9)  # operands' slots
_ROWS_AT_ONCE = 256  # of the reference's scores


@dataclass(frozen=True)
class Attention(TupleOp):
    """softmax(scale * query @ key.mT + bias) @ value, on (batch, heads, time, size); or its VJP.

    A key is masked where the bias is -inf, from its sequence's length on, and if `is_causal`, after
    the query. `FORWARD` also gives each query's logsumexp (lse), or inf if all its keys are masked,
    and the residual that rounding took from that, which matters beside large scores or masks.
    `DQ` and `DKV` also take the output's gradient, the lse, sum(grad * output) and the residual.
    """

    name, is_contraction = "fused_attention", True

    results: tuple[str, ...]
    scale: float
    is_causal: bool

    def element_arguments(self, number: int) -> dict[str, Any]:
        return {"gives": self.results[number], "scale": self.scale, "is_causal": self.is_causal}

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TupleType:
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
        wanted += [] if self.results == FORWARD else [output, *[lse] * 3]
        pairs = zip(rest, wanted, strict=False)
        if len(rest) != len(wanted) or not all(
            a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in pairs
        ):
            raise Error(f"the further operands must be {', '.join(map(str, wanted))}")
        return TupleType.of({FORWARD: (output, lse, lse), DQ: (q,), DKV: (k, v)}[self.results])

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        types = Attention.infer(self, *(TensorType(x.shape, x.dtype) for x in operands)).members
        q, k, v = (x.astype(dtypes.widened(x.dtype), copy=False) for x in operands[:3])
        results, group = [np.zeros(x.extents, q.dtype) for x in types], q.shape[1] // k.shape[1]
        k, v = (np.repeat(x, group, 1) for x in (k, v))
        for rows, p, lse, residual in self._weights(q, k, *operands[BIAS : LENGTHS + 1]):
            if self.results == FORWARD:
                terms = [p @ v[rows[0]], lse[..., 0], residual[..., 0]]
            else:
                grad = operands[GRAD][rows].astype(q.dtype)
                ds = self.scale * p * (grad @ v[rows[0]].mT - operands[DELTA][rows][..., None])
                terms = [ds @ k[rows[0]]] if self.results == DQ else [ds.mT @ q[rows], p.mT @ grad]
            for result, term in zip(results, terms, strict=True):
                if self.results == DKV:
                    result[rows[0]] += term.reshape(-1, group, *term.shape[1:]).sum(1)
                else:
                    result[rows] = term
        return tuple(x.astype(type_.dtype) for x, type_ in zip(results, types, strict=True))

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

    def simplified_element(self, number: int, type_: TensorType, *operands: Value) -> Any:
        is_empty = 0 in (operands[QUERY].shape[2], operands[VALUE].size)
        return operands[QUERY].graph.zeros(type_.shape, type_.dtype) if is_empty else None

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        if (self.results, out.op) != (FORWARD, GetTupleElement(0)) or slot == BIAS:
            return NotImplemented if slot <= GRAD else None
        lse, residual = (element(out.operands[0], number) for number in (1, 2))
        delta = reduce.sum(wide_float(grad) * wide_float(out), -1)
        op = replace(self, results=DQ if slot == QUERY else DKV)
        rows = map(stop_gradient, (lse, delta, residual))
        return element(out.graph.apply(op, *operands, grad, *rows), int(slot == VALUE))

    def vmap(self, q: Examples, *rest: Examples) -> list[Value]:
        results = q.value.graph.apply(self, *(x.merged(0) for x in (q, *rest)))
        return [q.unmerged(result, 0) for result in elements(results)]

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
        return Partition(shardings[: len(operands)], shared if self.results == DKV else own)

    def rereads(self, slot: int) -> bool:
        return slot in (QUERY, KEY, VALUE, GRAD)

    def expanded(self, *operands: Value) -> list[Value]:
        """Build the results from ordinary ops, whose memory grows with queries times keys."""
        q, k, v = map(wide_float, operands[:3])
        group, dtype = q.shape[1] // k.shape[1], operands[QUERY].dtype
        k, v = (repeat(x, group, 1) if group != 1 else x for x in (k, v))
        p, lse, residual = self.weights(q, k, *operands[BIAS : LENGTHS + 1])
        if self.results == FORWARD:
            return [(p @ v).astype(dtype), lse[..., 0], residual[..., 0]]
        grad = wide_float(operands[GRAD])
        dp = grad @ v.mT
        ds = self.scale * p * (dp - reduce.sum(p * dp, -1, keepdims=True))
        if self.results == DQ:
            return [(ds @ k).astype(dtype)]
        heads = *operands[KEY].shape[:2], group
        terms = (a.mT @ b for a, b in ((ds, q), (p, grad)))
        return [reduce.sum(reshape(x, (*heads, *x.shape[2:])), 2).astype(dtype) for x in terms]

    def weights(self, q: Value, k: Value, bias: Value, lengths: Value) -> tuple[Value, ...]:
        """Build the softmax, its lse and the residual, given keys for each head of queries."""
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
    if gives not in (known := [*FORWARD, *DQ, *DKV]):
        raise unknown("result", gives, known)
    if len(arrays) < 3 or {x.dtype for x in arrays[:3]} not in [{x} for x in dtypes.FLOATS]:
        raise Error("query, key and value must be floats of one type")
    if len(arrays) == RESIDUAL:  # the residual may be left out
        arrays = [*arrays, zeros_like(arrays[LSE])]
    results = next(each for each in (FORWARD, DQ, DKV) if gives in each)
    op = Attention(results, float(scale), bool(is_causal))
    return element(arrays[0].graph.apply(op, *arrays), results.index(gives))
