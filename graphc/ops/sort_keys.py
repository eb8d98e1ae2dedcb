"""The keys that stand for numbers in a sort, and the op that orders them.

A key is an int64. Its high word is a code that is ordered as the numbers are. Its low word is the
number's position, and then its sign bit. So keys are distinct, and any sort of them is stable.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import TensorType
from graphc.ops.core import Value
from graphc.ops.elementwise import isnan
from graphc.ops.formula import Map
from graphc.ops.indexing import take_along_checked
from graphc.ops.passing import where
from graphc.ops.slicing import narrow

WORD = 32  # bits
_NAN = {dtypes.INT32: 0x7FC << 20, dtypes.INT64: 0x7FF8 << 48}


@dataclass(frozen=True)
class Bitcast(Map):
    """The same bits, in another type of their size."""

    name = "bitcast"
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.view(self.dtype)

    def can_fold(self, x: np.ndarray) -> bool:
        return self.dtype not in dtypes.FLOATS  # a literal NaN would lose its sign

    def lower(self, at: Element) -> Scalar:
        return Call(self.dtype, "bit_cast", (at.read(0, at.position),), takes_type=True)


@dataclass(frozen=True)
class KeySort(Op):
    """The least `keep` keys along the last axis in order, or all. Their codes have so many `bits`.

    A code of under 32 bits is not negative.
    """

    name, kind = "key_sort", Kind.ANCHOR
    bits: int
    keep: int | None = None

    def infer(self, keys: TensorType) -> TensorType:
        return keys if self.keep is None else TensorType((*keys.shape[:-1], self.keep), keys.dtype)

    def reference(self, keys: np.ndarray) -> np.ndarray:
        return np.sort(keys)[..., : self.keep]

    def simplified(self, type_: TensorType, keys: Value) -> Any:
        return keys if keys.shape[-1] == 1 else None

    def shard(self, slot: int, split: Split, keys: TensorType) -> Partition | None:
        return Partition((split,), split) if split.axis < len(keys.shape) - 1 else None


@dataclass(frozen=True)
class SortedKeys:
    """The first keys in order, of numbers of up to 32 bits."""

    keys: Value
    dtype: DType
    largest: bool

    @staticmethod
    def of(x: Value, k: Size, largest: bool) -> SortedKeys:
        bits = _code_bits(x.dtype)
        sign: Value | int = 0
        if x.dtype in dtypes.FLOATS:
            # In a register, a 16-bit float may not be rounded yet.
            wide = x.astype(dtypes.FLOAT32).astype(x.dtype).astype(dtypes.FLOAT32)
            code, sign = _signed_magnitude(wide)
            code >>= WORD - bits
        else:
            code = x.astype(dtypes.INT32) - _middle(x.dtype)
        code = (~code if largest else code) + _bias(bits)
        keys = code.astype(dtypes.INT64) << WORD | x.graph.arange(x.shape[-1]) * 2 + sign
        keep = k if isinstance(k, int) and k != x.shape[-1] else None
        ordered = x.graph.apply(KeySort(bits, keep), keys)
        return SortedKeys(narrow(ordered, x.ndim - 1, 0, k), x.dtype, largest)

    @property
    def positions(self) -> Value:
        return (self.keys & (1 << WORD) - 1) >> 1

    @property
    def values(self) -> Value:
        bits = _code_bits(self.dtype)
        code = (self.keys >> WORD).astype(dtypes.INT32) - _bias(bits)
        code = ~code if self.largest else code
        if self.dtype not in dtypes.FLOATS:
            return (code + _middle(self.dtype)).astype(self.dtype)
        word = abs(code) << WORD - bits | self.keys.astype(dtypes.INT32) << WORD - 1
        return self.keys.graph.apply(Bitcast(dtypes.FLOAT32), word).astype(self.dtype)


def in_order(x: Value, k: Size, largest: bool) -> Value:
    """Return the positions of the first k in order. 64 bits take a sort for each word."""
    if x.dtype.itemsize < 8:
        return SortedKeys.of(x, k, largest).positions
    code, last = _signed_magnitude(x)[0] if x.dtype in dtypes.FLOATS else x, x.ndim - 1
    low, high = code.astype(dtypes.INT32) ^ -(1 << WORD - 1), (code >> WORD).astype(dtypes.INT32)
    by_low = SortedKeys.of(low, x.shape[-1], largest).positions
    by_high = SortedKeys.of(take_along_checked(high, by_low, last), k, largest).positions
    return take_along_checked(by_low, by_high, last)


def _signed_magnitude(x: Value) -> tuple[Value, Value]:
    """Return integers that are ordered as floats are, with NaN above all; and the sign bits."""
    dtype = dtypes.INT64 if x.dtype == dtypes.FLOAT64 else dtypes.INT32
    word = x.graph.apply(Bitcast(dtype), x)
    magnitude, minus = word & dtypes.extremes(dtype)[1], word >> 8 * dtype.itemsize - 1
    return where(isnan(x), _NAN[dtype], (magnitude ^ minus) - minus), -minus


def _code_bits(dtype: DType) -> int:
    """A 16-bit float counts as the float32 that it widens to, without its last zeros."""
    return 9 + ml_dtypes.finfo(dtype).nmant if dtype in dtypes.FLOATS else 8 * dtype.itemsize


def _middle(dtype: DType) -> int:
    return 128 if dtype == dtypes.UINT8 else 0


def _bias(bits: int) -> int:
    return 1 << bits - 1 if bits < WORD else 0
