"""Moving a scan's body to a graph of its own, as a program of one step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.state import Role
from graphc.loops.op import COUNT, FIRST, FORWARD, POSITIONS, STEP, Emit, LoopBody, Sliced
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State
from graphc.ops.dynamic import run_time_size
from graphc.ops.movement import Reshape
from graphc.ops.scan import ScanParts, ScanSlice
from graphc.ops.tuples import TupleOp
from graphc.passes.results import separate_results
from graphc.passes.rewrite import Draft, rewrite


@dataclass(frozen=True)
class Outlined:
    """A body, and the values outside that its leaves stand for."""

    body: LoopBody
    operands: dict[str, Value]
    graph: Builder

    def lowered(self, computation: Computation) -> Outlined:
        """Take a lowered form of the body, and hoist what it prepares alike for every step."""
        operands, outside = dict(self.operands), dict[Value, Value]()

        def rule(graph: Builder, op: Op, inner: Sequence[Value]) -> Value | None:
            if isinstance(op, Input | State):
                value = graph.apply(op, *inner)
                if type(op) is Input and op.key != STEP:
                    outside[value] = operands[op.key].reshape(op.shape)
                return value
            if op.is_recomputed or not all(each in outside for each in inner):
                return None
            hoisted = self.graph.apply(op, *(outside[each] for each in inner))
            if op.kind is Kind.VIEW or isinstance(op, TupleOp):
                value = graph.apply(op, *inner)
            else:
                value = graph.apply(Input(_key(hoisted, operands), hoisted.shape, hoisted.dtype))
            outside[value] = hoisted
            return value

        computation = separate_results(rewrite(computation, rule).finish())
        body = replace(self.body, computation=computation)
        used = {key: x for key, x in operands.items() if key in body.leaves or key in body.carries}
        used |= {COUNT: operands[COUNT]} if COUNT in operands else {}
        return Outlined(replace(body, keys=tuple(used)), used, self.graph)

    def in_memory(self) -> list[Value]:
        """Return the operands as whole buffers, whose shapes do not matter."""

        def whole(value: Value) -> Value:
            while isinstance(value.op, Reshape):
                (value,) = value.operands
            return materialize(value) if isinstance(value.op, ScanSlice) else value

        return list(map(whole, self.operands.values()))


def outline(loop: ScanParts, used: Collection[int]) -> Outlined:
    inner, operands = Builder(), dict[str, Value]()
    keys = [_key(init, operands) for init in loop.inits]
    step = inner.apply(Input(STEP, (), dtypes.INT32))

    # Views of what lies outside are free, so the body takes those along too.
    nodes, pending = set[Value](), loop.nexts + loop.ys
    while pending:
        if (value := pending.pop()) not in nodes:
            nodes.add(value)
            pending += (
                value.operands if _is_inside(loop, value) and not loop.is_slice(value) else ()
            )

    copies: dict[Value, Value] = {}
    for value in sorted(nodes, key=lambda value: value.node):
        type_ = value.shape, value.dtype
        with inner.building(value.site.on(None)):
            if (number := loop.number_of(value)) is not None:
                copies[value] = inner.apply(State(keys[number], *type_))
            elif loop.is_step(value):
                copies[value] = step
            elif loop.is_slice(value):
                copies[value] = inner.apply(Sliced(_key(value.operands[0], operands), *type_), step)
            elif _is_inside(loop, value):
                copies[value] = inner.apply(value.op, *(copies[each] for each in value.operands))
            else:
                copies[value] = inner.apply(Input(_key(value, operands), *type_))

    outputs = []
    for number, y in enumerate(loop.ys):
        with inner.building(y.site.on(None)):
            outputs.append(inner.apply(Emit(number), copies[y], step))
    updates = {key: copies[new] for key, new in zip(keys, loop.nexts, strict=True)}
    carries = {key: init.type for key, init in zip(keys, loop.inits, strict=True)}
    returned = tuple(key for number, key in enumerate(keys) if number in used)
    computation = Draft(inner, outputs, updates).finish()
    if loop.count is not None:
        operands[COUNT] = run_time_size(loop.graph, loop.count)
    steps = int(loop.length), loop.reverse
    body = LoopBody(computation, tuple(operands), carries, returned, *steps, count=loop.count)
    return Outlined(body, operands, loop.graph)


def _is_inside(loop: ScanParts, value: Value) -> bool:
    is_view = value.op.kind is Kind.VIEW and not isinstance(value.op, ScanSlice)
    return is_view or value.op.is_recomputed or loop.loop in value.loops


def _key(value: Value, operands: dict[str, Value]) -> str:
    """Enter `value` under a key that people can read, and that no other has."""
    label = op.key if isinstance(op := value.op, Input | State) else value.site.label
    key = label = label.removeprefix(Role.OPTIMIZER.value).replace(FORWARD, "forward ")
    while key in operands or key in (STEP, POSITIONS, FIRST, COUNT):
        key = f"{label} {len(operands)}" if key == label else f"{key}'"
    operands[key] = value
    return key
