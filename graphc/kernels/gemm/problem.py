"""A GEMM's sizes and engine: all that the choice of its tile rests on."""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.types import TensorType
from graphc.kernels.family import Unit
from graphc.kernels.gemm.ops import Engine, Gemm


@dataclass(frozen=True)
class GemmProblem:
    """`batch` GEMMs of (m, k) by (k, n), on one engine, with k in splits of `k_per_split`."""

    batch: int
    m: int
    k: int
    n: int
    dtype: DType
    engine: Engine
    k_per_split: int
    planes: int = 1  # of each operand: two for a high and a low part
    straddles: tuple[bool, bool] = (False, False)  # whether a's and b's rows cross cache rows
    is_ordered: bool = False  # so that no tile may slice k
    streamed: int = 0  # bytes that the epilogue loads for each element

    @staticmethod
    def plain(a: TensorType, b: TensorType) -> GemmProblem:
        *batch, m, k = a.extents
        return GemmProblem(math.prod(batch), m, k, b.extents[-1], a.dtype, Engine.FMA, k)

    @staticmethod
    def of(fusion: Fusion, node: int | None = None) -> GemmProblem:
        node = fusion.anchors[0] if node is None else node
        op = fusion.dag[node].op
        assert isinstance(op, Gemm)
        a, b, *lows = (fusion.dag[each].type for each in fusion.dag.operands(node))
        plain = GemmProblem.plain(a, b)
        sizes = plain.batch, plain.m, plain.k, plain.n
        choices = op.engine, op.k_per_split, 2 if lows else 1
        return GemmProblem(*sizes, a.dtype, *choices, is_ordered=op.is_ordered)

    @property
    def split_k(self) -> int:
        return math.ceil(self.k / self.k_per_split)

    @property
    def is_3xtf32(self) -> bool:
        """Whether it is made of three TF32 products."""
        splits_itself = self.engine in (Engine.DIRECT, Engine.SKINNY)
        return self.dtype == dtypes.FLOAT32 and (self.planes > 1 or splits_itself)

    @property
    def is_3xfp16(self) -> bool:
        """Whether it is a float32 GEMM that is made of three float16 products."""
        return self.dtype == dtypes.FLOAT16 and self.planes > 1

    @property
    def unit(self) -> Unit:
        if self.engine is Engine.FMA:
            return Unit.fma(self.dtype)
        if self.is_3xfp16:
            return Unit.TENSOR_3XFP16
        if self.dtype == dtypes.FLOAT32:
            return Unit.TENSOR_SPLIT if self.is_3xtf32 else Unit.TENSOR_TF32
        return Unit.TENSOR_64 if self.dtype == dtypes.FLOAT64 else Unit.TENSOR_16

    @property
    def result(self) -> DType:
        return self.dtype if self.split_k == self.planes == 1 else dtypes.widened(self.dtype)

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        split = f", split-K {self.split_k}" if self.split_k > 1 else ""
        return f"{batch}{self.m} x {self.k} x {self.n}{split}"
