"""A skinny GEMM, and the ops that its kernel computes on the way. No model contains them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.kernels.gemm.ops import Gemm
from graphc.kernels.gemm.skinny.tiles import SkinnyTile
from graphc.ops.quantization import Dequantize
from graphc.ops.reduce import Reduce


@dataclass(frozen=True)
class SkinnyGemm(Gemm):
    tile: SkinnyTile = field(kw_only=True)
    has_fixed_b: bool = False  # no update changes what b is made from


class PackedWeights(Dequantize):
    """A skinny GEMM's b, which is expanded in registers."""

    name, is_inlined, takes_buffers = "packed_weights", True, True


@dataclass(frozen=True)
class RowStatistic(Op):
    """A reduction of each row on the way to a, as in a norm. Each block computes it for itself."""

    name, kind = "row_statistic", Kind.MAP
    is_inlined = is_recomputed = reads_once = True

    reduction: Reduce

    def infer(self, x: TensorType) -> TensorType:
        return self.reduction.infer(x)

    def reference(self, x: np.ndarray) -> Any:
        return self.reduction.reference(x)
