"""Giving every result a node of its own, so that it can have a buffer of its own."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.dag import Computation
from graphc.ir.op import Kind
from graphc.ir.site import Site
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.creation import State
from graphc.passes.rewrite import Draft, rewrite_nodes


def separate_results(computation: Computation) -> Computation:
    """Give each result a node. It keeps its bytes but not its shape, which memory ignores."""
    draft = _separate_stored_views(computation)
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


def _separate_stored_views(computation: Computation) -> Draft:
    """Copy a view that one op needs in memory, if another's tiles address what lies behind it."""
    dag, addressed = computation.dag, set[int]()
    for node in reversed(computation.live_nodes()):
        for slot, operand in enumerate(dag.operands(node)):
            if dag[operand].op.kind is Kind.VIEW and (
                node in addressed or dag[node].op.rereads(slot)
            ):
                addressed.add(operand)

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        if not ((op := dag[node].op).takes_buffers or op.writes_in_place):
            return None
        pairs = zip(dag.operands(node), operands, strict=True)
        return graph.apply(op, *(materialize(x) if old in addressed else x for old, x in pairs))

    return rewrite_nodes(computation, rule)
