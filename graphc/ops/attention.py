"""Attention and its gradients, as ops that never store the scores of all queries and keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.sharding import REPLICATED, Partition, Sharding, Split
from graphc.ir.types import Shape, TensorType, TupleType, same_shape
from graphc.ops import reduce
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.creation import zeros_like
from graphc.ops.elementwise import exp, log
from graphc.ops.movement import broadcast_to, repeat, reshape
from graphc.ops.operation import operation
from graphc.ops.passing import stop_gradient, where
from graphc.ops.reduce import wide_float
from graphc.ops.tuples import GetTupleElement, TupleOp, element, elements

# The results of the four ops, by the names that a model file `gives`.
FORWARD, DQ, DKV = ("output", "normalizer", "residual"), ("query",), ("key", "value")
DBIAS = ("bias",)
QUERY, KEY, VALUE, BIAS, LENGTHS, GRAD, LSE, DELTA, RESIDUAL = range(9)  # operands' slots
SELECT, KEEP, GAIN = -3, -2, -1
# What a row gives if it sees no key: zeros; NaN, as a softmax does; or zeros, and for any NaN too.
ZEROS, NAN, GUARDED = MASKED_ROWS = "zeros", "nan", "guarded"
LARGEST_HEAD = 256  # whose sums fit the registers. Others are computed as the `expanded` form.
_ROWS_AT_ONCE = 256  # of the reference's scores


@dataclass(frozen=True)
class Attention(TupleOp):
    """softmax(scale * query @ key.mT + bias) @ value, on (batch, heads, time, size); or its VJP.

    A key is masked where the bias is -inf, from its sequence's length on, and if `is_causal`, after
    the query. `FORWARD` also gives each query's logsumexp (lse), or inf if all its keys are masked,
    and the residual that rounding took from that, which matters beside large scores or masks.
    The gradients also take the output's gradient, the lse, sum(grad * output) and the residual.

    All end with three operands. Where `SELECT` is false, a score is its bias alone. Dropout zeros
    the weights where `KEEP` is false, and multiplies each sequence's by its `GAIN`.
    """

    name, is_contraction = "fused_attention", True

    results: tuple[str, ...]
    scale: float
    is_causal: bool
    masked_rows: str

    def element_arguments(self, number: int) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("scale", "is_causal", "masked_rows")}
        return {"gives": self.results[number], **options}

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
        bias, mask = (TensorType((*rows, k.shape[2]), dtype) for dtype in (wide, dtypes.BOOL))
        wanted = [bias, TensorType(rows[:1], dtypes.INT32)]
        wanted += [] if self.results == FORWARD else [output, *[lse] * 3]
        wanted += [mask, mask, TensorType(rows[:1], wide)]
        pairs = zip(rest, wanted, strict=False)
        if len(rest) != len(wanted) or not all(
            a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in pairs
        ):
            raise Error(f"the further operands must be {', '.join(map(str, wanted))}")
        types = {FORWARD: (output, lse, lse), DQ: (q,), DKV: (k, v), DBIAS: (bias,)}
        return TupleType.of(types[self.results])

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        types = Attention.infer(self, *(TensorType(x.shape, x.dtype) for x in operands)).members
        q, k, v = (x.astype(dtypes.widened(x.dtype), copy=False) for x in operands[:3])
        results, group = [np.zeros(x.extents, q.dtype) for x in types], q.shape[1] // k.shape[1]
        k, v = (np.repeat(x, group, 1) for x in (k, v))
        for rows, p, lse, residual in self._reference_weights(q, k, operands):
            batch, keep = rows[0], operands[KEEP][rows]
            dropped = np.where(keep, p, 0) * operands[GAIN][batch]
            if self.results == FORWARD:
                terms = [self.matmul(dropped, v[batch]), lse[..., 0], residual[..., 0]]
            else:
                grad = operands[GRAD][rows].astype(q.dtype)
                dp = np.where(keep, grad @ v[batch].mT, 0) * operands[GAIN][batch]
                terms = [dbias := p * (dp - operands[DELTA][rows][..., None])]
                ds = np.where(operands[SELECT][rows], self.scale * dbias, 0)
                terms = [ds @ k[batch]] if self.results == DQ else terms
                terms = [ds.mT @ q[rows], dropped.mT @ grad] if self.results == DKV else terms
            for result, term in zip(results, terms, strict=True):
                if self.results == DKV:
                    result[batch] += term.reshape(-1, group, *term.shape[1:]).sum(1)
                else:
                    result[rows] = term
        return tuple(x.astype(type_.dtype) for x, type_ in zip(results, types, strict=True))

    def _reference_weights(
        self, q: np.ndarray, k: np.ndarray, operands: Sequence[np.ndarray]
    ) -> Iterator[tuple[Any, np.ndarray, np.ndarray, np.ndarray]]:
        keys, queries = np.arange(k.shape[2]), np.arange(q.shape[2])[:, None]
        bias, lengths, select = (operands[slot] for slot in (BIAS, LENGTHS, SELECT))
        for batch, first in np.ndindex(len(q), -(-len(queries) // _ROWS_AT_ONCE)):
            rows = batch, slice(None), slice(first * _ROWS_AT_ONCE, (first + 1) * _ROWS_AT_ONCE)
            ends = np.minimum(lengths[batch], queries[rows[2]] + 1 if self.is_causal else len(keys))
            products = self.scale * self.matmul(q[rows], k[batch].mT)
            scores = np.where(select[rows], products, 0) + bias[rows]
            scores = np.where((keys < ends) & (bias[rows] != -np.inf), scores, -np.inf)
            peak = np.nan_to_num(scores.max(-1, keepdims=True), nan=np.nan, posinf=np.inf, neginf=0)
            total = self.row_sums(powers := np.exp(scores - peak))
            void = is_void(total, self.masked_rows)
            lse = peak + np.log(total)
            residual = np.where(void, 0, peak - lse + np.log(total))
            yield rows, np.where(void, 0, powers / total), np.where(void, np.inf, lse), residual

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Multiply, for the reference."""
        return np.asarray(a @ b)

    def row_sums(self, x: np.ndarray) -> np.ndarray:
        """Sum the last axis, for the reference."""
        return np.asarray(x.sum(-1, keepdims=True))

    def simplified_element(self, number: int, type_: TensorType, *operands: Value) -> Any:
        is_empty = 0 in (operands[QUERY].shape[2], operands[VALUE].size)
        return operands[QUERY].graph.zeros(type_.shape, type_.dtype) if is_empty else None

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        if (self.results, out.op) != (FORWARD, GetTupleElement(0)) or slot > BIAS:
            return NotImplemented if slot <= GRAD or slot == len(operands) + GAIN else None
        lse, residual = (element(out.operands[0], number) for number in (1, 2))
        delta = reduce.sum(wide_float(grad) * wide_float(out), -1)
        op = replace(self, results=(DQ, DKV, DKV, DBIAS)[slot])
        rows = map(stop_gradient, (lse, delta, residual))
        results = out.graph.apply(op, *operands[:SELECT], grad, *rows, *operands[SELECT:])
        return element(results, int(slot == VALUE))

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
        rest = [own] * (len(operands) - 6)
        shardings: tuple[Sharding, ...] = own, shared, shared, own, REPLICATED, *rest, REPLICATED
        return Partition(shardings, shared if self.results == DKV else own)

    def rereads(self, slot: int) -> bool:
        return slot in (QUERY, KEY, VALUE) or (slot == GRAD and self.results != FORWARD)

    def regenerated(self, operands: Sequence[int]) -> Sequence[int]:
        return [operands[KEEP]]

    def expanded(self, *operands: Value) -> list[Value]:
        """Build the results from ordinary ops, whose memory grows with queries times keys."""
        q, k, v = map(wide_float, operands[:3])
        group, dtype = q.shape[1] // k.shape[1], operands[QUERY].dtype
        k, v = (repeat(x, group, 1) if group != 1 else x for x in (k, v))
        p, lse, residual = self._weights(q, k, operands)

        def dropped(x: Value) -> Value:
            return where(operands[KEEP], x, 0) * operands[GAIN][:, None, None, None]

        if self.results == FORWARD:
            return [(dropped(p) @ v).astype(dtype), lse[..., 0], residual[..., 0]]
        grad = wide_float(operands[GRAD])
        dp = dropped(grad @ v.mT)
        dbias = p * (dp - reduce.sum(p * dp, -1, keepdims=True))
        ds = where(operands[SELECT], self.scale * dbias, 0)
        if self.results != DKV:
            return [(ds @ k).astype(dtype) if self.results == DQ else dbias]
        heads = *operands[KEY].shape[:2], group
        terms = (a.mT @ b for a, b in ((ds, q), (dropped(p), grad)))
        return [reduce.sum(reshape(x, (*heads, *x.shape[2:])), 2).astype(dtype) for x in terms]

    def _weights(self, q: Value, k: Value, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Build the softmax, its lse and the residual, given keys for each head of queries."""
        bias, lengths, select = (operands[slot] for slot in (BIAS, LENGTHS, SELECT))
        keys, queries = (q.graph.arange(x.shape[2], dtype=dtypes.INT32) for x in (k, q))
        is_seen = (keys < lengths[:, None, None, None]) & (bias != -np.inf)
        is_seen = is_seen & (keys <= queries[:, None]) if self.is_causal else is_seen
        scores = where(is_seen, where(select, self.scale * (q @ k.mT), 0) + bias, -np.inf)
        peak, powers = shifted_exponentials(scores)
        total = reduce.sum(powers, -1, keepdims=True)
        void = is_void(total, self.masked_rows)
        return where(void, 0, powers / where(void, np.inf, total)), *lse_and_residual(
            peak, total, void
        )


def shifted_exponentials(scores: Value) -> tuple[Value, Value]:
    """Return each row's maximum, or zero if it is all masked, and exp(scores - that)."""
    peak = stop_gradient(reduce.peak(scores, -1))
    peak = where(peak == -np.inf, 0, peak)
    return peak, exp(scores - peak)


def lse_and_residual(peak: Value, total: Value, void: Value) -> tuple[Value, Value]:
    logarithm = log(where(void, np.inf, total))
    lse = peak + logarithm
    return where(void, np.inf, lse), where(void, 0, peak - lse + logarithm)


def is_void(total: Any, masked_rows: str) -> Any:
    """Whether a row gives zeros, from the sum of its exponentials, which is never negative."""
    return {ZEROS: total == 0, NAN: total < 0, GUARDED: ~(total > 0)}[masked_rows]


def attend(
    op: Attention,
    arrays: Sequence[Value],
    bias: Value | float = 0.0,
    lengths: Value | None = None,
    select: Value | bool = True,
    keep: Value | bool = True,
    gain: Value | float = 1.0,
) -> Value:
    """Build the output from query, key and value. The other operands are cast and broadcast."""
    q, k, _ = arrays
    scores, wide = (*q.shape[:3], k.shape[2]), dtypes.widened(q.dtype)

    def spread(x: Any, shape: Shape, dtype: dtypes.DType) -> Value:
        is_value = isinstance(x, Value)
        return broadcast_to(x.astype(dtype), shape) if is_value else q.graph.full(shape, x, dtype)

    counts = spread(k.shape[2] if lengths is None else lengths, scores[:1], dtypes.INT32)
    masks = (spread(x, scores, dtypes.BOOL) for x in (select, keep))
    rest = spread(bias, scores, wide), counts, *masks, spread(gain, scores[:1], wide)
    return element(q.graph.apply(op, *arrays, *rest), 0)


@operation
def fused_attention(
    arrays: Sequence[Value], gives: str, scale: float, is_causal: bool, masked_rows: str = ZEROS
) -> Value:
    """The primitive behind `attention` and its gradients."""
    if gives not in (known := [*FORWARD, *DQ, *DKV, *DBIAS]):
        raise unknown("result", gives, known)
    if masked_rows not in MASKED_ROWS:
        raise unknown("result of masked rows", masked_rows, MASKED_ROWS)
    if len(arrays) < 3 or {x.dtype for x in arrays[:3]} not in [{x} for x in dtypes.FLOATS]:
        raise Error("query, key and value must be floats of one type")
    results = next(each for each in (FORWARD, DQ, DKV, DBIAS) if gives in each)
    # The residual may be left out, and so may the three operands that follow it.
    if results != FORWARD and len(arrays) == RESIDUAL:
        arrays = [*arrays, zeros_like(arrays[LSE])]
    if len(arrays) == (GRAD if results == FORWARD else RESIDUAL + 1):
        graph, bias = arrays[0].graph, arrays[BIAS]
        everywhere = graph.ones(bias.shape, dtypes.BOOL)
        arrays = [*arrays, everywhere, everywhere, graph.ones(bias.shape[:1], bias.dtype)]
    op = Attention(results, float(scale), bool(is_causal), masked_rows)
    return element(arrays[0].graph.apply(op, *arrays), results.index(gives))
