"""Scalar expressions: how one element of a value is computed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphc.ir.dtypes import DType
from graphc.ir.index import Digit, Guard, Index, Lookup
from graphc.ir.types import TensorType

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Scalar:
    """Scalars compare by identity: a shared subexpression is one object."""

    dtype: DType
    serial: int = field(default_factory=lambda: next(_serials), init=False)
    variables: frozenset[str] = field(init=False)  # of the loops that it changes with

    @property
    def arguments(self) -> Sequence[Scalar]:
        return ()

    @property
    def indices(self) -> Sequence[Index]:
        return ()

    def __post_init__(self) -> None:
        # At once, while the operands' are known: on demand it would recurse to any depth.
        self.variables = frozenset[str]().union(
            *(argument.variables for argument in self.arguments),
            *(index.variables for index in self.indices),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, #{self.serial})"


@dataclass(eq=False, repr=False)
class Literal(Scalar):
    value: Any


@dataclass(eq=False, repr=False)
class Coordinate(Scalar):
    """An index, as a number."""

    index: Index

    @property
    def indices(self) -> Sequence[Index]:
        return (self.index,)


@dataclass(eq=False, repr=False)
class Holds(Scalar):
    """Whether a guard holds."""

    guard: Guard

    @property
    def indices(self) -> Sequence[Index]:
        return [condition.index for condition in self.guard]


@dataclass(eq=False, repr=False)
class Call(Scalar):
    """A function of templates/include/math.cuh, or a C operator such as "+" or "?"."""

    function: str
    operands: tuple[Scalar, ...]
    takes_type: bool = False  # the function cannot tell `dtype` from its operands

    @property
    def arguments(self) -> Sequence[Scalar]:
        return self.operands


class Shuffle(Call):
    """A call that all the lanes of a warp make together, and so never under a condition."""


@dataclass(eq=False, repr=False)
class Load(Scalar):
    """An element of a node that is in memory; zero, and no access, where the guard fails."""

    node: int
    offset: Index
    guard: Guard

    @property
    def indices(self) -> Sequence[Index]:
        return (self.offset, *(condition.index for condition in self.guard))


@dataclass(eq=False, repr=False)
class Given(Scalar):
    """A value that the kernel's template computes, such as a sum."""

    name: str
    position: Index
    is_vector: bool

    @property
    def indices(self) -> Sequence[Index]:
        return (self.position,)


@dataclass(frozen=True)
class Element:
    """What an op sees when it is asked for its element at `position`."""

    position: tuple[Index, ...]
    type: TensorType
    operands: Sequence[TensorType]
    reader: Callable[[int, tuple[Index, ...], Guard], Scalar]

    def read(self, slot: int, position: Iterable[Index], guard: Guard = ()) -> Scalar:
        """An operand's element. Where `guard` fails it is arbitrary, and touches no memory."""
        return self.reader(slot, position if isinstance(position, tuple) else (*position,), guard)


def subexpressions(scalar: Scalar) -> Iterator[Scalar]:
    """The scalars that `scalar` uses directly, those in its indices included."""
    yield from scalar.arguments
    indices = list(scalar.indices)
    while indices:
        for atom, _ in indices.pop().terms:
            if isinstance(atom, Lookup):
                yield atom.scalar
            elif isinstance(atom, Digit):
                indices.append(atom.base)


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every scalar that `roots` depend on, once each, operands first."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        for part in subexpressions(pending.pop()):
            if part not in seen:
                seen.add(part)
                pending.append(part)
    return sorted(seen, key=lambda scalar: scalar.serial)


def loads_in(*roots: Scalar) -> list[Load]:
    return [scalar for scalar in walk(roots) if isinstance(scalar, Load)]
