"""The form that the compiler gives a scan: one op that holds its body. No model contains it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.dtypes import DType
from graphc.ir.op import Kind, Op
from graphc.ir.types import Shape, TensorType
from graphc.ops.builder import Builder
from graphc.ops.creation import Input, State
from graphc.ops.passing import Copy
from graphc.ops.value import Value

_T = TypeVar("_T")
STEP = "step"  # the body's input that tells it which slices are in hand
POSITIONS = "positions"  # the operand of a replayed loop that lists the steps in their order
FIRST = "first step"  # the operand of a stretch of a longer loop that says where it begins


class Sliced(Input):
    """One step's slice of an operand. Its own operand is the step."""

    def infer(self, *step: TensorType) -> TensorType:
        return super().infer()


@dataclass(frozen=True)
class Emit(Copy):
    """Its first operand, stored as one step's slice of a result. Its second is the step."""

    name = "emit"
    number: int

    def infer(self, x: TensorType, *step: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray, *step: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class LoopBody:
    """A program of one step: the carries are its state, and the ys its outputs.

    `keys` names the leaf that each of the loop's operands feeds. The results are the carries that
    are `returned`, and then the outputs, stacked.
    """

    computation: Computation
    keys: tuple[str, ...]
    carries: Mapping[str, TensorType]
    returned: tuple[str, ...]
    steps: int
    reverse: bool

    @cached_property
    def leaves(self) -> dict[str, int]:
        dag, live = self.computation.dag, self.computation.live_nodes()
        return {op.key: node for node in live if isinstance(op := dag[node].op, Input | State)}

    def in_turn(self, home: _T, spare: _T) -> list[_T]:
        """What the first step reads and writes of a carry, so that the last one writes `home`."""
        return [spare, home] if self.steps % 2 else [home, spare]

    def given(self, kind: type[Input]) -> set[int]:
        """Of `Input`, the leaves that are the same in every step; of `Sliced`, the slices."""
        dag = self.computation.dag
        return {x for key, x in self.leaves.items() if type(dag[x].op) is kind and key != STEP}


class Strategy(Protocol):
    """How a loop runs. `schedule.loops` chooses."""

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
class Loop(Op):
    """Its own buffer is its workspace. `LoopResult`s stand for what it computes."""

    name, kind = "loop", Kind.ANCHOR
    strategy: Strategy

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((max(self.strategy.workspace, 1),), dtypes.UINT8)

    def reference(self, *operands: np.ndarray) -> Any:
        body = self.strategy.body
        computation, given = body.computation, dict(zip(body.keys, operands, strict=True))
        dag, nodes = computation.dag, computation.live_nodes()
        types = [dag[node].type for node in computation.outputs]
        stacks = [np.empty((body.steps, *each.extents), each.dtype) for each in types]
        for step in range(body.steps)[:: -1 if body.reverse else 1]:
            given[STEP] = np.array(step + given.get(FIRST, 0), np.int32)
            values: dict[int, Any] = {}
            for node in nodes:
                op, shape = dag[node].op, dag[node].type.extents
                if isinstance(op, Sliced):
                    values[node] = given[op.key].reshape(body.steps, *shape)[step, ...]
                elif isinstance(op, Input | State):
                    values[node] = given[op.key].reshape(shape)
                else:
                    values[node] = np.asarray(op.reference(*map(values.get, dag.operands(node))))
            for stack, node in zip(stacks, computation.outputs, strict=True):
                stack[step] = values[node]
            given |= {key: values[node] for key, node in computation.updates.items()}
        # The last carry may be a view of an operand that another result is about to replace.
        return Results([*(given[key].copy() for key in body.returned), *stacks])

    @cached_property
    def _text(self) -> str:
        body = self.strategy.body
        text = f"{body.computation} {body.keys} {body.returned} {body.steps} {body.reverse}"
        return f"loop[{hashlib.sha256(text.encode()).hexdigest()[:32]}]"

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Results:
    arrays: list[np.ndarray]


@dataclass(frozen=True)
class LoopResult(Op):
    name, kind = "loop_result", Kind.ANCHOR
    number: int
    shape: Shape
    dtype: DType

    def infer(self, loop: TensorType) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def reference(self, loop: np.ndarray) -> np.ndarray:
        return loop.item().arrays[self.number].reshape(self.shape)


def apply_loop(graph: Builder, strategy: Strategy, operands: Sequence[Value]) -> list[Value]:
    """The carries that the body returns, and then its outputs, stacked."""
    body = strategy.body
    outputs = (body.computation.dag[node].type for node in body.computation.outputs)
    types = [body.carries[key] for key in body.returned]
    types += [TensorType((body.steps, *each.shape), each.dtype) for each in outputs]
    node = graph.apply(Loop(strategy), *operands)
    return [graph.apply(LoopResult(n, x.shape, x.dtype), node) for n, x in enumerate(types)]


def operands_and_results(dag: Dag, members: Sequence[int]) -> tuple[dict[str, int], list[int]]:
    """Of the loop that is the first of a group's `members`: operands by key, results in order."""
    loop, *results = members
    op = dag[loop].op
    assert isinstance(op, Loop)
    operands = dict(zip(op.strategy.body.keys, dag.operands(loop), strict=True))
    return operands, sorted(results, key=lambda node: dag[node].op.attributes["number"])
