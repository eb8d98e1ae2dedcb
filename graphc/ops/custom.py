"""The ops behind `graphc.custom`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dims, dtypes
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

    def fingerprint(self, sizes: Mapping[str, int], *operands: TensorType) -> str | None:
        own = self.definition
        return repr((type(self).__name__, own.name, own.operands, own.source))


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

    def can_fold(self, *constants: np.ndarray) -> bool:
        return False  # or a cached plan would outlive a change to the Python function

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

    def can_fold(self, *constants: np.ndarray) -> bool:
        return False  # as for a `CustomMap`

    def fingerprint(self, sizes: Mapping[str, int], *operands: TensorType) -> str | None:
        """The user's functions cannot be hashed, so what they return here stands for them."""
        if not _is_literal(self.options):
            return None
        own = self.definition
        try:
            shapes = (tuple(dims.evaluate(size, sizes) for size in x.shape) for x in operands)
            types = [TensorType(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)]
            launch = [each(*types, **self.arguments) for each in (own.blocks, own.shared_bytes)]
            result = str(self.infer(*types))
        except Exception:  # planning reports it with the node, unless it drops the node
            return None
        return repr((super().fingerprint(sizes), self.options, own.threads, launch, result))


def _is_literal(value: Any) -> bool:
    """Whether `repr` shows all that a template can find in `value`."""
    if type(value) in (tuple, list, dict):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)


class CustomGradient(CustomOp, Copy):  # type: ignore[override]
    """A copy of a composition's result, followed by its operands, that carries a user's VJP."""

    def infer(self, result: TensorType, *operands: TensorType) -> TensorType:
        return result

    def vjp(self, slot: int, grad: Value, out: Value, *operands: Value) -> Any:
        return super().vjp(slot - 1, grad, out, *operands[1:]) if slot else None
