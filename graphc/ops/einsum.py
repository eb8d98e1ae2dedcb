"""`einsum` and its relatives, as chains of matmuls."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphc.errors import Error
from graphc.ir import dims, dtypes
from graphc.ir.dims import Size
from graphc.ir.types import Shape, as_axes, as_count, product, same_shape
from graphc.ops import promotion, reduce
from graphc.ops.core import Value
from graphc.ops.indexing import take_checked
from graphc.ops.linalg import checked_precision, matmul
from graphc.ops.movement import broadcast_to, moveaxis, permute_dims, reshape
from graphc.ops.operation import operation
from graphc.ops.slicing import narrow

_Label: TypeAlias = str | int  # a letter, or an axis's place in the ellipsis, counted from its end
_Path: TypeAlias = list[tuple[int, int]]  # pairs of terms to contract. Each result goes to the end

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_TYPICAL_SIZE = 512  # what a named size counts as, in choosing a path
_MOST_SEARCHED = 5  # terms of which every path is tried. More are contracted greedily


@dataclass(frozen=True)
class _Labelled:
    """An operand of an einsum, with a label for each of its axes."""

    x: Value
    labels: Sequence[_Label]

    def sizes(self, labels: Sequence[_Label]) -> Shape:
        return tuple(self.x.shape[self.labels.index(each)] for each in labels)

    def arranged(self, labels: Sequence[_Label]) -> Value:
        """Return x with its axes in the order of `labels`, and size 1 for those that it lacks."""
        x = permute_dims(
            self.x, [self.labels.index(each) for each in labels if each in self.labels]
        )
        sizes = iter(x.shape)
        return reshape(x, [next(sizes) if each in self.labels else 1 for each in labels])

    def diagonal(self) -> _Labelled:
        """Take the diagonal over each repeated label, which leaves one axis for each."""
        x, labels = self.x, self.labels
        for label in self.labels:
            if len(axes := [axis for axis, each in enumerate(labels) if each == label]) > 1:
                x = _diagonal(moveaxis(x, axes, range(len(axes))), len(axes), label)
                labels = [label, *(each for each in labels if each != label)]
        return _Labelled(x, labels)

    def fitted(self, sizes: Mapping[_Label, Size]) -> _Labelled:
        """Drop the axes that broadcast, and hold the others to their labels' sizes."""
        pairs = zip(self.labels, self.x.shape, strict=True)
        labels = [label for label, size in pairs if size != 1 or sizes[label] == 1]
        x = reshape(self.x, self.sizes(labels))
        return _Labelled(broadcast_to(x, [sizes[each] for each in labels]), labels)

    def keeping(self, kept: Collection[_Label]) -> _Labelled:
        """Sum over all labels but those `kept`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = reduce.sum(self.x, axes).astype(self.x.dtype) if axes else self.x
        return _Labelled(total, [label for label in self.labels if label in kept])


@operation
def einsum(subscripts: str, *operands: Any, precision: str | None = None) -> Value:
    """Sums of products in NumPy's notation, as matmuls in the order that takes the least work.

    In choosing that order, a named size counts as 512. An output without `...` sums over it.

    >>> x = graphc.Graph().constant([[1, 2], [3, 4]])
    >>> graphc.compile(graphc.einsum("ij,kj->ik", x, x), on="cpu")().numpy().tolist()
    [[5, 11], [11, 25]]
    """
    if not isinstance(subscripts, str):
        raise Error("needs its subscripts first, as a string such as 'ij,jk->ik'")
    precision = checked_precision(precision)
    terms, output = _parse(subscripts, promotion.promote(operands))
    terms = [term.diagonal() for term in terms]
    sizes = _label_sizes(terms)
    terms = [term.fitted(sizes) for term in terms]
    guesses = {label: _guess(size) for label, size in sizes.items()}
    for pair in _cheapest_path([{*term.labels} for term in terms], {*output}, guesses)[1]:
        rest = [term for number, term in enumerate(terms) if number not in pair]
        kept = {*output}.union(*(term.labels for term in rest))
        terms = [*rest, _contract(terms[pair[0]], terms[pair[1]], kept, precision)]
    return terms[0].keeping(output).arranged(output)


@operation
def tensordot(x1: Any, x2: Any, axes: Any = 2, *, precision: str | None = None) -> Value:
    """Sums of products over the last `axes` of x1 and the first of x2, or a list of each's axes."""
    a, b = promotion.promote([x1, x2])
    if not isinstance(axes, list | tuple):
        count = as_count(axes, "axes", 0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise Error(f"axes must be a count, or a list of axes for each operand, not {axes!r}")
    left, right = as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim)
    summed = tuple(a.shape[axis] for axis in left)
    if not same_shape(summed, other := tuple(b.shape[axis] for axis in right)):
        raise Error(f"the summed axes differ in size: {summed} against {other}")
    labels = [left[right.index(axis)] if axis in right else ~axis for axis in range(b.ndim)]
    terms = _Labelled(a, range(a.ndim)), _Labelled(b, labels)
    sizes = _label_sizes(terms)
    first, second = (term.fitted(sizes) for term in terms)
    return _contract(first, second, sizes.keys() - left, checked_precision(precision)).x


@operation
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Value:
    """The dot products of the vectors along an axis. The other axes broadcast."""
    a, b = (moveaxis(x, axis, -1) for x in promotion.promote([x1, x2]))
    if not dims.may_equal(a.shape[-1], b.shape[-1]):
        raise Error(f"the vectors differ in length: {a.shape[-1]} against {b.shape[-1]}")
    return _sum_of_products(a, b, [-1])


@operation
def outer(x1: Any, x2: Any) -> Value:
    """The matrix of each element of x1 times each element of x2."""
    a, b = promotion.promote([x1, x2])
    return reshape(a, (a.size, 1)) * reshape(b, b.size)


def _parse(subscripts: str, operands: Sequence[Value]) -> tuple[list[_Labelled], list[_Label]]:
    """Return the labelled operands, and the labels of the output."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise Error(f"{subscripts!r} is for {len(texts)} operands, not {len(operands)}")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        labels = _labels(text, x.ndim - len(text.replace("...", "")))
        if len(labels) != x.ndim:
            raise Error(f"the subscripts {text!r} do not fit an operand of {x.ndim} dimensions")
        terms.append(_Labelled(x, labels))
    counts = Counter(label for term in terms for label in term.labels)
    letters = sorted(label for label in counts if isinstance(label, str))
    implicit = "..." + "".join(letter for letter in letters if counts[letter] == 1)
    output = _labels(right if arrow else implicit, len(counts) - len(letters))
    for label in output:
        if label not in counts:
            raise Error(f"the output's label {label!r} is in no operand")
        if output.count(label) > 1:
            raise Error(f"the output has the label {label!r} twice")
    return terms, output


def _labels(text: str, elided: int) -> list[_Label]:
    if not (match := _TERM.fullmatch(text)):
        raise Error(f"subscripts are letters with at most one '...', not {text!r}")
    before, ellipsis, after = match.groups()
    return [*before, *range(-elided if ellipsis else 0, 0), *after]


def _label_sizes(terms: Sequence[_Labelled]) -> dict[_Label, Size]:
    sizes: dict[_Label, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size != 1 and not dims.may_equal(size, sizes[label]):
                name = label if isinstance(label, str) else "..."
                raise Error(f"the sizes of {name!r} differ: {sizes[label]} against {size}")
    return sizes


def _diagonal(x: Value, count: int, label: _Label) -> Value:
    """Return the diagonal of the first `count` axes."""
    extent, rest = x.shape[0], x.shape[count:]
    if not same_shape(x.shape[:count], (extent,) * count):
        raise Error(f"the repeated label {label!r} needs equal sizes, not {x.shape[:count]}")
    flat = reshape(x, (product([extent] * count), *rest))
    stride = sum(product([extent] * power) for power in range(count))
    if isinstance(stride, int):
        return narrow(flat, 0, 0, extent, stride)
    return take_checked(flat, x.graph.arange(extent) * stride, 0)  # a view's step must be a number


def _guess(size: Size) -> int:
    return max(dims.evaluate(size, dict.fromkeys(dims.names_in(size), _TYPICAL_SIZE)), 1)


def _cheapest_path(
    terms: list[set[_Label]], output: set[_Label], sizes: Mapping[_Label, int]
) -> tuple[int, _Path]:
    """Return the number of multiplications, and the path that takes so few."""

    def volume(labels: set[_Label]) -> int:
        return math.prod(sizes[label] for label in labels)

    def after(i: int, j: int) -> list[set[_Label]]:
        rest = [term for number, term in enumerate(terms) if number not in (i, j)]
        return [*rest, (terms[i] | terms[j]) & output.union(*rest)]

    def growth(pair: tuple[int, int]) -> tuple[int, int]:
        """Return by how much a contraction grows the terms, and to break ties, its own size."""
        size = volume(after(*pair)[-1])
        return size - sum(volume(terms[number]) for number in pair), size

    def beginning_with(i: int, j: int) -> tuple[int, _Path]:
        cost, path = _cheapest_path(rest := after(i, j), output, sizes)
        return cost + volume(rest[-1] | (terms[i] & terms[j])), [(i, j), *path]

    pairs = list(itertools.combinations(range(len(terms)), 2))
    tried = pairs if len(terms) <= _MOST_SEARCHED else [min(pairs, key=growth)]
    return min(itertools.starmap(beginning_with, tried), default=(0, []))


def _contract(a: _Labelled, b: _Labelled, kept: set[_Label], precision: str | None) -> _Labelled:
    """Multiply two terms, and sum over all labels but those `kept`."""
    a, b = a.keeping(kept.union(b.labels)), b.keeping(kept.union(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([x for x in shared if (x in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    labels = batch + rows + columns
    if not inner or not (rows or columns):  # these fuse, and as GEMMs would waste their tiles
        factors = a.arranged(labels + inner), b.arranged(labels + inner)
        return _Labelled(_sum_of_products(*factors, range(-len(inner), 0)), labels)

    def matrices(term: _Labelled, *sides: list[_Label]) -> Value:
        shape = *term.sizes(batch), *(product(term.sizes(side)) for side in sides)
        return reshape(term.arranged(sum(sides, batch)), shape)

    result = matmul(matrices(a, rows, inner), matrices(b, inner, columns), precision=precision)
    return _Labelled(reshape(result, a.sizes(batch + rows) + b.sizes(columns)), labels)


def _sum_of_products(a: Value, b: Value, axes: Sequence[int]) -> Value:
    """Return the sum of a * b in their type. As in a matmul, 16-bit floats work in float32."""
    wide = dtypes.widened(a.dtype)
    return reduce.sum(a.astype(wide) * b.astype(wide), axes).astype(a.dtype)
