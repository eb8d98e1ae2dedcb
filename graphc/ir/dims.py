"""Named dimensions: sizes that are known only when a program is called."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

from graphc.errors import Error


@dataclass(frozen=True)
class _Quotient:
    numerator: Size
    denominator: Size

    def __str__(self) -> str:
        return f"({_bracketed(self.numerator)} // {_bracketed(self.denominator)})"


@dataclass(frozen=True)
class _PositivePart:
    size: Dim

    def __str__(self) -> str:
        return f"max({self.size}, 0)"


_Factor: TypeAlias = str | _Quotient | _PositivePart
_Terms: TypeAlias = Mapping[tuple[_Factor, ...], int]


class Dim:
    """A polynomial in named sizes. Its form is canonical, so it equals its own text."""

    __slots__ = ("_terms", "_text")

    def __init__(self, terms: _Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: _rank(term[0])))
        texts = (_term_text(*term) for term in self._terms.items())
        self._text = " + ".join(texts).replace("+ -", "- ")

    @staticmethod
    def named(name: str) -> Dim:
        if not name.isidentifier():
            raise Error(f"{name!r} cannot name a dimension: use letters, digits and underscores")
        return Dim({(name,): 1})

    @property
    def is_name(self) -> bool:
        return self._text.isidentifier()

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return _leave_to_values(other)
        total = Counter(self._terms)
        total.update(_terms(other))
        return _collect(total)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return _leave_to_values(other)
        total: Counter[tuple[_Factor, ...]] = Counter()
        for left, a in self._terms.items():
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right, key=str))] += a * b
        return _collect(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return _leave_to_values(other)
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return _leave_to_values(other)

    __rtruediv__ = __pow__ = __truediv__

    def __int__(self) -> NoReturn:
        raise Error(f"the size {self} is not known until the program is called")

    __float__ = __int__

    def __eq__(self, other: object) -> bool:
        return self._text == str(other) if isinstance(other, Dim | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text


Size: TypeAlias = int | Dim


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    """The number that `size` stands for, given the named sizes."""

    def value(factor: _Factor) -> int:
        if isinstance(factor, str):
            return sizes[factor]
        if isinstance(factor, _PositivePart):
            return max(evaluate(factor.size, sizes), 0)
        if denominator := evaluate(factor.denominator, sizes):
            return evaluate(factor.numerator, sizes) // denominator
        raise Error(f"the size {factor} divides by zero")

    return sum(scale * math.prod(map(value, factors)) for factors, scale in _terms(size).items())


def names_in(size: Size) -> set[str]:
    names: set[str] = set()
    for factors in _terms(size):
        for factor in factors:
            if isinstance(factor, str):
                names.add(factor)
            elif isinstance(factor, _PositivePart):
                names |= names_in(factor.size)
            else:
                names |= names_in(factor.numerator) | names_in(factor.denominator)
    return names


def positive_part(size: Size) -> Size:
    """max(size, 0)."""
    if isinstance(size, int):
        return max(size, 0)
    if _is_never_negative(size):
        return size
    if _is_never_negative(-size):
        return 0
    # max(x, 0) = x + max(-x, 0). Using one of the two lets equal sizes cancel.
    if next(iter(size._terms.values())) < 0:
        return size + positive_part(-size)
    return Dim({(_PositivePart(size),): 1})


def smaller(a: Size, b: Size) -> Size:
    return a - positive_part(a - b)


def from_front(index: Size, extent: Size) -> Size:
    """An index that counts from the back if it is negative, as one that counts from the front."""
    return extent + index if index != 0 and _is_never_negative(-index) else index


def may_equal(a: Size, b: Size) -> bool:
    """Whether two sizes can meet in an op.

    Numbers and bare names must be the same. Computed sizes may be equal without looking it, so
    they pass here and are compared once the sizes are known.
    """
    return a == b or any(isinstance(size, Dim) and not size.is_name for size in (a, b))


def _terms(size: Any) -> _Terms:
    return size._terms if isinstance(size, Dim) else {(): int(size)}


def _collect(terms: _Terms) -> Size:
    terms = {factors: scale for factors, scale in terms.items() if scale}
    return Dim(terms) if any(terms) else terms.get((), 0)


def _divide(numerator: Any, denominator: Any) -> Size:
    if denominator == 0:
        raise Error(f"the size {numerator} is divided by zero")
    if numerator == denominator:
        return 1
    (divisors, divisor), *others = _terms(denominator).items()
    exact = {}
    for factors, scale in _terms(numerator).items():
        if others or scale % divisor or Counter(divisors) - Counter(factors):
            return Dim({(_Quotient(numerator, denominator),): 1})
        exact[tuple((Counter(factors) - Counter(divisors)).elements())] = scale // divisor
    return _collect(exact)


def _is_never_negative(size: Size) -> bool:
    return all(
        scale >= 0
        and all(
            _is_never_negative(factor.numerator) and _is_never_negative(factor.denominator)
            for factor in factors
            if isinstance(factor, _Quotient)
        )
        for factors, scale in _terms(size).items()
    )


def _leave_to_values(other: Any) -> Any:
    if isinstance(other, int | float | Dim):
        raise Error(
            "a named size supports +, -, *, // and % with whole numbers;"
            " for other arithmetic make it a value with g.constant(size)"
        )
    return NotImplemented


def _rank(factors: tuple[_Factor, ...]) -> tuple[int, list[str]]:
    return -len(factors), [str(factor) for factor in factors]


def _term_text(factors: tuple[_Factor, ...], scale: int) -> str:
    if not factors:
        return str(scale)
    return {1: "", -1: "-"}.get(scale, f"{scale}*") + "*".join(map(str, factors))


def _bracketed(size: Size) -> str:
    return str(size) if isinstance(size, int) or size.is_name else f"({size})"
