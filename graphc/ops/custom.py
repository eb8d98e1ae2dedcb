"""The ops behind `graphc.custom`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Scalar
from graphc.ir.types import TensorType, as_shape, same_shape
from graphc.ops.core import Value
from graphc.ops.formula import COSTLY, Map
from graphc.ops.passing import Copy

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Definition:
    """What a user says of an op. Each is a new op, even under an old name."""

    name: str
    operands: tuple[str, ...]
    function: Callable[..., Any]
    rule: Callable[..., Any] | None  # of the gradient
    source: str = ""
    serial: int = field(default_factory=lambda: next(_serials))

    def __str__(self) -> str:
        return f"{self.name}#{self.serial}"

    def evaluate(self, type_: TensorType, *operands: np.ndarray, **options: Any) -> np.ndarray:
        wide = (x.astype(dtypes.widened(x.dtype), copy=False) for x in operands)
        if (result := np.asarray(self.function(*wide, **options))).shape != type_.shape:
            raise Error(f"{self.name}'s reference gave the shape {result.shape}, not {type_.shape}")
        return result.astype(type_.dtype, copy=False)

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value, **options: Any) -> Any:
        if self.rule is None:
            raise Error(f"{self.name} was defined without a gradient")
        found = self.rule(grad, out, *operands, **options)
        if len(found := found if isinstance(found, list | tuple) else [found]) != len(operands):
            raise Error(f"{self.name}'s gradient must give one value, or None, for each operand")
        term, operand = found[slot], operands[slot]
        if term is not None and not (
            isinstance(term, Value) and same_shape(term.shape, operand.shape)
        ):
            raise Error(
                f"the gradient of {self.operands[slot]}, which is {operand.type}, is {term!r}"
            )
        return None if term is None else term.astype(operand.dtype)


@dataclass(frozen=True)
class CustomOp(Op):
    definition: Definition

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def arguments(self) -> dict[str, Any]:
        return {}

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        return self.definition.vjp(slot, grad, out, *operands, **self.arguments)


@dataclass(eq=False, repr=False)
class CustomCall(Call):
    """A call of a user's own CUDA: `function` is an expression in the `parameters`."""

    parameters: tuple[str, ...] = ()


class CustomMap(CustomOp, Map):
    cost = COSTLY

    def infer(self, x: TensorType, *rest: TensorType) -> TensorType:
        self.check_shapes(x, *rest)
        return x

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        return self.definition.evaluate(TensorType(operands[0].shape, operands[0].dtype), *operands)

    def lower(self, at: Element) -> Scalar:
        operands = tuple(at.read(slot, at.position) for slot in range(len(at.operands)))
        own = self.definition
        return CustomCall(at.type.dtype, own.source, operands, False, own.operands)


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelDefinition(Definition):
    """What a user says of a kernel. Its functions take the operands' types, and the options."""

    result: Callable[..., Any]
    blocks: Callable[..., Any]
    threads: int
    shared_bytes: Callable[..., Any]


@dataclass(frozen=True)
class CustomKernel(CustomOp):
    kind, takes_buffers = Kind.ANCHOR, True

    definition: KernelDefinition
    options: tuple[tuple[str, Any], ...]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.options)

    def infer(self, *operands: TensorType) -> TensorType:
        shape, dtype = self.definition.result(*operands, **self.arguments)
        return TensorType(as_shape(shape), dtypes.as_dtype(dtype))

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        type_ = self.infer(*(TensorType(x.shape, x.dtype) for x in operands))
        return self.definition.evaluate(type_, *operands, **self.arguments)


class CustomGradient(CustomOp, Copy):  # type: ignore[override]
    """A copy of a composition's result, followed by its operands, that carries a user's VJP."""

    def infer(self, result: TensorType, *operands: TensorType) -> TensorType:
        return result

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        return super().vjp(slot - 1, grad, out, *operands[1:]) if slot else None
