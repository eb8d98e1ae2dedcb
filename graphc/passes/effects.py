"""Making nodes with effects pure: random streams and running averages become updates."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.errors import Error
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.random import STREAM, Uniform
from graphc.ops.tracking import Track
from graphc.passes.rewrite import rewrite
from graphc.passes.simplify import simplify


def attach_streams(computation: Computation) -> Computation:
    """Give random nodes their state. After `simplify`, a dropout that is off counts no draw."""
    advanced: dict[str, Value] = {}

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, Uniform):
            return None
        stream = graph.apply(State(op.stream, STREAM.shape, STREAM.dtype))
        advanced[op.stream] = stream + graph.arange(2) * op.draws  # the key stays
        return graph.apply(op, stream, *operands)

    if not computation.has(Uniform):
        return computation
    draft = rewrite(computation, rule)
    draft.updates |= advanced
    return draft.finish()


def attach_averages(computation: Computation) -> Computation:
    """Make updates of running averages. One tracked twice moves twice; a user's update wins."""
    moved: dict[str, Value] = {}

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, Track):
            return None
        x, average, observed = operands
        if observed.loops:
            raise Error("running statistics cannot be updated inside a scan's step")
        key = average.op.attributes["key"]
        moved[key] = (1 - op.momentum) * moved.get(key, average) + op.momentum * observed
        return x

    if not computation.has(Track):
        return computation
    draft = rewrite(computation, rule)
    draft.updates = moved | draft.updates
    return simplify(draft.finish())
