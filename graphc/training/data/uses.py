"""What a graph does with every element of an input, which tells what the data may hold."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from graphc.ir.op import Kind
from graphc.ops.core import Value
from graphc.ops.indexing import CheckedIndex
from graphc.ops.passing import Cast, Copy

_IGNORING = "cross_entropy", "accuracy"


def index_checks(input_: Value) -> list[tuple[Value, CheckedIndex]]:
    """Find the nodes that use an input as classes or indices of a known range."""
    users = ((user, user.op) for user in _users(input_))
    return [(x, op) for x, op in users if isinstance(op, CheckedIndex) and isinstance(op.size, int)]


def ignored_class(input_: Value) -> int | None:
    """Return the `ignore_index` of a loss whose targets are this input."""
    for user in _users(input_):
        if user.site.operation in _IGNORING and user.op.name == "not_equal":
            number = user.operands[1]
            while number.op.uniform_value is None and number.operands:
                number = number.operands[0]  # which is broadcast
            return None if number.op.uniform_value is None else int(number.op.uniform_value)
    return None


def _users(input_: Value) -> Iterator[Value]:
    """Yield the users of an input, and of its whole views and lossless copies."""
    graph, pending = input_.graph, [input_]
    while pending:
        for user in (graph.values[node] for node in graph.dag.users(pending.pop().node)):
            op = user.op
            is_view = op.kind is Kind.VIEW and user.size == input_.size and op.name != "full_like"
            is_copy = isinstance(op, Cast | Copy) and np.can_cast(input_.dtype, user.dtype)
            if len(user.operands) == 1 and (is_view or is_copy):
                pending.append(user)
            else:
                yield user
