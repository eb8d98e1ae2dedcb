"""The type of a value, and the checks on the arguments that describe one."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np

from graphc.errors import Error
from graphc.ir.dims import Dim, Size, may_equal
from graphc.ir.dtypes import UINT8, DType

Shape: TypeAlias = tuple[Size, ...]
ShapeLike: TypeAlias = Size | str | Sequence[Size | str]
Axes: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True)
class TensorType:
    """A shape and a dtype. Memory is always dense and row-major."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape as plain numbers, for the passes that run after named sizes are bound."""
        return self.shape  # type: ignore[return-value]

    @cached_property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class TupleType(TensorType):
    """The type of a node with several results, each of which a `GetTupleElement` selects.

    The node's own buffer, if it has a shape, is the workspace of its kernel.
    """

    members: tuple[TensorType, ...]

    @staticmethod
    def of(members: Iterable[TensorType], workspace: int = 0) -> TupleType:
        return TupleType((workspace,) if workspace else (), UINT8, tuple(members))

    def __str__(self) -> str:
        return super().__str__() if self.shape else f"({', '.join(map(str, self.members))})"


def product(sizes: Sequence[Any]) -> Size:
    return cast(Size, math.prod(sizes))


def with_axis(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    """`shape`, with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(may_equal, a, b)))


def as_integer(number: Any, what: str) -> int:
    if isinstance(number, bool) or not isinstance(number, int | np.integer):
        raise Error(f"{what} must be a whole number, not {number!r}")
    return operator.index(number)


def as_count(number: Any, what: str, least: int = 1) -> int:
    if (count := as_integer(number, what)) < least:
        raise Error(f"{what} must be at least {least}, not {count}")
    return count


def as_size(size: Any) -> Size:
    if isinstance(size, str):
        return Dim.named(size)
    return size if isinstance(size, Dim) else as_integer(size, "a size")


def as_sizes(sizes: Any) -> Shape:
    """One size or several, which may be negative."""
    return tuple(map(as_size, sizes if isinstance(sizes, list | tuple | np.ndarray) else [sizes]))


def as_shape(shape: Any) -> Shape:
    sizes = as_sizes(shape)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Error(f"the shape {sizes} has a negative size")
    return sizes


def as_axis(axis: Any, rank: int) -> int:
    number = as_integer(axis, "an axis")
    if not -rank <= number < rank:
        raise Error(f"axis {number} does not exist in {rank} dimensions")
    return number % rank


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front. None stands for all of them."""
    if axes is None:
        return tuple(range(rank))
    given = axes if isinstance(axes, list | tuple | range) else [axes]
    numbers = tuple(as_axis(axis, rank) for axis in given)
    if len(set(numbers)) < len(numbers):
        raise Error(f"the axes {tuple(given)} name one axis twice")
    return numbers


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and not may_equal(size, result[axis]):
                is_named = isinstance(size, Dim) or isinstance(result[axis], Dim)
                why = " (a named size matches only itself and 1)" if is_named else ""
                raise Error(f"shapes do not broadcast: {result[axis]} against {size}{why}")
    return tuple(result)
