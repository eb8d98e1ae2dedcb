"""Making nodes with effects pure: random streams and running averages become updates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.collective import Shard
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.dynamic import run_time_size
from graphc.ops.random import STREAM, Uniform, UniformDigits
from graphc.ops.tracking import Track
from graphc.passes.rewrite import rewrite
from graphc.passes.simplify import simplify

_THRESHOLDS = "less", "greater_equal"


def attach_streams(computation: Computation) -> Computation:
    """Give random nodes their state. After `simplify`, a dropout that is off counts no draw."""
    advanced: dict[str, Value] = {}

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, Uniform):
            return _compared_as_integers(op, *operands) if op.name in _THRESHOLDS else None
        stream = graph.apply(State(op.stream, STREAM.shape, STREAM.dtype))
        advanced[op.stream] = stream + graph.arange(2) * run_time_size(graph, op.draws)
        draws = op.draws if isinstance(op.draws, int) else 1
        # Without its stream's name, so that layers share kernels.
        return graph.apply(replace(op, stream="", draws=draws), stream, *operands)

    if not computation.has(Uniform):
        return computation
    draft = rewrite(computation, rule)
    draft.updates |= advanced
    return draft.finish()


def _compared_as_integers(op: Op, x: Value, threshold: Value) -> Value | None:
    """Compare a draw's digits with a constant, as dropout does."""
    hints = [x.op] if isinstance(x.op, Shard) else []
    draw, number = x.operands[0] if hints else x, threshold.op.uniform_value
    if type(draw.op) is not Uniform or x.dtype != dtypes.FLOAT32:
        return None
    if number is None or not 0 <= number <= 1:
        return None
    digits = x.graph.apply(UniformDigits(**draw.op.attributes), *draw.operands)
    for hint in hints:
        digits = x.graph.apply(hint, digits)
    least = math.ceil(number * UniformDigits.scale)
    return x.graph.apply(op, digits, x.graph.full(x.shape, least, digits.dtype))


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
