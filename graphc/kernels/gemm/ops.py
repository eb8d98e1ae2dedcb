"""The forms that the compiler gives a matrix product. No model contains them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.types import TensorType
from graphc.kernels.ordered import ordered_matmul
from graphc.ops.formula import Map
from graphc.ops.linalg import MatMul

LOW_SCALE = 1024  # see templates/include/tf32.cuh


class Engine(Enum):
    FMA = "FMA"
    MMA = "mma.sync"
    WGMMA = "wgmma"
    DIRECT = "mma.sync from registers"
    TALL = "mma.sync with b resident"
    SKINNY = "mma.sync with b streamed"

    @property
    def takes_views(self) -> bool:
        """Whether it has generated loaders. The others need operands at aligned strides."""
        return self not in (Engine.MMA, Engine.WGMMA)


@dataclass(frozen=True)
class SplitMatMul(MatMul):
    """A float32 matmul of the high and then the low float16 parts of a and b."""

    def infer(self, a: TensorType, b: TensorType, *lows: TensorType) -> TensorType:
        return TensorType(super().infer(a, b).shape, dtypes.FLOAT32)

    def reference(self, *parts: np.ndarray) -> Any:
        return super().reference(*_joined(*parts))


def _joined(*parts: np.ndarray) -> list[np.ndarray]:
    a, b, a_low, b_low = (x.astype(np.float32, copy=False) for x in parts)
    return [a + a_low / LOW_SCALE, b + b_low / LOW_SCALE]


@dataclass(frozen=True)
class Gemm(MatMul):
    """A matmul on one engine, of a and b; or of their high and then their low parts.

    Under split-K the result has the unrounded sum of each split, on a new axis.
    """

    engine: Engine = Engine.FMA
    k_per_split: int = 0
    is_staged: bool = False  # in a persistent kernel, where it may share a fusion with its like
    is_term: bool = False  # of a longer product, so that its sums stay unrounded
    is_ordered: bool = False  # it sums along k from first to last, whatever its tile

    def infer(self, a: TensorType, b: TensorType, *lows: TensorType) -> TensorType:
        whole, split_k = super().infer(a, b), -(-a.extents[-1] // self.k_per_split)
        shape = (*whole.shape[:-2], *[split_k] * (split_k > 1), *whole.shape[-2:])
        return (
            whole
            if split_k == 1 and not (self.is_term or lows)
            else TensorType(shape, dtypes.widened(whole.dtype))
        )

    def rereads(self, slot: int) -> bool:
        return (self.engine, slot) != (Engine.TALL, 0)

    def reference(self, a: np.ndarray, b: np.ndarray, *lows: np.ndarray) -> Any:
        if lows:
            a, b = _joined(a, b, *lows)
        if self.is_ordered:
            return ordered_matmul(a, b).astype(a.dtype)
        is_whole = a.shape[-1] <= self.k_per_split
        if is_whole and not self.is_term:
            return super().reference(a, b)
        a, b = (x.astype(dtypes.widened(x.dtype), copy=False) for x in (a, b))
        if is_whole:
            return a @ b
        split_k = (slice(k, k + self.k_per_split) for k in range(0, a.shape[-1], self.k_per_split))
        return np.stack([a[..., split] @ b[..., split, :] for split in split_k], -3)


@dataclass(frozen=True)
class _Float32Map(Map):
    @property
    def cost(self) -> int:
        return 4

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x

    def lower(self, at: Element) -> Scalar:
        operands = tuple(at.read(slot, at.position) for slot in range(len(at.operands)))
        return Call(at.type.dtype, self.name, operands)


class HighPart(_Float32Map):
    """The nearest TF32 number that is finite if x is, and zero only if x is."""

    name = "tf32_high"

    def reference(self, x: np.ndarray) -> Any:
        bits = x.view(np.uint32)
        magnitude = np.clip((bits & 0x7FFFFFFF) + 0x1000 & 0xFFFFE000, 0x2000, 0x7F7FE000)
        rounded = (bits & 0x80000000 | magnitude).view(np.float32)
        return np.where(np.isfinite(x) & (x != 0), rounded, x)


class LowPart(_Float32Map):
    """What x has beyond its high part, scaled."""

    name = "tf32_low"

    def reference(self, x: np.ndarray, high: np.ndarray) -> Any:
        return np.where(np.isfinite(x), (x - high) * LOW_SCALE, 0)


class Float16Unit(_Float32Map):
    """The power of two of which x is at least 2¹⁴ and under 2¹⁵; or 2⁻¹²⁶, if that is more."""

    name = "float16_unit"

    def reference(self, x: np.ndarray) -> Any:
        exponent = np.maximum(x.view(np.uint32) >> 23 & 0xFF, 15)
        return (exponent - 14 << 23).astype(np.uint32).view(np.float32)
