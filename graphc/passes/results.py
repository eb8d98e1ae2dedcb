"""Giving every result a node of its own, so that it can have a buffer of its own."""

from __future__ import annotations

from graphc.ir.dag import Computation
from graphc.ir.op import Kind
from graphc.ir.site import Site
from graphc.ops.collective import Materialize, here
from graphc.ops.creation import State
from graphc.ops.movement import Reshape
from graphc.ops.value import Value
from graphc.passes.rewrite import rewrite


def separate_results(computation: Computation) -> Computation:
    """Results keep their bytes but not their shapes: in memory a reshape changes nothing."""
    draft = rewrite(computation)
    taken: set[Value] = set()
    leaves = {op.key: x.site for x in draft.graph.values if isinstance(op := x.op, State)}

    def own(value: Value, site: Site) -> Value:
        """`value`, or a copy of it, that nothing else claims and that is pinned like `site`."""
        while isinstance(value.op, Reshape | Materialize):
            (value,) = value.operands
        is_elsewhere = site.context not in (None, value.site.context)
        if value in taken or is_elsewhere or value.op.kind in (Kind.STORED, Kind.VIEW):
            with draft.graph.building(site):
                value = here(value)
        taken.add(value)
        return value

    for name, value in draft.updates.items():
        is_pinned = name in leaves and leaves[name].context is not None
        draft.updates[name] = own(value, leaves[name] if is_pinned else value.site)
    draft.outputs = [own(value, value.site) for value in draft.outputs]
    return draft.finish()
