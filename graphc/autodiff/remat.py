"""Rematerialisation: computing values again for their gradients, so that they need not be kept."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir.dims import Size
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Element, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import TensorType
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State


@dataclass(frozen=True)
class RematBarrier(Op):
    """An identity that keeps CSE and fusion from joining the recomputed nodes to the first ones."""

    name, kind, is_barrier = "identity", Kind.VIEW, True

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def vjp(self, slot: int, grad: Value, *_: Value) -> Any:
        return grad

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition:
        return Partition((split,), split)

    def batch(self, length: Size) -> Op:
        return self

    def lower(self, at: Element) -> Scalar:
        return at.read(0, at.position)


def region_of(value: Value) -> range | None:
    """Return the nodes of the `recompute` block that made `value`, if one did."""
    regions = value.graph.recomputed
    number = bisect.bisect_right(regions, value.node, key=lambda nodes: nodes.stop)
    return regions[number] if number < len(regions) and value.node in regions[number] else None


def is_in_scan(value: Value) -> bool:
    """Whether it changes with a scan's steps. The examples of a vmap being traced do not count."""
    return bool(value.loops.difference(*(position.loops for _, position in value.graph.maps)))


def rematerialized(graph: Builder, nodes: range) -> dict[Value, Value]:
    """Make a twin of each of the nodes, and of what they read. Unused ones cost nothing."""
    twins: dict[Value, Value] = {}
    for value in (graph.values[node] for node in nodes):
        if isinstance(value.op, Input | State) or any(map(is_in_scan, (value, *value.operands))):
            continue  # a scan's gradient repeats its steps anyway
        with graph.building(value.site):
            for x in value.operands:
                is_kept = x.ndim == 0 or isinstance(x.op, State)
                if x not in twins:
                    twins[x] = x if is_kept else graph.apply(RematBarrier(), x)
            operands = [twins[x] for x in value.operands]
            if value.op.has_effect:
                twins[value] = operands[0]
            else:
                twins[value] = graph.apply(value.op, *operands)
                graph.twins.setdefault(value, []).append(twins[value])
    return twins


def with_twins(value: Value) -> list[Value]:
    """List a value and its twins, whose gradients add up, since no twin follows from it."""
    found = [value]
    for each in found:
        found += value.graph.twins.get(each, ())
    return found
