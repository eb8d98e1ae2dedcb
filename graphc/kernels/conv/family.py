"""The family of convolutions. It gives each the form that another family has kernels for."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.kernels.conv.channels import has_odd_channels, in_whole_vectors
from graphc.kernels.conv.channels_last import sink_transposes
from graphc.kernels.conv.col2im import as_col2im
from graphc.kernels.conv.implicit_gemm import implicit_gemm
from graphc.kernels.conv.phases import in_phases
from graphc.kernels.depthwise.lowering import as_depthwise
from graphc.kernels.family import Family, LoweringOptions
from graphc.ops.convolution import Convolution
from graphc.ops.core import Builder, Value
from graphc.ops.windows import Sliding
from graphc.passes.simplify import simplify


class ConvFamily(Family):
    """It leaves GEMMs, depthwise convolutions and reductions to their own families."""

    ops = (Convolution,)

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        def lowered(op: Convolution, a: Value, b: Value) -> Value:
            if op.gives == "input":
                return in_phases(op, a, b, lowered)
            if has_odd_channels(op, a):
                return in_whole_vectors(op, a, b, implicit_gemm)
            direct = None if options.is_staged else as_depthwise(op, a, b, options.card)
            return implicit_gemm(op, a, b) if direct is None else direct

        def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
            return (
                lowered(op, *operands) if isinstance(op, Convolution) else as_col2im(op, operands)
            )

        if not computation.has(Sliding):
            return computation
        return simplify(sink_transposes(computation), rule)
