"""Constant folding of the values that decide a shape, such as `Reshape`'s second input.

Shape arithmetic is translated like any other, and evaluated only if something asks for it: by the
ops' own references, on arrays whose elements may be named sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from graphc.errors import Error
from graphc.frontends.onnx import symbolic
from graphc.ir import dims, dtypes
from graphc.ir.dag import Dag
from graphc.ir.dims import Dim
from graphc.ir.op import Kind, Op
from graphc.ir.site import Site
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Constant, Full, Input, Iota, State
from graphc.ops.formula import Elementwise
from graphc.ops.indexing import CheckedIndex, Scatter, Take
from graphc.ops.passing import Cast, Where
from graphc.ops.promotion import as_value
from graphc.ops.random import Uniform
from graphc.ops.reduce import Reduce


class NotKnown(Exception):
    """Raised when a shape depends on the content of `inputs`, on `sizes`, or on a loop's step.

    It is no `Error`, because the backend answers it with a graph for the values at hand.
    """

    def __init__(self, inputs: Iterable[str] = (), sizes: Iterable[str] = ()) -> None:
        self.inputs, self.sizes = sorted(inputs), sorted(sizes)
        self.site: Site | None = None
        self.switches: list[str] = []  # inputs that choose a branch, and may prove to be needed

    def merge(self, other: NotKnown) -> None:
        self.inputs = sorted({*self.inputs, *other.inputs})
        self.sizes = sorted({*self.sizes, *other.sizes})
        self.switches = sorted({*self.switches, *other.switches})

    def as_error(self) -> Error:
        if not self.inputs and not self.sizes:
            return Error(f"{self.site}: a shape would depend on a loop's step, or on chance")
        wants = (
            ("the content of", "constants", sorted({*self.inputs, *self.switches})),
            ("the number that stands for", "sizes", self.sizes),
        )
        causes, options = [], []
        for cause, option, names in (want for want in wants if want[-1]):
            causes.append(f"{cause} {', '.join(map(repr, names))}")
            options.append(f"{option}={{{', '.join(f'{name!r}: ...' for name in names)}}}")
        return Error(
            f"{self.site}: this needs {' and '.join(causes)} before it can be compiled. Load the"
            f" model with {', '.join(options)}, or run it through graphc.onnx_backend"
        )


@dataclass
class _FoldingCache:
    contents: dict[int, np.ndarray] = field(default_factory=dict)
    is_fixed: list[bool] = field(default_factory=list)
    params_read: set[str] = field(default_factory=set)


_caches: WeakKeyDictionary[Dag, _FoldingCache] = WeakKeyDictionary()


def _cache_of(graph: Builder) -> _FoldingCache:
    return _caches.setdefault(graph.dag, _FoldingCache())


def params_read(graph: Builder) -> set[str]:
    """Return the names of the params whose initial values have decided a shape."""
    return _cache_of(graph).params_read


def sizes(x: Any) -> Any:
    """Fold a value or an attribute to Python lists of numbers and named sizes."""
    if not isinstance(x, Value):
        return x
    content = _evaluate(x)
    if any(isinstance(each, symbolic.Ratio) for each in content.flat):
        raise NotKnown(sizes=_names_in(content))
    return content.tolist()


def numbers(x: Any) -> Any:
    """Fold a value or an attribute to Python lists of numbers. A named size is `NotKnown`."""
    if isinstance(x, Value) and (names := _names_in(_evaluate(x))):
        raise NotKnown(sizes=names)
    return sizes(x)


def size(x: Any) -> Any:
    """Fold a value to one size or number, even if the exporter wrapped it in a vector."""
    return sizes(x.reshape(()) if isinstance(x, Value) else x)


def number(x: Any) -> Any:
    return numbers(x.reshape(()) if isinstance(x, Value) else x)


def extents(shape: Sequence[Any]) -> tuple[int, ...]:
    """Return a shape as numbers. A named size in it is `NotKnown`."""
    if names := {name for each in shape for name in dims.names_in(each)}:
        raise NotKnown(sizes=names)
    return tuple(shape)


def folded(x: Value) -> Any:
    """Return x as a NumPy array if constants alone decide it, and else unchanged."""
    dag, is_fixed = x.graph.dag, _cache_of(x.graph).is_fixed
    for node in range(len(is_fixed), x.node + 1):
        operands = dag.operands(node)
        is_literal = isinstance(dag[node].op, Constant | Full | Iota)
        is_fixed.append(all(is_fixed[each] for each in operands) if operands else is_literal)
    with suppress(NotKnown):
        if is_fixed[x.node] and not _names_in(content := _evaluate(x)):
            return content
    return x


def settled(x: Value) -> Value:
    """Return x as a stored constant if constants alone decide it, so no kernel computes it."""
    return as_value(folded(x), x)


def _evaluate(x: Value) -> np.ndarray:
    graph, contents = x.graph, _cache_of(x.graph).contents
    pending = [graph.values[n] for n in graph.dag.back_to(contents, [x.node]) if n not in contents]
    if any(each.loops or isinstance(each.op, Uniform) for each in pending):
        raise NotKnown
    if inputs := [each.op.key for each in pending if isinstance(each.op, Input)]:
        raise NotKnown(inputs)
    for each in pending:
        extents(each.shape)
        operands = [contents[operand.node] for operand in each.operands]
        try:
            with np.errstate(all="ignore"):
                content = np.asarray(_content(each, operands))
        except symbolic.Inexpressible:
            raise NotKnown(sizes=_names_in(*operands)) from None
        is_named = bool(_names_in(content))
        contents[each.node] = content if is_named else content.astype(each.dtype, copy=False)
    return contents[x.node]


def _content(value: Value, operands: list[np.ndarray]) -> Any:
    op = value.op
    if isinstance(op, State):
        params_read(value.graph).add(op.key)
        return value.graph.variables[op.key].initial()
    if isinstance(op, Full) and isinstance(op.fill_value, Dim):
        return np.full(value.type.extents, op.fill_value, object)
    if names := set(op.named_sizes()):
        raise NotKnown(sizes=names)
    if any(each.dtype == object for each in operands):
        return _with_named_sizes(op, operands)
    if isinstance(op, CheckedIndex) and any(not op.lowest <= x < op.size for x in operands[0].flat):
        raise Error(f"an index is out of range: {op.valid}")
    return op.reference(*operands)


def _with_named_sizes(op: Op, operands: list[np.ndarray]) -> Any:
    def elementwise(name: str, arity: int) -> Any:
        return np.frompyfunc(functools.partial(symbolic.apply, name), arity, 1)

    match op:
        case Cast(dtype=dtypes.BOOL):
            return elementwise("not_equal", 2)(operands[0], 0)
        case Cast(dtype) if dtype.itemsize >= 4:
            return operands[0] if dtype in dtypes.FLOATS else elementwise("trunc", 1)(*operands)
        case Reduce(axis):
            combine = elementwise(op.combine, 2)
            return functools.reduce(
                lambda x, each: combine.reduce(x, each, keepdims=True), axis, operands[0]
            )
        case Take() | Scatter() if operands[1].dtype != object:
            x, indices, *updates = operands
            return op.reference(x.astype(object), indices, *(y.astype(object) for y in updates))
        case Elementwise() | Where():
            return elementwise(op.name, len(operands))(*operands)
        case _ if op.kind is Kind.VIEW:
            return op.reference(*(x.astype(object) for x in operands))
    raise symbolic.Inexpressible


def _names_in(*contents: Any) -> set[str]:
    arrays = (array for array in map(np.asarray, contents) if array.dtype == object)
    return {name for array in arrays for each in array.flat for name in symbolic.names_in(each)}
