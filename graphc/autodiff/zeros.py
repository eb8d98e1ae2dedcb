"""Keeping gradients that are known to be zero away from infinite slopes, where 0 * inf is NaN.

A gradient is known to have zeros behind whatever leaves elements out by construction: a slice, a
gather, a constant mask, a scan's carry, or a guard against NaNs. Only where such a gradient can
meet a slope that is not finite does its VJP get a select, so most graphs get none.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from enum import Flag, auto

from graphc.ir import dtypes
from graphc.ir.op import Kind
from graphc.ir.types import TupleType
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Constant, Full, Input, Iota, IsTraining, Like, is_training
from graphc.ops.custom import CustomMap
from graphc.ops.elementwise import isnan
from graphc.ops.formula import Elementwise
from graphc.ops.gelu import Gelu
from graphc.ops.linalg import MatMul
from graphc.ops.literals import behind_moves, literal
from graphc.ops.passing import Where, where
from graphc.ops.random import Uniform
from graphc.ops.reduce import Prod
from graphc.ops.scan import ScanStep
from graphc.ops.tracking import Track
from graphc.ops.tuples import GetTupleElement

_LOGS = frozenset("log log2 log10".split())
# Each has a pole, an edge to its domain, or an overflow within reach.
_SINGULAR = _LOGS.union(
    """acos acosh asin atan2 atanh cosh divide exp expm1 log1p pow reciprocal remainder rsqrt sinh
    sqrt""".split()
)
_WITHOUT_FACTOR = frozenset("add subtract negative positive relu maximum minimum".split())
_LARGEST_EPSILON = 0.01


class Zeros(Flag):
    """What is known of a gradient. Of a sum, that is what is known of all its terms."""

    SOMEWHERE = auto()
    IN_TRAINING = auto()
    IN_EVALUATION = auto()


DENSE = Zeros(0)


class Fact(Flag):
    """What the ops that make a value say of it."""

    VARIES = auto()  # it depends on more than constants and positions
    UNSAFE = auto()  # an input or a singular function makes it, with no product in between
    TESTS_FINITENESS = auto()


class KnownZeros:
    """The facts of a graph's nodes, gathered as the graph grows."""

    def __init__(self, graph: Builder) -> None:
        self._graph, self._facts = graph, list[Fact]()

    def left_by(self, out: Value, slot: int) -> Zeros:
        """Return the zeros that the VJP of `out` makes by itself, for one operand."""
        op, operands = out.op, out.operands
        match op:
            case Where() if isinstance(behind_moves(operands[0]).op, IsTraining):
                return Zeros.IN_EVALUATION if slot == 1 else Zeros.IN_TRAINING
            case Where():
                facts = self._of(operands[0])
                is_guard = Fact.TESTS_FINITENESS in facts or _is_softmax(operands[slot])
                return Zeros.SOMEWHERE if is_guard or Fact.VARIES not in facts else DENSE
            case Elementwise() if op.name == "multiply":
                return Zeros.SOMEWHERE if self._is_mask(operands[1 - slot]) else DENSE
        return Zeros.SOMEWHERE if op.leaves_out(slot) else DENSE

    def kept(self, zeros: Zeros, grad: Value, out: Value, slot: int, term: Value) -> Value:
        """Return `term`, which the VJP of `out` made of `grad`, with the known zeros kept zero."""
        if not zeros or not self._may_be_steep(out, slot):
            return term
        if Zeros.IN_TRAINING in zeros:
            return where(is_training(self._graph), 0, term)
        if Zeros.IN_EVALUATION in zeros:
            return where(is_training(self._graph), term, 0)
        if out.op.kind is Kind.ANCHOR:
            return term
        # Beside a finite slope the term stays, since its own derivative need not be zero.
        return where(isnan(term) & (grad == 0), 0, term)

    def _is_mask(self, factor: Value) -> bool:
        source = behind_moves(factor)
        if isinstance(op := source.op, Constant):
            return not op.value.all()
        if (number := literal(source)) is not None:
            return number == 0
        return source.ndim > 0 and Fact.VARIES not in self._of(source)

    def _may_be_steep(self, out: Value, slot: int) -> bool:
        op, operands = out.op, out.operands
        if isinstance(op, MatMul) or op.name == "multiply":
            return Fact.UNSAFE in self._of(operands[1 - slot])
        if op.name == "divide" and literal(operands[1]):
            return False
        is_nonlinear = isinstance(op, Elementwise | Gelu | Prod) and (
            op.name not in _WITHOUT_FACTOR
        )
        return _is_singular(out) or (is_nonlinear and Fact.UNSAFE in self._of(out))

    def _of(self, value: Value) -> Fact:
        for each in self._graph.values[len(self._facts) : value.node + 1]:
            self._facts.append(self._derived(each))
        return self._facts[value.node]

    def _derived(self, value: Value) -> Fact:
        op, operands, facts = value.op, value.operands, Fact(0)
        if isinstance(op, Constant | Full | Iota | Like | ScanStep):
            return facts
        for operand in operands[:1] if isinstance(op, Track) else operands:
            facts |= self._facts[operand.node]
        if not operands or isinstance(op, Uniform):
            facts |= Fact.VARIES
        holds_floats = value.dtype in dtypes.FLOATS or isinstance(value.type, TupleType)
        if op.is_contraction or not holds_floats:
            facts &= ~Fact.UNSAFE
        elif isinstance(op, Input) or (_is_singular(value) and not _has_epsilon(value)):
            facts |= Fact.UNSAFE
        if value.dtype in dtypes.FLOATS or isinstance(op, GetTupleElement):
            return facts & ~Fact.TESTS_FINITENESS
        return facts | Fact.TESTS_FINITENESS if _tests_finiteness(value) else facts


def _is_singular(value: Value) -> bool:
    op = value.op
    if not isinstance(op, Elementwise) or op.name not in _SINGULAR:
        return isinstance(op, CustomMap)
    last = value.operands[-1]
    if op.name == "divide":
        return not (literal(last) or isinstance(behind_moves(last).op, Full))
    return not (op.name == "pow" and (power := literal(last)) and power > 0 and power % 1 == 0)


def _has_epsilon(value: Value) -> bool:
    """Whether an epsilon keeps the value from its pole, as in 1 / sqrt(variance + eps)."""
    if value.op.name not in ("sqrt", "rsqrt", "divide", "reciprocal"):
        return False
    x = behind_moves(value.operands[-1])
    x = x.operands[0] if x.op.name == "sqrt" else x
    return x.op.name == "add" and any(0 < (literal(y) or 0) <= _LARGEST_EPSILON for y in x.operands)


def _tests_finiteness(value: Value) -> bool:
    if value.op.name in ("equal", "not_equal", "less", "greater", "less_equal", "greater_equal"):
        a, b = value.operands
        return a is b or any(math.isinf(literal(x) or 0) for x in (a, b))
    return value.op.name in ("isnan", "isinf", "isfinite")


def _is_softmax(value: Value) -> bool:
    """Whether it is a softmax. That is NaN in a masked row, so a mask behind it is a guard."""
    shares = behind_moves(value)
    if shares.op.name not in ("multiply", "divide") or shares.operands[0].op.name != "exp":
        return False
    return any(x.op.name == "sum" for x in _with_operands(behind_moves(shares.operands[1])))


def _with_operands(value: Value) -> list[Value]:
    return [value, *value.operands]


def flat_at_zero(values: Iterable[Value], affected: Container[int]) -> set[Value]:
    """Find which of `values`, given in order, are zero only at an extremum, like sums of squares.

    So zero is a subgradient there of their roots, which are norms, and of their logarithms.
    """
    flat: set[Value] = set()
    for value in values:
        if _is_flat_at_zero(value, flat, affected):
            flat.add(value)
    return flat


def _is_flat_at_zero(value: Value, flat: Container[Value], affected: Container[int]) -> bool:
    operands = value.operands
    match value.op.name, operands:
        case "square" | "abs" | "relu", _:
            return True
        case "exp", [x]:  # but a softmax's terms, shifted by their maximum, never sum to zero
            shift = behind_moves(x.operands[1]) if x.op.name == "subtract" else x
            return [y.op.name for y in _with_operands(shift)] != ["stop_gradient", "max"]
        case "maximum", _ if 0 in map(literal, operands):
            return True
        case "pow", [x, power]:
            return x in flat or (literal(power) or 1) % 2 == 0
        case "multiply", [a, b]:
            return a is b or all(x in flat or x.node not in affected for x in operands)
        case "divide", [a, b]:
            return a in flat and b.node not in affected
        case "matmul", [a, b]:
            is_dot = value.shape[-2:] == (1, 1) and behind_moves(a) is behind_moves(b)
            return is_dot or all(x in flat or x.node not in affected for x in operands)
        case "where", [_, *choices]:
            return all(x in flat or x.node not in affected for x in choices)
        case "add" | "maximum" | "minimum" | "concat" | "overlay", _:
            return all(x in flat or literal(x) == 0 for x in operands)
        case "sqrt" | "astype" | "sum" | "cumulative_sum" | "max" | "min" | "take", [x, *_]:
            return x in flat
    return value.op.kind is Kind.VIEW and bool(operands) and operands[0] in flat


def is_steep_at_zero(out: Value) -> bool:
    """Whether it is a root or a logarithm of its first operand."""
    if out.op.name == "pow":
        return (power := literal(out.operands[1])) is None or 0 < power < 1
    return isinstance(out.op, Elementwise) and (out.op.name == "sqrt" or out.op.name in _LOGS)
