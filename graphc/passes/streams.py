"""Making random nodes pure: each reads its stream's state, and the program advances it."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.builder import Builder
from graphc.ops.creation import State
from graphc.ops.random import STREAM, Uniform
from graphc.ops.value import Value
from graphc.passes.rewrite import rewrite


def attach_streams(computation: Computation) -> Computation:
    """Runs after `simplify`, so that a dropout which is switched off does not count a draw."""
    advanced: dict[str, Value] = {}

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, Uniform):
            return None
        stream = graph.apply(State(op.stream, STREAM.shape, STREAM.dtype))
        advanced[op.stream] = stream + graph.arange(2) * op.draws  # the key stays
        return graph.apply(op, stream, *operands)

    draft = rewrite(computation, rule)
    draft.updates |= advanced
    return draft.finish()
