"""Numbers, and polynomials in a few values, however they are spelled."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TypeAlias

import ml_dtypes
import numpy as np

from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.ir.op import Kind
from graphc.ops.core import Value
from graphc.ops.creation import Constant, Full, Like
from graphc.ops.indexing import Take
from graphc.ops.passing import Cast
from graphc.ops.slicing import Concat, Narrow

Polynomial: TypeAlias = Mapping[tuple[int, ...], float]  # coefficients, by each variable's power
_DEEPEST = 8
_MOST_TERMS = 4


def number(x: Value, depth: int = 3 * _DEEPEST) -> float | None:
    """Return the number that fills x, if literals alone make it."""
    op = x.op
    if isinstance(op, Full | Like):
        return None if isinstance(op.fill_value, Dim) else float(op.fill_value)
    if not depth or not x.operands:
        return None
    if isinstance(op, Narrow | Take) and x.size == 1 and x.operands[0].ndim == 1:
        index = op.start if isinstance(op, Narrow) else number(x.operands[1], depth - 1)
        return _entry(x.operands[0], int(index), depth - 1) if isinstance(index, Real) else None
    if op.kind is Kind.VIEW and len(x.operands) == 1 and not op.pads:
        return number(x.operands[0], depth - 1)
    if not op.is_elementwise or op.is_step_slice:
        return None
    arrays = []
    for operand in x.operands:
        if (found := number(operand, depth - 1)) is None:
            return None
        arrays.append(np.array([found]).astype(operand.dtype))
    with np.errstate(all="ignore"):
        return float(op.evaluate(*arrays)[0]) if op.can_fold(*arrays) else None


def _entry(vector: Value, index: int, depth: int) -> float | None:
    """Return one element of a vector, as when an exporter picks a size from a shape."""
    if isinstance(op := vector.op, Constant):
        return float(op.value[index])
    if not isinstance(op, Concat):
        return number(vector, depth)
    for part in vector.operands:
        if not isinstance(size := part.size, int) or not depth:
            return None
        if index < size:
            return _entry(part, index, depth - 1)
        index -= size
    return None


def is_widened(x: Value) -> bool:
    """Whether it is a 16-bit float as float32, which is how every kernel holds one anyway."""
    return isinstance(x.op, Cast) and x.op.is_free(x.operands[0].type)


def unwidened(x: Value) -> Value:
    return x.operands[0] if is_widened(x) else x


def polynomial(x: Value, variables: Sequence[Value], depth: int = _DEEPEST) -> Polynomial | None:
    """Expand x in the `variables`, if a few terms in those and nothing else make it."""
    x = unwidened(x)
    if any(powers := tuple(int(x is each) for each in variables)):
        return {powers: 1.0}
    constant = (0,) * len(variables)
    if (found := number(x)) is not None:
        return {constant: found}
    if not depth or x.op.name not in ("add", "multiply", "divide", "square", "pow"):
        return None
    if (a := polynomial(x.operands[0], variables, depth - 1)) is None:
        return None
    if (b := polynomial(x.operands[-1], variables, depth - 1)) is None:
        return None
    match x.op.name, b.get(constant) if len(b) == 1 else None:
        case "add", _:
            result = {key: a.get(key, 0) + b.get(key, 0) for key in {*a, *b}}
        case "multiply" | "square", _:
            result = _product(a, b)
        case "divide", float(divisor) if divisor:
            result = _product(a, {constant: 1 / divisor})
        case "pow", 2 | 3 as power:
            result = _product(a, _product(a, a) if power == 3 else a)
        case _:
            return None
    return result if len(result) <= _MOST_TERMS else None


def is_close(found: Polynomial | None, wanted: Polynomial, dtype: dtypes.DType) -> bool:
    """Whether they differ only as much as rounding a few constants to `dtype` would explain."""
    tolerance = 2 * float(ml_dtypes.finfo(dtype).eps)
    if found is None or found.keys() != wanted.keys():
        return False
    return all(abs(found[key] - x) <= tolerance * abs(x) for key, x in wanted.items())


def _product(a: Polynomial, b: Polynomial) -> dict[tuple[int, ...], float]:
    result: dict[tuple[int, ...], float] = defaultdict(float)
    for (left, x), (right, y) in itertools.product(a.items(), b.items()):
        result[tuple(map(sum, zip(left, right, strict=True)))] += x * y
    return result
