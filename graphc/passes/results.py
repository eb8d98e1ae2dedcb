"""Giving every result a node of its own, so that it can have a buffer of its own."""

from __future__ import annotations

from graphc.ir.dag import Computation
from graphc.ir.op import Kind
from graphc.ops.movement import Reshape
from graphc.ops.passing import stop_gradient
from graphc.ops.value import Value
from graphc.passes.rewrite import rewrite


def separate_results(computation: Computation) -> Computation:
    """Results keep their bytes but not their shapes: in memory a reshape changes nothing."""
    draft = rewrite(computation)
    taken: set[Value] = set()

    def own(value: Value) -> Value:
        if isinstance(value.op, Reshape):
            (value,) = value.operands
        if value in taken or value.op.kind in (Kind.STORED, Kind.VIEW):
            with draft.graph.building(value.site):
                value = stop_gradient(value)
        taken.add(value)
        return value

    draft.updates = {name: own(value) for name, value in draft.updates.items()}
    draft.outputs = [own(value) for value in draft.outputs]
    return draft.finish()
