"""Dead code, common subexpressions, constant folding, and each op's own identities.

Every rule is exact: it keeps NaNs, infinities and the sign of zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType, TupleType
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Constant, Full, State
from graphc.passes.rewrite import CseBuilder, Draft, NodeRule, Rule, rewrite, rewrite_nodes

_LARGEST_FOLDED = 1 << 16  # elements; beyond this a kernel computes faster than the host
_LITERALS = Constant, Full


def simplify(computation: Computation, rule: Rule | None = None) -> Computation:
    """Simplify every node. What a `rule` builds is simplified in the same pass."""
    return _finished(computation, rewrite(computation, rule, into=SimplifyingBuilder()))


def simplify_nodes(computation: Computation, rule: NodeRule) -> Computation:
    """Like `simplify`, for a rule that looks at the old node."""
    return _finished(computation, rewrite_nodes(computation, rule, into=SimplifyingBuilder()))


def _finished(computation: Computation, draft: Draft) -> Computation:
    """Return the draft without the updates that change nothing."""
    dag = computation.dag
    for name, value in list(draft.updates.items()):
        is_unchanged = isinstance(value.op, State) and value.op.key == name
        if is_unchanged or dag[computation.updates[name]].type.count == 0:
            del draft.updates[name]
    return draft.finish()


def expand_composites(computation: Computation) -> Computation:
    """Leave only ops that have a NumPy reference."""
    return simplify(computation, lambda _, op, xs: op.expanded(*xs) if op.is_composite else None)


class SimplifyingBuilder(CseBuilder):
    """A builder that simplifies nodes as they are added. What it leaves meets no empty array."""

    def make(self, op: Op, operands: Sequence[Value], type_: TensorType | None) -> Value:
        type_ = type_ or op.infer(*[operand.type for operand in operands])
        if type_.count == 0 and not op.is_hint and op.uniform_value is None:
            return self.zeros(type_.shape, type_.dtype)
        simpler = None
        if type_.count and 0 in [operand.type.count for operand in operands]:
            simpler = op.on_empty(type_, *operands)
        if simpler is None and operands:
            simpler = op.simplified(type_, *operands)
        if simpler is None and operands:
            simpler = _folded(self, op, operands, type_)
        return super().make(op, operands, type_) if simpler is None else simpler


def _folded(graph: Builder, op: Op, operands: Sequence[Value], type_: TensorType) -> Value | None:
    if not isinstance(operands[0].op, _LITERALS):  # as is nearly always so
        return None
    ops = [x for operand in operands if isinstance(x := operand.op, _LITERALS)]
    if len(ops) < len(operands) or isinstance(type_, TupleType):
        return None
    if not op.can_fold(*(arrays := [each.reference() for each in ops])):
        return None
    with np.errstate(all="ignore"):
        if all(each.uniform_value is not None for each in ops):
            numbers = [array.flat[:1] for array in arrays]
            if op.is_elementwise:
                return graph.full(type_.shape, op.reference(*numbers), type_.dtype)
            if op.kind is Kind.VIEW and len(ops) == 1 and not op.pads:
                return graph.full(type_.shape, numbers[0], type_.dtype)
        largest = max(type_.count, *(operand.type.count for operand in operands))
        # A view is free, unless a slice of a constant keeps what follows from folding.
        if (op.kind is not Kind.VIEW or op.is_slice) and largest <= _LARGEST_FOLDED:
            return graph.constant(op.reference(*arrays), type_.dtype)
    return None
