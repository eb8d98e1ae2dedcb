"""Index expressions: integer arithmetic on loop variables, kept in simplest form.

Every movement op is a map between these. The fuser compares them to see whether one op reads
another element for element, and the kernel writer inspects them to find vector loads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

_OFFSETS_KEPT = 1024  # a model's layers ask for the same few again and again


@dataclass(frozen=True)
class Variable:
    """A loop counter, from 0 to `high`. The C variable called `name` holds `stride` times it."""

    name: str
    high: int
    stride: int = 1

    @property
    def variables(self) -> frozenset[str]:
        return frozenset([self.name])

    @property
    def rank(self) -> str:
        return self.name


@dataclass(frozen=True)
class Digit:
    """`base // divisor % modulus`. The base is never negative, so C's division agrees."""

    base: Index
    divisor: int
    modulus: int | None

    @property
    def high(self) -> int:
        return self.base.high // self.divisor if self.modulus is None else self.modulus - 1

    @property
    def variables(self) -> frozenset[str]:
        return self.base.variables

    @cached_property
    def rank(self) -> str:
        base = "+".join(f"{scale}{atom.rank}" for atom, scale in self.base.terms)
        return f"({base}+{self.base.offset})/{self.divisor}%{self.modulus}"


@dataclass(frozen=True)
class Lookup:
    """An index that is data, already known to lie between 0 and `high`."""

    scalar: Any  # opaque to the algebra, but for its `variables` and its `serial` number
    high: int

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(self.scalar.variables)

    @property
    def rank(self) -> str:
        return f"@{self.scalar.serial:012}"


Atom: TypeAlias = Variable | Digit | Lookup


@dataclass(frozen=True)
class Index:
    """A sum of scaled atoms and an offset, with the largest scale first."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(((atom, 1),)) if atom.high > 0 else Index()

    @staticmethod
    def variable(name: str, extent: int, stride: int = 1) -> Index:
        """Return a variable that takes the multiples of `stride` below `extent`."""
        return Index.of(Variable(name, (extent - 1) // stride, stride)) * stride

    @cached_property
    def low(self) -> int:
        return self.offset + sum(scale * atom.high for atom, scale in self.terms if scale < 0)

    @cached_property
    def high(self) -> int:
        return self.offset + sum(scale * atom.high for atom, scale in self.terms if scale > 0)

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(atom.variables for atom, _ in self.terms))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _collect(self.terms + other.terms, self.offset + other.offset)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        terms = tuple((atom, scale * factor) for atom, scale in self.terms)
        return Index(terms, self.offset * factor) if factor else Index()

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if factored := rest._factor(divisor):
            unit, coarse, _ = factored
            return whole + coarse // (divisor // unit)
        match rest:
            case Index(((Digit(base, inner, None), 1),), 0):
                return whole + base // (inner * divisor)
            case Index(((Digit(base, inner, int(modulus)), 1),), 0) if modulus % divisor == 0:
                return whole + base // (inner * divisor) % (modulus // divisor)
        return whole + Index.of(Digit(rest, divisor, None))

    def __mod__(self, modulus: int) -> Index:
        _, rest = self._split(modulus)
        if rest.high < modulus:
            return rest
        if factored := rest._factor(modulus):
            unit, coarse, fine = factored
            return coarse % (modulus // unit) * unit + fine
        match rest:
            case Index(((Digit(base, divisor, outer), 1),), 0) if not (outer or 0) % modulus:
                return Index.of(Digit(base, divisor, modulus))
        return Index.of(Digit(rest, 1, modulus))

    def is_multiple_of(self, unit: int) -> bool:
        return self.offset % unit == 0 and all(scale % unit == 0 for _, scale in self.terms)

    def _split(self, unit: int) -> tuple[Index, Index]:
        """Return `whole` and `rest`, where self = whole * unit + rest and 0 <= rest.low < unit."""
        whole = tuple((atom, scale // unit) for atom, scale in self.terms if scale % unit == 0)
        rest = Index(tuple(term for term in self.terms if term[1] % unit), self.offset)
        carry = rest.low // unit
        return Index(whole, carry), rest - carry * unit

    def _factor(self, number: int) -> tuple[int, Index, Index] | None:
        """Find the largest `unit` in `number` with self = coarse * unit + fine and fine < unit."""
        unit = number
        for _, scale in self.terms:
            unit = math.gcd(unit, scale)
            if unit == 1:
                break
            coarse, fine = self._split(unit)
            if fine.high < unit:
                return unit, coarse, fine
        return None


@dataclass(frozen=True)
class Within:
    """The condition 0 <= index < extent."""

    index: Index
    extent: int


Guard: TypeAlias = tuple[Within, ...]


def within(index: Index, extent: int) -> Guard:
    """Return the guard 0 <= index < extent, on the fewest variables. Empty if it always holds."""
    if index.low >= 0 and index.high < extent:
        return ()
    if factored := index._factor(extent):
        unit, coarse, _ = factored
        return (Within(coarse, extent // unit),)
    return (Within(index, extent),)


def never_holds(guard: Guard) -> bool:
    return any(each.index.high < 0 or each.index.low >= each.extent for each in guard)


class _Unflattened(tuple[Index, ...]):
    """A position that remembers its offset, which its digits would not always add up to again."""

    offset: Index
    extents: tuple[int, ...]


def flatten(position: tuple[Index, ...], extents: tuple[int, ...]) -> Index:
    """Return the row-major offset of a position."""
    if isinstance(position, _Unflattened) and position.extents == extents:
        return position.offset
    return _sum_of_digits(position, extents)


@lru_cache(_OFFSETS_KEPT)
def _sum_of_digits(position: tuple[Index, ...], extents: tuple[int, ...]) -> Index:
    terms, start, stride = list[tuple[Atom, int]](), 0, 1
    for index, extent in zip(reversed(position), reversed(extents), strict=True):
        terms += [(atom, scale * stride) for atom, scale in index.terms]
        start, stride = start + index.offset * stride, stride * extent
    offset = _collect(terms, start)
    while (joined := _join_digits(offset)) is not None:
        offset = joined
    return offset


@lru_cache(_OFFSETS_KEPT)
def unflatten(offset: Index, extents: tuple[int, ...]) -> tuple[Index, ...]:
    """Return the position at a row-major offset."""
    position = []
    stride = total = math.prod(extents)
    for extent in extents:
        is_leading = stride == total
        stride //= extent
        index = offset // stride
        position.append(Index() if extent == 1 else index if is_leading else index % extent)
    result = _Unflattened(position)
    result.offset, result.extents = offset if total > 1 else Index(), extents
    return result


def _collect(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    scales: dict[Atom, int] = {}
    for atom, scale in terms:
        scales[atom] = scales.get(atom, 0) + scale
    kept = [term for term in scales.items() if term[1]]
    return Index(tuple(sorted(kept, key=lambda term: (-abs(term[1]), term[0].rank))), offset)


def _join_digits(index: Index) -> Index | None:
    """Undo one division: x // 10 * 10 + x % 10 is x. None if there is none to undo."""
    digits = [(atom, scale) for atom, scale in index.terms if isinstance(atom, Digit)]
    for low, scale in digits:
        for high, high_scale in digits:
            if (
                low.modulus is not None
                and high_scale == scale * low.modulus
                and high.divisor == low.divisor * low.modulus
                and high.base == low.base
            ):
                joined = low.base // low.divisor
                if high.modulus is not None:
                    joined %= low.modulus * high.modulus
                return index - Index(((high, high_scale), (low, scale))) + joined * scale
    return None
