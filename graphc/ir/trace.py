"""Lowering a node's element to a scalar expression, through every op that is not in memory."""

from __future__ import annotations

from collections.abc import Container

from graphc.ir.dag import Dag
from graphc.ir.index import Guard, Index, flatten, unflatten
from graphc.ir.scalar import Element, Load, Scalar


class Tracer:
    """Nodes in `stored` are loaded, those in `known` are at hand, and the rest are computed."""

    def __init__(self, dag: Dag, stored: Container[int]) -> None:
        self.dag = dag
        self.known: dict[int, Scalar] = {}
        self.origins: dict[Scalar, int] = {}
        self._stored = stored
        self._seen: dict[tuple[int, Index, Guard], Scalar] = {}

    def read_at(self, node: int, offset: Index) -> Scalar:
        """The element of `node` at a row-major offset."""
        return self.read(node, unflatten(offset, self.dag[node].type.extents))

    def compute_at(self, node: int, offset: Index) -> Scalar:
        """Like `read_at`, but from the node's operands, though the node itself is stored."""
        return self._compute(node, unflatten(offset, self.dag[node].type.extents), ())

    def read(self, node: int, position: tuple[Index, ...], guard: Guard = ()) -> Scalar:
        if node in self.known:
            return self.known[node]
        type_ = self.dag[node].type
        key = node, (offset := flatten(position, type_.extents)), guard
        if key not in self._seen:
            if node in self._stored:
                self._seen[key] = Load(type_.dtype, node, offset, guard)
            else:
                self._seen[key] = self._compute(node, position, guard)
        return self._seen[key]

    def _compute(self, node: int, position: tuple[Index, ...], guard: Guard) -> Scalar:
        dag, operands = self.dag, self.dag.operands(node)

        def read(slot: int, at: tuple[Index, ...], further: Guard) -> Scalar:
            return self.read(operands[slot], at, guard + further)

        types = [dag[operand].type for operand in operands]
        scalar = dag[node].op.lower(Element(position, dag[node].type, types, read))
        self.origins.setdefault(scalar, node)
        return scalar
