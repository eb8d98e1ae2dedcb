"""`Gemm`, and `Einsum` as a chain of matmuls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphc.errors import Error
from graphc.frontends.onnx.table import translates
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.types import broadcast_shapes, product
from graphc.ops import reduce, slicing
from graphc.ops.core import Value
from graphc.ops.linalg import matmul
from graphc.ops.movement import broadcast_to, moveaxis

_Label = str | int  # a letter, or the place of an axis in the ellipsis, from its end


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return (x if x.dtype in dtypes.FLOATS else x.astype(dtypes.FLOAT64)) * factor

    y = scaled(matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    return (y if c is None or beta == 0 else y + scaled(c, beta)).astype(a.dtype)


@dataclass(frozen=True)
class _Labelled:
    """An operand of an einsum, with a label for each of its axes."""

    x: Value
    labels: list[_Label]

    def sizes(self, labels: Sequence[_Label]) -> tuple[Size, ...]:
        return tuple(self.x.shape[self.labels.index(label)] for label in labels)

    def arranged(self, labels: Sequence[_Label]) -> Value:
        return self.x.transpose([self.labels.index(label) for label in labels])

    def diagonal(self) -> _Labelled:
        """Take the diagonal over each repeated label, which leaves one axis for each."""
        x, labels = self.x, self.labels
        for label in labels:
            if len(axes := [n for n, each in enumerate(labels) if each == label]) > 1:
                square = moveaxis(x, axes, range(len(axes)))
                extent, rest = int(square.shape[0]), square.shape[len(axes) :]
                stride = sum(extent**power for power in range(len(axes)))
                x = slicing.narrow(square.reshape(extent ** len(axes), *rest), 0, 0, extent, stride)
                labels = [label, *(each for each in labels if each != label)]
        return _Labelled(x, labels)

    def keeping(self, kept: Collection[_Label]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = reduce.sum(self.x, axes).astype(self.x.dtype) if axes else self.x
        return _Labelled(total, [label for label in self.labels if label in kept])


@translates("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Translate `Einsum`, contracting the operands from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    pairs = zip(operands, left.split(","), strict=True)
    terms = [
        _Labelled(x, _labels(text, x.ndim - len(text.replace("...", "")))) for x, text in pairs
    ]
    if any(len(term.labels) != term.x.ndim for term in terms):
        raise Error(f"the equation {equation!r} does not fit the operands' dimensions")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(
            sorted(x for x, n in counts.items() if isinstance(x, str) and n == 1)
        )
    wanted = _labels(right, sum(isinstance(label, int) for label in counts))
    result, *rest = (term.diagonal() for term in terms)
    for number, term in enumerate(rest, 1):
        later = {label for each in rest[number:] for label in each.labels}
        result = _contract(result, term, later.union(wanted))
    return result.keeping(wanted).arranged(wanted)


def _labels(text: str, elided: int) -> list[_Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-elided if ellipsis else 0, 0), *after]


def _contract(a: _Labelled, b: _Labelled, kept: set[_Label]) -> _Labelled:
    a, b = a.keeping(kept.union(b.labels)), b.keeping(kept.union(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([x for x in shared if (x in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    leading, summed = (broadcast_shapes(a.sizes(each), b.sizes(each)) for each in (batch, inner))

    def matrices(term: _Labelled, own: list[_Label]) -> Value:
        whole = broadcast_to(term.arranged(batch + own + inner), leading + term.sizes(own) + summed)
        return whole.reshape((*leading, product(term.sizes(own)), product(summed)))

    result = matmul(matrices(a, rows), matrices(b, columns).mT)
    return _Labelled(
        result.reshape(leading + a.sizes(rows) + b.sizes(columns)), batch + rows + columns
    )
