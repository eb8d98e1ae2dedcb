"""Ops with subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from graphc.control.branches import chosen, predicate_of
from graphc.control.while_loop import while_loop
from graphc.errors import Error
from graphc.frontends.onnx.folding import NotKnown, extents, number, size
from graphc.frontends.onnx.table import OnnxNode, Subgraph, translates
from graphc.ir import dtypes
from graphc.ir.dims import Dim, Size
from graphc.ops.core import Value
from graphc.ops.movement import moveaxis
from graphc.ops.scan import scan
from graphc.ops.slicing import flip, stack

_MOST_UNROLLED = 1024
_UNBOUNDED = 2**31 - 1  # from here on, a trip count is an exporter's way to write `while`


@translates("If")
def choose(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    """Translate `If`. A condition on data makes a `cond`, whose branches' types must match."""
    try:
        branch = then_branch if number(condition) else else_branch
    except NotKnown as unknown:
        first = len(condition.graph.values)
        try:
            pairs = list(zip(then_branch(), else_branch(), strict=True))
        except Error:
            raise unknown from None
        except NotKnown as further:
            inputs = condition.graph.inputs
            further.switches += (x for x in unknown.inputs if inputs[x].dtype not in dtypes.FLOATS)
            raise
        if all(isinstance(a, Value) and a.type == b.type for a, b in pairs):
            return tuple(chosen(predicate_of(condition, condition), pairs, first))
        raise
    return tuple(branch())


@translates("Scan")
def scan_inputs(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def step(carries: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*carries, *slices)
        return results[:count], results[count:]

    def with_settings(values: Sequence[Value], *settings: Sequence[int]) -> Any:
        return zip(values, *(each or [0] * len(values) for each in settings), strict=True)

    count = len(inputs) - num_scan_inputs
    sources = with_settings(inputs[count:], scan_input_axes, scan_input_directions)
    xs = [moveaxis(flip(x, axis) if back else x, axis, 0) for x, axis, back in sources]
    lasts, ys = scan(step, list(inputs[:count]), xs)
    targets = with_settings(ys, scan_output_axes, scan_output_directions)
    return *lasts, *(moveaxis(flip(y, 0) if back else y, 0, axis) for y, axis, back in targets)


@translates("Loop")
def loop(
    trips: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
    node: OnnxNode,
    body: Subgraph,
) -> tuple[Any, ...]:
    """Translate `Loop` to a scan or a while loop if all steps are alike; else unroll it."""
    are_arrays = all(isinstance(each, Value) for each in initial)
    try:
        count, heeds = _UNBOUNDED if trips is None else size(trips), condition is not None
        count = count if not heeds or number(condition) else 0
        if are_arrays and (isinstance(count, Dim) or count < _UNBOUNDED):
            with suppress(NotKnown, Error):
                return _scanned(node, body, count, heeds and count != 0, list(initial))
        return _unrolled(node, body, extents([count])[0], heeds, list(initial))
    except (NotKnown, Error):
        # Scan outputs would have as many rows as there were steps.
        if are_arrays and not any(node.outputs[len(initial) :]):
            with suppress(NotKnown, Error):
                return _while(node, body, trips, condition, list(initial))
        raise


def _while(
    node: OnnxNode,
    body: Subgraph,
    trips: Value | None,
    condition: Value | None,
    initial: list[Value],
) -> tuple[Value, ...]:
    def holds(state: list[Value]) -> Value:
        trip, goes_on, *_ = state
        return goes_on if trips is None else goes_on & (trip < trips.reshape(()))

    def step(state: list[Value]) -> list[Value]:
        goes_on, *results = body(*state)
        return [state[0] + 1, yes if condition is None else goes_on.reshape(()), *results][
            : len(state)
        ]

    yes, bound = node.graph.constant(True), None
    with suppress(NotKnown):  # with a bound, it has gradients
        bound = None if trips is None else size(trips)
    bound = None if isinstance(bound, int) and not 0 <= bound < _UNBOUNDED else bound
    first = [
        node.graph.constant(0, dtypes.INT64),
        yes if condition is None else condition.reshape(()),
    ]
    return tuple(while_loop(holds, step, first + initial, max_steps=bound)[2:])


def _scanned(node: OnnxNode, body: Subgraph, count: Size, heeds: bool, initial: list[Value]) -> Any:
    def step(carries: list[Value], trip: Value) -> tuple[list[Value], list[Value]]:
        goes_on, *results = body(trip, node.graph.constant(True), *carries)
        if heeds and not number(goes_on):
            raise Error("the loop ends early")
        return results[: len(carries)], results[len(carries) :]

    lasts, ys = scan(step, initial, node.graph.arange(count))
    return *lasts, *ys


def _unrolled(node: OnnxNode, body: Subgraph, count: int, heeds: bool, carries: list[Any]) -> Any:
    graph, rows = node.graph, list[list[Value]]()
    for trip in range(count):
        if trip == _MOST_UNROLLED:
            raise Error(f"this loop must be unrolled, and has over {_MOST_UNROLLED} steps")
        goes_on, *results = body(graph.constant(trip, dtypes.INT64), graph.constant(True), *carries)
        carries, row = results[: len(carries)], results[len(carries) :]
        rows.append(row)
        if heeds and not number(goes_on):
            break
    return *carries, *map(stack, zip(*rows, strict=True))
