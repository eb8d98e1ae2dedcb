"""Norms that divide each element by a root."""

from __future__ import annotations

from graphc.ops.core import Value
from graphc.ops.elementwise import rsqrt
from graphc.ops.movement import Broadcast, Reshape
from graphc.ops.reduce import like_float, wide_float
from graphc.patterns.numbers import number


def as_product_with_rsqrt(y: Value) -> Value | None:
    """Rewrite x / sqrt(variance + eps), so that a row takes one division and not one an element."""
    (x, root), views = y.operands, []
    while isinstance(root.op, Broadcast | Reshape):
        views.append(root.op)
        (root,) = root.operands
    is_root = root.op.name == "sqrt" or (root.op.name == "pow" and number(root.operands[1]) == 0.5)
    if not is_root or root.size == y.size or (total := root.operands[0]).op.name != "add":
        return None
    if not any((number(each) or 0) > 0 for each in total.operands):
        return None
    scale = rsqrt(wide_float(total))
    for view in reversed(views):
        scale = y.graph.apply(view, scale)
    return like_float(wide_float(x) * scale, y)
