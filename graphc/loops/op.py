"""The form that the compiler gives a scan: one op that holds its body. No model contains it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from graphc.ir.dag import Computation, Dag
from graphc.ir.dims import Size
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType, TupleType, with_axis
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State
from graphc.ops.passing import Copy
from graphc.ops.tuples import TupleOp, elements

_T = TypeVar("_T")
STEP = "step"  # the body's input that tells it which slices are in hand
POSITIONS = "positions"  # the operand of a replayed loop that lists the steps in their order
FIRST = "first step"  # the operand of a stretch of a longer loop that says where it begins
COUNT = "count of steps"  # the operand of a loop that has a dynamic number of steps
FORWARD = "forward loop: "  # begins the keys of a forward loop's operands


class Sliced(Input):
    """One step's slice of an operand. Its own operand is the step."""

    is_step_slice = True

    def infer(self, *step: TensorType) -> TensorType:
        return super().infer()


@dataclass(frozen=True)
class Emit(Copy):
    """A store of its first operand as one step's slice of a result. Its second is the step."""

    name, is_step_slice = "emit", True
    number: int

    def infer(self, x: TensorType, *step: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray, *step: np.ndarray) -> np.ndarray:
        return x

    def simplified(self, type_: TensorType, x: Value, *step: Value) -> None:
        return None


@dataclass(frozen=True)
class PartialSum(Op):
    """The sums of each run of `size` elements along an axis. The last run may be shorter."""

    name, kind = "partial_sum", Kind.ANCHOR
    axis: int
    size: int

    def infer(self, x: TensorType) -> TensorType:
        runs = -(-x.extents[self.axis] // self.size)
        return TensorType(with_axis(x.shape, self.axis, runs), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        starts = np.arange(0, x.shape[self.axis], self.size)
        return np.add.reduceat(x, starts, self.axis, x.dtype)


@dataclass(frozen=True)
class LoopBody:
    """A program of one step: the carries are its state, and the ys its outputs.

    `keys` names the leaf that each of the loop's operands feeds. The results are the carries that
    are `returned`, and then the outputs, stacked. With a `count`, `steps` is a bound, and the
    operand `COUNT` has their number.

    The slices in `recomputed` have no operand. Each is a carry of the `forward` loop, as it enters
    the step at that position, and that loop's operands are among this one's.
    """

    computation: Computation
    keys: tuple[str, ...]
    carries: Mapping[str, TensorType]
    returned: tuple[str, ...]
    steps: int
    reverse: bool
    forward: LoopBody | None = None
    recomputed: Mapping[str, str] = field(default_factory=dict)
    count: Size | None = None

    @property
    def steps_text(self) -> str:
        return f"{self.steps} steps" if self.count is None else f"up to {self.steps} steps"

    @cached_property
    def leaves(self) -> dict[str, int]:
        dag, live = self.computation.dag, self.computation.live_nodes()
        return {op.key: node for node in live if isinstance(op := dag[node].op, Input | State)}

    def in_turn(self, home: _T, spare: _T) -> list[_T]:
        """Return what the first step reads and writes of a carry, so the last writes `home`."""
        return [spare, home] if self.steps % 2 else [home, spare]

    def forward_part(self, operands: Mapping[str, _T]) -> dict[str, _T]:
        """Return the `forward` loop's operands, by its own keys."""
        return {key: operands[FORWARD + key] for key in (self.forward.keys if self.forward else ())}

    def given(self, kind: type[Input]) -> set[int]:
        """Return the leaves of a kind: `Input` for the invariant ones, `Sliced` for slices."""
        dag = self.computation.dag
        return {x for key, x in self.leaves.items() if type(dag[x].op) is kind and key != STEP}


class Strategy(Protocol):
    """How a loop runs. `lowering.py` chooses."""

    @property
    def body(self) -> LoopBody: ...

    @property
    def workspace(self) -> int:
        """The bytes that it needs while it runs."""

    @property
    def step_seconds(self) -> float: ...

    @property
    def reason(self) -> str:
        """Why it was chosen."""


@dataclass(frozen=True, eq=False)
class Loop(TupleOp):
    """A lowered scan. Its results are the carries that the body returns, and then the ys."""

    name, takes_buffers = "loop", True
    strategy: Strategy

    def infer(self, *operands: TensorType) -> TensorType:
        body = self.strategy.body
        outputs = (body.computation.dag[node].type for node in body.computation.outputs)
        stacks = (TensorType((body.steps, *each.shape), each.dtype) for each in outputs)
        carries = (body.carries[key] for key in body.returned)
        return TupleType.of((*carries, *stacks), max(self.strategy.workspace, 1))

    def reference(self, *operands: np.ndarray) -> Any:
        body = self.strategy.body
        given = dict(zip(body.keys, operands, strict=True))
        if body.forward:
            leaves = [body.forward.leaves[key] for key in body.recomputed.values()]
            states = _run(body.forward, body.forward_part(given), leaves)
            given |= zip(body.recomputed, states, strict=True)
        stacks = _run(body, given, body.computation.outputs)
        # The last carry may be a view of an operand that another result is about to replace.
        carries = (given[key].reshape(body.carries[key].extents).copy() for key in body.returned)
        return *carries, *stacks

    @cached_property
    def _text(self) -> str:
        body = self.strategy.body
        text = f"{body.computation} {body.keys} {body.returned} {body.steps} {body.reverse}"
        text += f"{body.forward.computation} {body.recomputed}" if body.forward else ""
        return f"loop[{hashlib.sha256(text.encode()).hexdigest()[:32]}]"

    def __str__(self) -> str:
        return self._text


def _run(body: LoopBody, given: dict[str, np.ndarray], ys: Sequence[int]) -> list[np.ndarray]:
    """Run a loop with NumPy, and stack the nodes `ys`. The carries in `given` become the last."""
    dag, nodes = body.computation.dag, body.computation.live_nodes()
    stacks = [np.empty((body.steps, *dag[y].type.extents), dag[y].type.dtype) for y in ys]
    for step in range(int(given.get(COUNT, body.steps)))[:: -1 if body.reverse else 1]:
        given[STEP] = np.array(step + given.get(FIRST, 0), np.int32)
        values: dict[int, Any] = {}
        for node in nodes:
            op, shape = dag[node].op, dag[node].type.extents
            if isinstance(op, Sliced):
                values[node] = given[op.key].reshape(body.steps, *shape)[step, ...]
            elif isinstance(op, Input | State):
                values[node] = given[op.key].reshape(shape)
            else:
                values[node] = op.evaluate(*map(values.__getitem__, dag.operands(node)))
        for stack, node in zip(stacks, ys, strict=True):
            stack[step] = values[node]
        given |= {key: values[node] for key, node in body.computation.updates.items()}
    return stacks


def apply_loop(graph: Builder, strategy: Strategy, operands: Sequence[Value]) -> list[Value]:
    return elements(graph.apply(Loop(strategy), *operands))


def operands_and_results(dag: Dag, members: Sequence[int]) -> tuple[dict[str, int], list[int]]:
    """Return the operands, by key, and the results of the loop that leads these `members`."""
    loop, *results = members
    op = dag[loop].op
    assert isinstance(op, Loop)
    operands = dict(zip(op.strategy.body.keys, dag.operands(loop), strict=True))
    return operands, sorted(results, key=lambda node: dag[node].op.attributes["number"])
