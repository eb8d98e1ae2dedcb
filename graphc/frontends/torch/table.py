"""The table of translations: for each ATen op, a function that builds it from our ops.

A name such as "sum" stands for all of an op's overloads, and "max.dim" for one. The function takes
the schema's positional arguments with their defaults filled in, and those of its keyword arguments
that it names. One that takes `call` is given the `AtenCall`. It refuses by raising `Error`.
Its results are cast to the types that PyTorch gives them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from torch import fx

from graphc.frontends.torch.symbols import Symbols
from graphc.frontends.torch.tensors import as_dtype, traced
from graphc.ir.dtypes import DType
from graphc.ir.types import Shape
from graphc.ops.core import Builder, Value

_F = TypeVar("_F", bound=Callable[..., Any])

Draw: TypeAlias = Callable[[Shape, DType], Value]  # gives fresh uniform numbers in [0, 1)

TRANSLATIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class TranslationOptions:
    """What differs between the backend and `from_torch`."""

    draw: Draw
    differentiates: bool  # whether gradients will be ours, and not traced by PyTorch
    convolution_precision: str | None = None


@dataclass(frozen=True)
class AtenCall:
    """A node that is being translated."""

    graph: Builder
    node: fx.Node
    symbols: Symbols
    options: TranslationOptions
    value_of: Callable[[fx.Node], Any]

    @property
    def dtype(self) -> DType:
        """The type of the first result."""
        return as_dtype(self._first_result.dtype)

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        return self.symbols.shape(self._first_result)

    def operand(self, x: Any, dtype: DType) -> Value:
        """Return a value, a number or a size as a value of this type."""
        return x.astype(dtype) if isinstance(x, Value) else self.graph.full((), x, dtype)

    @property
    def _first_result(self) -> Any:
        result = traced(self.node)
        return result[0] if isinstance(result, list | tuple) else result


def translates(names: str) -> Callable[[_F], _F]:
    """Enter a function for these ops. A name outside ATen has a prefix, as in "prims::add"."""

    def enter(function: _F) -> _F:
        TRANSLATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def name_of(target: Any) -> str:
    """Return an op's name as the table has it, with its overload unless that is the default."""
    if hasattr(target, "_schema"):
        return target.name().removeprefix("aten::")
    return getattr(target, "__name__", str(target))


def translation_of(target: Any) -> Callable[..., Any] | None:
    if not hasattr(target, "_schema") or target._schema.is_mutable:
        return None
    op, _, overload = name_of(target).partition(".")
    return TRANSLATIONS.get(f"{op}.{overload or 'default'}", TRANSLATIONS.get(op))
