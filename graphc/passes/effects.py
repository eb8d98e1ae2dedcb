"""Making nodes with effects pure: random streams and running averages become updates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.collective import Shard
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.ops.dynamic import run_time_size
from graphc.ops.passing import where
from graphc.ops.random import STREAM, Uniform, UniformDigits
from graphc.ops.scan import Scan, ScanParts
from graphc.ops.tracking import Track
from graphc.passes.rewrite import Replacement, rewrite
from graphc.passes.simplify import simplify

_THRESHOLDS = "less", "greater_equal"


def attach_streams(computation: Computation) -> Computation:
    """Give random nodes their state. After `simplify`, a dropout that is off counts no draw."""
    advanced: dict[str, Value] = {}

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, Uniform):
            return _compared_as_integers(op, *operands) if op.name in _THRESHOLDS else None
        if op.stream:
            stream = graph.apply(State(op.stream, STREAM.shape, STREAM.dtype))
            advanced[op.stream] = stream + graph.arange(2) * run_time_size(graph, op.draws)
            operands = [stream, *operands]
        draws = op.draws if isinstance(op.draws, int) else 1
        # Without its stream's name, so that layers share kernels.
        return graph.apply(replace(op, stream="", draws=draws), *operands)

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


class _Move(NamedTuple):
    """A change to a running average, which becomes `decay` times itself, plus `offset`."""

    average: Value
    decay: Any
    offset: Value

    def applied_to(self, x: Value) -> Value:
        if isinstance(self.decay, float) and self.decay == 0:
            return self.offset  # exact, also for integers and where x is not finite
        moved: Value = self.decay * x + self.offset
        return moved


def attach_averages(computation: Computation) -> Computation:
    """Make updates of running averages. One tracked twice moves twice; a user's update wins."""
    moves: list[_Move] = []

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Replacement:
        if isinstance(op, Scan):
            return _moved_in_each_step(ScanParts.of(graph, op, operands), moves)
        if not isinstance(op, Track):
            return None
        x, average, observed, *is_taken = operands
        decay: Any = 1 - op.momentum
        offset = observed if op.momentum == 1 else op.momentum * observed
        for flag in is_taken:
            decay, offset = (
                where(flag, graph.full((), decay, average.dtype), 1),
                where(flag, offset, 0),
            )
        moves.append(_Move(average, decay, offset))
        return x

    if not computation.has(Track):
        return computation
    draft, moved = rewrite(computation, rule), dict[str, Value]()
    for move in moves:
        with draft.graph.building(move.offset.site):
            key = move.average.op.attributes["key"]
            moved[key] = move.applied_to(moved.get(key, move.average))
    draft.updates = moved | draft.updates
    return simplify(draft.finish())


def _moved_in_each_step(loop: ScanParts, moves: list[_Move]) -> Replacement:
    """Compose the moves in a scan's steps into one for each average, by two further carries."""
    inside = [move for move in moves if loop.loop in move.offset.loops]
    moves[:] = [move for move in moves if loop.loop not in move.offset.loops]
    averages = list(dict.fromkeys(move.average for move in inside))
    for average in averages:
        decay = loop.carry(loop.graph.ones((), average.dtype))
        offset = loop.carry(loop.graph.zeros(average.shape, average.dtype))
        for move in (each for each in inside if each.average is average):
            decay, offset = move.decay * decay, move.applied_to(offset)
        loop.nexts += [decay, offset]
    results, composed = loop.finish_with(2 * len(averages))
    moves += map(_Move, averages, composed[::2], composed[1::2])
    return results
