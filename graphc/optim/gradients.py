"""A gradient as an optimizer meets it: dense, or for some rows of a table."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ops.core import Value
from graphc.ops.creation import Like
from graphc.ops.indexing import Scatter
from graphc.ops.scatter_rows import SortedIds
from graphc.ops.slicing import concat


@dataclass(frozen=True)
class Gradient:
    """A param's gradient: dense `values`, or with `rows` the sums for those rows of a table."""

    values: Value
    rows: SortedIds | None = None

    @staticmethod
    def by_rows(gradient: Value) -> Gradient:
        """Return a gradient in row-sparse form if all of it comes from lookups, and else dense."""
        pending, lookups = [gradient], []
        while pending:
            if (term := pending.pop()).op.name == "add":
                pending += reversed(term.operands)
            elif _is_of_lookup(term):
                lookups.append(term.operands[1:])
            else:
                return Gradient(gradient)
        ids, values = (concat(each) for each in zip(*lookups, strict=True))
        rows = SortedIds(ids, gradient.type.extents[0], 0)
        return Gradient(rows.sums(values), rows)

    def read(self, state: Value) -> Value:
        """Return the rows of a param, or of its optimizer state, that this gradient touches."""
        return state if self.rows is None else self.rows.of(state)

    def write(self, state: Value, new: Value) -> Value:
        return new.astype(state.dtype) if self.rows is None else self.rows.put(state, new)


def _is_of_lookup(term: Value) -> bool:
    if not isinstance(op := term.op, Scatter) or (op.axis, op.adds) != (0, True):
        return False
    return isinstance(base := term.operands[0].op, Like) and base.fill_value == 0
