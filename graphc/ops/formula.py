"""The op behind every elementwise function, and how a line of `elementwise.py` becomes one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import TensorType, same_shape
from graphc.ops import identities, promotion
from graphc.ops.core import Value
from graphc.ops.operation import operation_named

# Takes the result's gradient, the result and the operands; gives one operand's gradient.
Derivative: TypeAlias = Callable[..., Any]
Unary: TypeAlias = Callable[[Any], Value]

CHEAP, MODERATE, COSTLY = 1, 10, 30


class Domain(Enum):
    """The types that a function takes."""

    ANY = dtypes.ALL
    NUMBERS = (*dtypes.INTEGERS, *dtypes.FLOATS)
    FLOATS = dtypes.FLOATS  # others become float32
    BITS = (dtypes.BOOL, *dtypes.INTEGERS)
    INTEGERS = dtypes.INTEGERS
    TRUTHS = (dtypes.BOOL,)  # others are tested against zero


@dataclass(frozen=True)
class Formula:
    """A function of scalars. In CUDA it is `symbol`, or else its namesake in math.cuh."""

    name: str
    reference: Callable[..., Any]
    domain: Domain
    derivatives: tuple[Derivative | None, ...]
    cost: int = CHEAP
    symbol: str | None = None
    is_predicate: bool = False
    takes_type: bool = False

    @cached_property
    def types(self) -> frozenset[DType]:
        return frozenset(self.domain.value)

    def __post_init__(self) -> None:
        _FORMULAS.setdefault(self.name, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _formula_named, (self.name,)  # its lambdas cannot be pickled


_FORMULAS: dict[str, Formula] = {}


def _formula_named(name: str) -> Formula:
    return _FORMULAS[name]


@dataclass(frozen=True)
class Map(Op):
    """Computes each element from the same element of operands that share its shape."""

    kind, is_elementwise = Kind.MAP, True

    @property
    def cost(self) -> int:
        return CHEAP

    def shard(self, slot: int, split: Split, *operands: TensorType) -> Partition:
        return Partition((split,) * len(operands), split)

    def batch(self, length: Size) -> Op | None:
        return self

    @staticmethod
    def check_shapes(first: TensorType, *rest: TensorType) -> None:
        for other in rest:
            if not same_shape(first.shape, other.shape):
                raise Error("shapes differ")


@dataclass(frozen=True)
class Elementwise(Map):
    formula: Formula

    @property
    def name(self) -> str:
        return self.formula.name

    @property
    def cost(self) -> int:
        return self.formula.cost

    @property
    def is_addition(self) -> bool:
        return self.formula.symbol == "+"

    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    def infer(self, x: TensorType, *rest: TensorType) -> TensorType:
        self.check_shapes(x, *rest)
        if x.dtype not in self.formula.types:
            raise Error(f"not defined for {x.dtype}")
        return TensorType(x.shape, dtypes.BOOL) if self.formula.is_predicate else x

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        dtype = operands[0].dtype
        wide = dtype if self.formula.takes_type else dtypes.widened(dtype)
        result = self.formula.reference(*(x.astype(wide, copy=False) for x in operands))
        return np.asarray(result, dtypes.BOOL if self.formula.is_predicate else dtype)

    def simplified(self, type_: TensorType, *operands: Value) -> Any:
        return identities.simplified(self.name, operands)

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        derivative = self.formula.derivatives[slot]
        return None if derivative is None else derivative(grad, out, *operands)

    def lower(self, at: Element) -> Scalar:
        formula = self.formula
        operands = tuple(at.read(slot, at.position) for slot in range(len(at.operands)))
        # Integers wrap, which C++'s operators do not promise, so their arithmetic is a function.
        is_operator = formula.is_predicate or at.type.dtype in dtypes.FLOATS
        function = formula.symbol if formula.symbol and is_operator else formula.name
        return Call(at.type.dtype, function, operands, formula.takes_type)


def unary(
    name: str,
    reference: Callable[..., Any],
    domain: Domain,
    derivative: Derivative | None = None,
    **options: Any,
) -> Unary:
    formula = Formula(name, reference, domain, (derivative,), **options)

    def function(x: Any) -> Value:
        return _apply(formula, x)

    return _publish(function, name)


def binary(
    name: str,
    reference: Callable[..., Any],
    domain: Domain,
    first: Derivative | None = None,
    second: Derivative | None = None,
    **options: Any,
) -> Callable[[Any, Any], Value]:
    formula = Formula(name, reference, domain, (first, second), **options)

    def function(x1: Any, x2: Any) -> Value:
        return _apply(formula, x1, x2)

    return _publish(function, name)


def _publish(function: Callable[..., Value], name: str) -> Callable[..., Value]:
    function.__doc__ = f"`{name}`, element by element."
    return operation_named(name)(function)


def _apply(formula: Formula, *operands: Any) -> Value:
    values = promotion.broadcast(promotion.promote(operands, _operand_type(formula, operands)))
    return values[0].graph.apply(Elementwise(formula), *values)


def _operand_type(formula: Formula, operands: tuple[Any, ...]) -> DType:
    dtype = promotion.result_type(operands)
    if formula.domain is Domain.TRUTHS:
        return dtypes.BOOL
    if formula.domain is Domain.FLOATS:
        return dtypes.floating(dtype)
    if formula.is_predicate:
        # `bytes < 300` has an answer, though 300 is no byte.
        low, high = dtypes.extremes(dtype)
        if any(type(x) is int and not low <= x <= high for x in operands):
            return dtypes.INT64
    return dtype
