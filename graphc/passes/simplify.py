"""Dead code, common subexpressions, constants and identities.

Every rule is exact: it keeps NaNs, infinities and the sign of zero. That is why x * 0 and
x + 0 are not among them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType
from graphc.loops.op import Emit, Loop
from graphc.ops import elementwise
from graphc.ops.attention import Attention
from graphc.ops.builder import Builder
from graphc.ops.collective import Materialize, Shard
from graphc.ops.creation import Constant, Full, Like, State
from graphc.ops.formula import Elementwise, Map
from graphc.ops.indexing import CheckedIndex, Scatter, Take
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Broadcast, Reshape, Transpose, permute_dims, reshape
from graphc.ops.passing import Cast, Copy, Where
from graphc.ops.reduce import CumulativeSum, Reduce
from graphc.ops.scan import Pick, Scan
from graphc.ops.scatter_rows import ScatterRows, SegmentSum, Sort
from graphc.ops.slicing import Concat, Narrow, Overlay, concat, narrow
from graphc.ops.value import Value
from graphc.ops.windows import Sliding
from graphc.passes.rewrite import CseBuilder, Rule, rewrite

_CONSTANTS = Constant, Full
_NEVER_FOLDED = Like, Shard, Materialize, Scan, Loop  # a hint would be lost
_LARGEST_FOLDED = 1 << 16  # elements; beyond this a kernel computes faster than the host


def simplify(computation: Computation, rule: Rule | None = None) -> Computation:
    """With a `rule`, what it builds is simplified in the same pass."""
    dag = computation.dag
    draft = rewrite(computation, rule, into=SimplifyingBuilder())
    for name, value in list(draft.updates.items()):
        is_unchanged = isinstance(value.op, State) and value.op.key == name
        if is_unchanged or dag[computation.updates[name]].type.count == 0:
            del draft.updates[name]
    return draft.finish()


class SimplifyingBuilder(CseBuilder):
    """Applies the rules as nodes are added, so what a rule builds is simplified in turn."""

    def make(self, op: Op, operands: Sequence[Value]) -> Value:
        type_ = op.infer(*(operand.type for operand in operands))
        for rule in _RULES if operands else (_empty,):
            if (simpler := rule(self, op, operands, type_)) is not None:
                return simpler
        return super().make(op, operands)


def _empty(graph: Builder, op: Op, operands: Sequence[Value], type_: TensorType) -> Value | None:
    """After this rule no kernel meets an empty array."""
    if type_.count == 0:
        return (
            None if isinstance(op, Full | Like | Shard) else graph.zeros(type_.shape, type_.dtype)
        )
    if 0 not in [operand.type.count for operand in operands]:
        return None
    match op:
        case Reduce():
            return graph.full(type_.shape, op.identity(type_.dtype), type_.dtype)
        case Attention() if 0 in (operands[0].shape[2], operands[2].size):
            return graph.zeros(type_.shape, type_.dtype)
        case MatMul() | Sliding():
            return graph.zeros(type_.shape, type_.dtype)
        case Concat(axis):
            return concat([part for part in operands if part.size != 0], axis)
        case Overlay() | Scatter() | ScatterRows():
            return operands[0]
        case Take():  # of a context that holds none of the rows
            return graph.zeros(type_.shape, type_.dtype)
    return None


def _fold(graph: Builder, op: Op, operands: Sequence[Value], type_: TensorType) -> Value | None:
    ops = [x for operand in operands if isinstance(x := operand.op, _CONSTANTS)]
    if len(ops) < len(operands) or op.is_composite or isinstance(op, _NEVER_FOLDED):
        return None
    if isinstance(op, CheckedIndex) and not op.admits(ops[0].reference()):
        return None  # it must fail when it runs
    with np.errstate(all="ignore"):
        if all(isinstance(each, Full) for each in ops):
            numbers = [each.reference().flat[:1] for each in ops]
            if isinstance(op, Map):
                return graph.full(type_.shape, op.reference(*numbers), type_.dtype)
            if op.kind is Kind.VIEW and len(ops) == 1 and not op.pads:
                return graph.full(type_.shape, numbers[0], type_.dtype)
        largest = max(type_.count, *(operand.type.count for operand in operands))
        # A view is free, unless a slice of a constant keeps what follows from folding.
        if (op.kind is not Kind.VIEW or isinstance(op, Narrow)) and largest <= _LARGEST_FOLDED:
            return graph.constant(op.reference(*(each.reference() for each in ops)), type_.dtype)
    return None


def _movement(graph: Builder, op: Op, operands: Sequence[Value], type_: TensorType) -> Value | None:
    if isinstance(op, Map):
        return None
    x = operands[0]
    match op, x.op:
        case Reshape() | Broadcast() | Reduce(), _ if type_ == x.type:
            return x
        case Narrow(step=1), _ if type_ == x.type:
            return x
        case CumulativeSum(axis), _ if x.shape[axis] == 1:
            return x
        case Sort(), _ if x.size == 1:
            return x
        case SegmentSum(), _ if x.size == 1:
            return operands[1]
        case Take(), Full(fill_value=number):
            return graph.full(type_.shape, number, type_.dtype)
        case Overlay(step=1), _ if type_ == operands[1].type:
            return operands[1]
        case Reshape(shape), Reshape():
            return reshape(x.operands[0], shape)
        case Transpose(axes), Transpose(earlier):
            return permute_dims(x.operands[0], [earlier[axis] for axis in axes])
        case Narrow(axis, start, step, size), Narrow(inner_axis, first, stride) if (
            axis == inner_axis
        ):
            return narrow(x.operands[0], axis, first + start * stride, size, step * stride)
    return None


def _algebra(graph: Builder, op: Op, operands: Sequence[Value], type_: TensorType) -> Value | None:
    numbers = [own.fill_value if isinstance(own := x.op, Full) else None for x in operands]
    match op:
        case Elementwise():
            return _arithmetic(op.name, operands, numbers)
        case Materialize() | Shard() | Emit():
            return None
        case Pick(number) if isinstance(scan := operands[0].op, Scan) and scan.length == 0:
            return operands[0].operands[number]
        case Copy():
            return operands[0]
        case Where() if numbers[0] is not None:
            return operands[1 if numbers[0] else 2]
        case Where() if operands[1] is operands[2]:
            return operands[1]
        case Cast(dtype) if isinstance(operands[0].op, Cast):
            (source,), through = operands[0].operands, operands[0].dtype
            # A widened 16-bit float may be an unrounded intermediate, which this cast must round.
            is_lossless = np.can_cast(source.dtype, through) and source.dtype.itemsize < 8
            if is_lossless and source.dtype not in dtypes.HALVES:
                return source.astype(dtype)
    return None


def _arithmetic(name: str, operands: Sequence[Value], numbers: Sequence[Any]) -> Value | None:
    x = operands[0]
    match name, numbers:
        case ("multiply" | "divide" | "pow", [_, 1]) | ("positive", _):
            return x
        case "multiply", [1, _]:
            return operands[1]
        case "subtract", [_, 0 as zero] if math.copysign(1, zero) > 0:
            return x
        case "bitwise_xor", [_, 0]:
            return x
        case "negative", _ if x.op.name == "negative":
            return x.operands[0]
        case "pow", [_, 2]:
            return elementwise.square(x)
        case "pow", [_, 0.5]:  # as in NumPy, where (-inf) ** 0.5 is therefore NaN
            return elementwise.sqrt(x)
        case "divide", [_, float(divisor)] if _has_exact_inverse(divisor):
            return elementwise.multiply(x, 1 / divisor)
    return None


def _has_exact_inverse(number: float) -> bool:
    """Whether it is a power of two that even float16 can invert."""
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent - 1) <= 14


_RULES = (_empty, _algebra, _fold, _movement)
