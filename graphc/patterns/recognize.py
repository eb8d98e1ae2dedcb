"""The patterns, behind the one function that both gradients and the compiler call.

A gradient flows through what is recognized, and the compiler later puts the same nodes in the
place of the composition. CSE then joins the two.
"""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ops.core import Value
from graphc.patterns.attention import as_attention
from graphc.patterns.gelu import as_gelu
from graphc.patterns.norms import as_product_with_rsqrt

_PATTERNS = {
    "matmul": [as_attention],
    "multiply": [as_gelu],
    "divide": [as_gelu, as_product_with_rsqrt],
}


def recognized(x: Value) -> Value | None:
    """Build a faster value that equals x to within rounding, if x ends a known composition."""
    for pattern in _PATTERNS.get(x.op.name, ()) if x.dtype in dtypes.FLOATS else ():
        if (faster := pattern(x)) is not None:
            pins = {x.graph.dag[node].site.context for node in replaced_nodes(x, faster)[0]}
            return faster if len(pins - {None}) <= 1 else None
    return None


def replaced_nodes(x: Value, faster: Value) -> tuple[set[int], list[int]]:
    """Return the nodes of a composition, and the older ones that its faster form is made from."""
    dag = x.graph.dag
    sources = [node for node in dag.back_to(range(x.node), [faster.node]) if node < x.node]
    return set(dag.back_to(set(sources), [x.node])).difference(sources), sources
