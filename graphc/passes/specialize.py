"""Binding what is known only at a call: named sizes, and whether this is training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.builder import Builder
from graphc.ops.creation import IsTraining
from graphc.ops.value import Value
from graphc.passes.rewrite import rewrite


def specialize(computation: Computation, sizes: Mapping[str, int], training: bool) -> Computation:
    """Types are inferred afresh, which catches sizes that turn out not to fit."""

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value:
        if isinstance(op, IsTraining):
            return graph.constant(training)
        return graph.apply(op.bound(sizes), *operands)

    return rewrite(computation, rule).finish()
