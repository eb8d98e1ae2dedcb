"""Finding the node that made a NaN, by evaluating a computation node by node with NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.types import TensorType
from graphc.ops.creation import Input, State
from graphc.ops.passing import Where
from graphc.ops.scan import Carry, Scan, ScanSlice, ScanStep
from graphc.ops.tuples import GetTupleElement, TupleOp


@dataclass(frozen=True, order=True)
class _Origin:
    moment: int
    message: str


class _Result(NamedTuple):
    """A node's value, with the first of the nodes that its NaNs come from, and its infinities."""

    data: Any
    nan: _Origin | None = None
    infinity: _Origin | None = None


def first_nan(computation: Computation, supplied: Mapping[str, np.ndarray]) -> Error | None:
    """Explain the first NaN that reaches a result. `supplied` has inputs and state, by name."""
    with np.errstate(all="ignore"):
        results = _Evaluator(computation.dag, supplied).evaluate(computation.results, {}, {})
    origin = min((each.nan for each in results if each.nan), default=None)
    return None if origin is None else Error(origin.message)


def has_nan(data: np.ndarray) -> bool:
    return data.dtype in dtypes.FLOATS and bool(np.isnan(data).any())


class _Turn(NamedTuple):
    step: int
    carries: Sequence[_Result]


class _Evaluator:
    def __init__(self, dag: Dag, supplied: Mapping[str, np.ndarray]) -> None:
        self._dag, self._supplied, self._moments = dag, supplied, itertools.count()

    def evaluate(
        self, roots: Sequence[int], known: Mapping[int, _Result], turns: Mapping[str, _Turn]
    ) -> list[_Result]:
        """Evaluate `roots` in one turn of each open scan. Inner bodies are left to their scans."""
        nodes = [x for x in self._dag.back_to(known, roots) if x not in known]
        last_users = {x: node for node in nodes for x in self._dag.operands(node)}
        ready = [node for node in nodes if self._dag[node].loops <= turns.keys()]
        # What a body uses must last until its scan has run.
        kept = {*roots, *(x for node in {*nodes} - {*ready} for x in self._dag.operands(node))}
        results = dict(known)
        for node in ready:
            results[node] = self._result(node, results, turns)
            for operand in self._dag.operands(node):
                if last_users[operand] == node and operand not in kept:
                    results.pop(operand, None)
        return [results[root] for root in roots]

    def _result(
        self, node: int, known: Mapping[int, _Result], turns: Mapping[str, _Turn]
    ) -> _Result:
        op = self._dag[node].op
        if isinstance(op, Scan):
            return _Result(self._scan(op, self._dag.operands(node), known, turns))
        if isinstance(op, Carry):
            return turns[op.loop].carries[op.number]
        if isinstance(op, ScanStep):
            return _Result(np.array(turns[op.loop].step, np.int32))
        operands = [known[each] for each in self._dag.operands(node)]
        if isinstance(op, GetTupleElement):
            return operands[0].data[op.number]
        if isinstance(op, Input | State):
            data = self._supplied[op.key]
        elif isinstance(op, ScanSlice):
            data = operands[0].data[int(operands[1].data), ...]
        elif isinstance(op, TupleOp):
            results = op.reference(*(each.data for each in operands))
            return _Result([self._judged(node, data, operands, turns) for data in results])
        else:
            data = np.asarray(op.reference(*(each.data for each in operands)))
        return self._judged(node, data, operands, turns)

    def _judged(
        self, node: int, data: np.ndarray, operands: Sequence[_Result], turns: Mapping[str, _Turn]
    ) -> _Result:
        if data.dtype not in dtypes.FLOATS or np.isfinite(data).all():
            return _Result(data)
        nan, infinity = (self._origin(node, data, operands, turns, x) for x in (True, False))
        return _Result(data, nan, infinity)

    def _scan(
        self,
        op: Scan,
        operands: Sequence[int],
        known: Mapping[int, _Result],
        turns: Mapping[str, _Turn],
    ) -> list[_Result]:
        count, steps = op.carries, range(int(op.length))
        carries, made = [known[each] for each in operands[:count]], {}
        for step in reversed(steps) if op.reverse else steps:
            inside = {**turns, op.loop: _Turn(step, carries)}
            results = self.evaluate(operands[count:], known, inside)
            carries, made[step] = results[:count], results[count:]
        stacks = []
        for number, node in enumerate(operands[2 * count :]):
            own, type_ = [made[step][number] for step in steps], self._dag[node].type
            data = np.array([x.data for x in own], type_.dtype).reshape(len(own), *type_.extents)
            stacks.append(_Result(data, _first(own, True), _first(own, False)))
        return [*carries, *stacks]

    def _origin(
        self,
        node: int,
        data: np.ndarray,
        operands: Sequence[_Result],
        turns: Mapping[str, _Turn],
        of_nan: bool,
    ) -> _Origin | None:
        op, test = self._dag[node].op, np.isnan if of_nan else np.isinf
        if not (is_spoiled := test(data)).any():
            return None
        causes = operands
        if isinstance(op, Where):  # what it leaves out is no cause
            picks = operands[0].data, ~operands[0].data
            causes = [x for x, y in zip(operands[1:], picks, strict=True) if (is_spoiled & y).any()]
        if inherited := _first(causes, of_nan):
            return inherited
        return _Origin(
            next(self._moments),
            self._message(node, is_spoiled, data.dtype, operands, turns, of_nan),
        )

    def _message(
        self,
        node: int,
        is_spoiled: np.ndarray,
        dtype: np.dtype,
        operands: Sequence[_Result],
        turns: Mapping[str, _Turn],
        of_nan: bool,
    ) -> str:
        op, _, site, _ = self._dag[node]
        index = tuple(map(int, np.unravel_index(is_spoiled.argmax(), is_spoiled.shape)))
        what = "a NaN" if of_nan else "an infinity"
        if is_spoiled.size > 1:
            what += (
                f" at {list(index)} ({is_spoiled.sum()} of {TensorType(is_spoiled.shape, dtype)})"
            )
        what += "".join(f", in the scan's step {turn.step}" for turn in turns.values())
        if not operands:
            return f"{site} holds {what}"
        if op.kind is Kind.MAP and all(x.data.shape == is_spoiled.shape for x in operands):
            arguments = ", ".join(f"{float(x.data[index]):g}" for x in operands)
        else:
            labels = (self._dag[x].site.label for x in self._dag.operands(node))
            arguments = ", ".join(map(_with_magnitude, labels, operands))
        message = f"{site} made {what}, from {op.name}({arguments})"
        earlier = _first(operands, of_nan=False) if of_nan else None
        return message if earlier is None else f"{message}\nBefore that, {earlier.message}"


def _with_magnitude(label: str, result: _Result) -> str:
    """Add an operand's largest magnitude to its label: a sum of finite terms can overflow."""
    if result.data.dtype not in dtypes.FLOATS:
        return label
    return f"{label} up to {np.abs(result.data.astype(np.float64)).max(initial=0):.3g}"


def _first(results: Sequence[_Result], of_nan: bool) -> _Origin | None:
    return min(filter(None, (x.nan if of_nan else x.infinity for x in results)), default=None)
