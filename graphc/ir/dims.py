"""Named dimensions: sizes that are known only when a program is called."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn, TypeAlias, TypeVar

from graphc.errors import Error
from graphc.ir.assumptions import assume_at_most

_LONGEST_TEXT = 120  # characters of a factor, beyond which a digest stands for its middle
_MOST_TERMS = 16  # of a polynomial. A longer one is kept in brackets, as one factor
_MOST_CASES = 3  # positive parts of which `_bounds` tries both sides
_HUGE = 1 << 62  # more than any size

_T = TypeVar("_T")
_Bounds: TypeAlias = tuple[float, float]  # whole numbers, or infinite
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "({} // {})": operator.floordiv,
    "max({}, 0)": lambda size: max(size, 0),
    "({} > 0)": lambda size: int(size > 0),
    "({})": operator.pos,
}
_QUOTIENT, _POSITIVE_PART, _IS_POSITIVE, _SUM = _FUNCTIONS
_OPERATIONS = dict(zip(_FUNCTIONS, ("//", "positive_part", "is_positive", "loosened"), strict=True))


class _Factor(str):
    """A name, or a function of sizes, as its text.

    All that is asked of it is worked out when it is made, so formulas may nest to any depth.
    """

    function: str | None = None
    arguments: tuple[Size, ...] = ()
    bounds: _Bounds = 0, math.inf
    names: frozenset[str]
    last: tuple[Mapping[str, int], int] | None = None  # the named sizes last given, and its value

    @staticmethod
    def of(function: str, bounds: _Bounds, *arguments: Size) -> Size:
        if bounds[0] == bounds[1]:
            return int(bounds[0])
        text = function.format(*map(_bracketed if function == _QUOTIENT else str, arguments))
        if len(text) > _LONGEST_TEXT:
            digest = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
            text = f"<{text[:24]}...{digest}>"
        factor = _Factor(text)
        factor.function, factor.arguments, factor.bounds = function, arguments, bounds
        factor.names = frozenset[str]().union(*map(names_in, arguments))
        return Dim({(factor,): 1})


_Terms: TypeAlias = Mapping[tuple[_Factor, ...], int]


class Dim:
    """A polynomial in named sizes and functions of them. It equals its own, canonical, text."""

    __slots__ = ("_terms", "_text")

    def __init__(self, terms: _Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        texts = (_term_text(*term) for term in self._terms.items())
        self._text = " + ".join(texts).replace("+ -", "- ")

    @staticmethod
    def named(name: str) -> Dim:
        if not name.isidentifier():
            raise Error(f"{name!r} cannot name a dimension: use letters, digits and underscores")
        return _name(name)

    @property
    def is_name(self) -> bool:
        return self._text.isidentifier()

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return _leave_to_values(other)
        total = Counter(self._terms)
        total.update(_terms(other))
        size = _collect(total)
        return size if len(_terms(size)) <= _MOST_TERMS else loosened(size)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return _leave_to_values(other)
        sums = [self._terms, _terms(other)]
        if min(map(len, sums)) > 1 and math.prod(map(len, sums)) > _MOST_TERMS:
            sums = [_terms(loosened(Dim(each))) for each in sums]
        total: Counter[tuple[_Factor, ...]] = Counter()
        for left, a in sums[0].items():
            for right, b in sums[1].items():
                total[tuple(sorted(left + right))] += a * b
        return _collect(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return _collect({factors: -scale for factors, scale in self._terms.items()})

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

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the innermost factors first, so that `pickle` and `deepcopy` do not recurse."""
        return _rebuilt, (_factors_in(self, lambda _: False), self._terms)


Size: TypeAlias = int | Dim


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    """Return the number that `size` stands for, given the named sizes."""
    values: dict[_Factor, int] = {}

    def total(size: Size) -> int:
        terms = _terms(size).items()
        return sum(scale * math.prod(map(values.__getitem__, xs)) for xs, scale in terms)

    def is_known(factor: _Factor) -> bool:
        if (last := factor.last) is not None and last[0].items() <= sizes.items():
            values[factor] = last[1]
        return factor in values

    for factor in _factors_in(size, is_known):
        if factor.function is None:
            values[factor] = sizes[factor]
            continue
        try:
            values[factor] = _FUNCTIONS[factor.function](*map(total, factor.arguments))
        except ZeroDivisionError:
            raise Error(f"the size {factor} divides by zero") from None
        factor.last = {name: sizes[name] for name in factor.names}, values[factor]
    return total(size)


def fold(size: Size, apply: Callable[..., _T]) -> _T:
    """Compute `size` from its leaves, as `apply(operation, *arguments)` does each step.

    The operations are "name", "number", "+", "*" and those in `_OPERATIONS`.
    """
    values: dict[_Factor, _T] = {}

    def joined(operation: str, parts: Iterable[_T]) -> _T:
        return functools.reduce(functools.partial(apply, operation), parts)

    def term(factors: tuple[_Factor, ...], scale: int) -> _T:
        number = [] if factors and scale == 1 else [apply("number", scale)]
        return joined("*", [*number, *map(values.__getitem__, factors)])

    def total(size: Size) -> _T:
        return joined("+", itertools.starmap(term, _terms(size).items()))

    for factor in _factors_in(size, lambda _: False):
        if factor.function is None:
            values[factor] = apply("name", str(factor))
        else:
            values[factor] = apply(_OPERATIONS[factor.function], *map(total, factor.arguments))
    return total(size)


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    """Return `size` with numbers, or other sizes, in place of its names."""
    numbers = {name: own for name in names_in(size) if isinstance(own := sizes[name], int)}
    if numbers.keys() == names_in(size):
        return evaluate(size, numbers)
    operations: dict[str, Callable[..., Size]] = {
        **OPERATORS,
        "name": sizes.__getitem__,
        "number": int,
    }
    return fold(size, lambda operation, *arguments: operations[operation](*arguments))


def bounded(name: str, most: int) -> Size:
    """Return a named size that is known to be at most `most`. It `may_equal` any other."""
    return _Factor.of(_SUM, (0, most), _name(name))


def plain_text(size: Size) -> str:
    """Return a size's text without the brackets around `bounded` names."""
    return re.sub(r"\(([\w ]+)\)", r"\1", str(size))


def upper_bound(size: Size) -> int:
    """Return a number that `size`, which is computed from `bounded` ones, cannot exceed."""
    if (high := _bounds(size)[1]) == math.inf:
        raise Error(f"the size {size} has no bound that would fit in memory")
    return int(high)


def names_in(size: Size) -> set[str]:
    return {name for factors in _terms(size) for factor in factors for name in factor.names}


def positive_part(size: Size) -> Size:
    """Return max(size, 0)."""
    if isinstance(size, int):
        return max(size, 0)
    low, high = _bounds(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    # max(x, 0) = x + max(-x, 0). Using one of the two lets equal sizes cancel.
    is_turned = next(iter(_terms(size).values())) < 0
    own, highest = (-size, -low) if is_turned else (size, high)
    if (inner := _lone_factor(own, _POSITIVE_PART)) and inner[1] <= 0:
        own = inner[0].arguments[0] + inner[1]  # max(max(x, 0) - 1, 0) = max(x - 1, 0)
    return _Factor.of(_POSITIVE_PART, (0, highest), own) + (size if is_turned else 0)


def is_positive(size: Size) -> Size:
    """Return 1 if size > 0, and else 0."""
    low, high = _bounds(size)
    if (low, high) == (0, 1):
        return size
    if isinstance(size, Dim) and next(iter(size._terms.values())) < 0:
        return 1 - _Factor.of(_IS_POSITIVE, (high <= 0, low <= 0), 1 - size)
    return _Factor.of(_IS_POSITIVE, (low > 0, high > 0), size)


def most_bits(size: Size) -> int:
    """Return the bit length of a size, or for a named one, of any that fits in memory."""
    return max(size, 0).bit_length() if isinstance(size, int) else 40


def smaller(a: Size, b: Size) -> Size:
    return a - positive_part(a - b)


def from_front(index: Size, extent: Size) -> Size:
    """Turn an index that counts from the back if it is negative into one from the front."""
    return extent + index if index != 0 and _bounds(index)[1] <= 0 else index


def may_equal(a: Size, b: Size) -> bool:
    """Whether two sizes can meet in an op.

    Numbers and bare names must be the same. Computed sizes may be equal without looking it, so
    they pass here and are compared once the sizes are known.
    """
    if a == b:
        return True
    assume_at_most(a, b)
    assume_at_most(b, a)
    return any(isinstance(size, Dim) and not size.is_name for size in (a, b))


def loosened(size: Size) -> Size:
    """Return the same size, as a computed one, which `may_equal` any other."""
    return _Factor.of(_SUM, _plain_bounds(size), size)


def _name(name: str) -> Dim:
    factor = _Factor(name)
    factor.names = frozenset([name])
    return Dim({(factor,): 1})


def _terms(size: Any) -> _Terms:
    return size._terms if isinstance(size, Dim) else {(): int(size)}


def _collect(terms: _Terms) -> Size:
    terms = {factors: scale for factors, scale in terms.items() if scale}
    return Dim(terms) if any(terms) else terms.get((), 0)


def _rebuilt(factors: Iterable[_Factor], terms: _Terms) -> Dim:
    return Dim(terms)


def _factors_in(size: Size, is_skipped: Callable[[_Factor], bool]) -> list[_Factor]:
    """Return the factors of `size`, each once, and after those in its arguments."""
    done: dict[_Factor, None] = {}
    pending = [factor for factors in _terms(size) for factor in factors if not is_skipped(factor)]
    while pending:
        inner = (x for size in pending[-1].arguments for factors in _terms(size) for x in factors)
        if missing := [factor for factor in inner if factor not in done and not is_skipped(factor)]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def _lone_factor(size: Size, function: str) -> tuple[_Factor, int] | None:
    """Return the factor and the number, if the size is such a function plus a number."""
    terms = dict(_terms(size))
    number = terms.pop((), 0)
    match list(terms.items()):
        case [((factor,), 1)] if factor.function == function:
            return factor, number
    return None


def _divide(numerator: Any, denominator: Any) -> Size:
    if denominator == 0:
        raise Error(f"the size {numerator} is divided by zero")
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator // denominator
    if (exact := _exact_quotient(numerator, denominator)) is not None:
        return exact
    low, high = _bounds(numerator)
    if isinstance(denominator, Dim) or denominator < 0:
        is_natural = low >= 0 and _bounds(denominator)[0] >= 0
        largest = max(abs(low), abs(high))
        bounds = (0, high) if is_natural else (-largest, largest)
        return _Factor.of(_QUOTIENT, bounds, numerator, denominator)
    divisor = int(denominator)
    low, high = (x if isinstance(x, float) else x // divisor for x in (low, high))
    if inner := _lone_factor(numerator, _QUOTIENT):
        top, bottom = inner[0].arguments
        if isinstance(bottom, int) and 0 < bottom * divisor < _HUGE:
            numerator, divisor = top + inner[1] * bottom, bottom * divisor
    # Whole multiples come out, so that (n - 1) // 2 + 1 is (n + 1) // 2.
    whole = _terms(numerator).get((), 0) // divisor
    bounds = low - whole, high - whole
    return _Factor.of(_QUOTIENT, bounds, numerator - whole * divisor, divisor) + whole


def _exact_quotient(numerator: Size, denominator: Size) -> Size | None:
    """Return the exact quotient, if the terms that the denominator's first divides give it."""
    if numerator == denominator:
        return 1
    (divisors, divisor), *_ = _terms(denominator).items()
    quotient = _collect(
        {
            tuple((Counter(factors) - Counter(divisors)).elements()): scale // divisor
            for factors, scale in _terms(numerator).items()
            if not (scale % divisor or Counter(divisors) - Counter(factors))
        }
    )
    return quotient if quotient * denominator == numerator else None


def _bounds(size: Size) -> _Bounds:
    """Return bounds on `size`, perhaps loose ones. A max(x, 0) is tried as x and as 0."""
    cases = [
        (factors[0], scale)
        for factors, scale in _terms(size).items()
        if len(factors) == 1 and factors[0].function == _POSITIVE_PART
    ]
    low, high = _plain_bounds(size)
    for factor, scale in cases[:_MOST_CASES]:
        rest = size - Dim({(factor,): scale})
        sides = rest, rest + scale * factor.arguments[0]
        lows, highs = zip(*map(_plain_bounds, sides), strict=True)
        pick = max if scale > 0 else min
        low, high = max(low, pick(lows)), min(high, pick(highs))
    return low, high


def _plain_bounds(size: Size) -> _Bounds:
    low: float = 0
    high: float = 0
    for factors, scale in _terms(size).items():
        ends: list[float] = [scale]
        for factor in factors:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in factor.bounds]
        low, high = low + min(ends), high + max(ends)
    # Bounds that grow without limit say little, and would overflow a float.
    low = -math.inf if low < -_HUGE else min(low, _HUGE)
    return low, math.inf if high > _HUGE else max(high, -_HUGE)


def _leave_to_values(other: Any) -> Any:
    if isinstance(other, int | float | Dim):
        raise Error(
            "a named size supports +, -, *, // and % with whole numbers;"
            " for other arithmetic make it a value with g.constant(size)"
        )
    return NotImplemented


def _term_text(factors: tuple[_Factor, ...], scale: int) -> str:
    if not factors:
        return str(scale)
    return {1: "", -1: "-"}.get(scale, f"{scale}*") + "*".join(factors)


def _bracketed(size: Size) -> str:
    return str(size) if not isinstance(size, Dim) or size.is_name else f"({size})"


# The operations of `fold` that make a size of sizes.
OPERATORS: dict[str, Callable[..., Size]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": _divide,
    "positive_part": positive_part,
    "is_positive": is_positive,
    "loosened": loosened,
}
