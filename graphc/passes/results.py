"""Giving every result a node of its own, so that it can have a buffer of its own."""

from __future__ import annotations

from graphc.ir.dag import Computation
from graphc.ir.op import Kind
from graphc.ir.site import Site
from graphc.ops.collective import materialize
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.passes.rewrite import rewrite


def separate_results(computation: Computation) -> Computation:
    """Give each result a node. It keeps its bytes but not its shape, which memory ignores."""
    draft = rewrite(computation)
    taken: set[Value] = set()
    leaves = {op.key: x.site for x in draft.graph.values if isinstance(op := x.op, State)}

    def own(value: Value, site: Site) -> Value:
        """Return `value` or a copy, which nothing else claims and which is pinned like `site`."""
        while value.op.keeps_bytes:
            (value,) = value.operands
        is_elsewhere = site.context not in (None, value.site.context)
        if value in taken or is_elsewhere or value.op.kind in (Kind.STORED, Kind.VIEW):
            with draft.graph.building(site):
                value = materialize(value)
        taken.add(value)
        return value

    for name, value in draft.updates.items():
        is_pinned = name in leaves and leaves[name].context is not None
        draft.updates[name] = own(value, leaves[name] if is_pinned else value.site)
    draft.outputs = [own(value, value.site) for value in draft.outputs]
    return draft.finish()
