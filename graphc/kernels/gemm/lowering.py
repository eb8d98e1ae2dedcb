"""Choosing how each matrix product runs, and preparing its operands for that.

All that decides a product's bits is settled here, from its shape and the card alone.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.types import with_axis
from graphc.kernels.gemm.ops import Engine, Gemm, HighPart, LowPart
from graphc.kernels.gemm.rewrites import as_thin_product, cut_at_seams, is_transposed, transposed
from graphc.kernels.gemm.tiles import LINE_BYTES, GemmProblem, best_tile
from graphc.kernels.layouts import (
    VECTOR_BYTES,
    Im2colLayout,
    StridedLayout,
    operand_layout,
    views_behind,
)
from graphc.ops import reduce
from graphc.ops.builder import Builder
from graphc.ops.collective import here
from graphc.ops.creation import Input
from graphc.ops.linalg import MatMul
from graphc.ops.movement import expand_dims
from graphc.ops.slicing import narrow, pad
from graphc.ops.value import Value
from graphc.passes.rewrite import CseBuilder, rewrite

_LAUNCH_CYCLES = 6000
_PIECE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_PIECE_UNIT = 64  # so that no warp's step along k straddles two pieces
_LEAST_PIECE, _LEAST_SPLIT_DEPTH = 256, 1024
_DIRECT_TYPES, _LEAST_DIRECT = (*dtypes.HALVES, dtypes.FLOAT32), 4
_LONG_BYTES = 16 * LINE_BYTES  # a copy's rows can then afford to be whole cache lines
_LARGEST_EXTENT = 1 << 30  # the tensor-core templates count rows and columns in 32 bits


def choose_engines(computation: Computation, card: Card, default_precision: str) -> Computation:
    """An operand that several products share is prepared once on each context."""

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, MatMul):
            return None
        plain = GemmProblem.plain(*(x.type for x in operands))
        precision = op.precision or default_precision
        # Turning windows for wgmma would mean storing them.
        turns = plain.dtype == dtypes.FLOAT32 and Im2colLayout(False) in map(
            _lines, operands, (0, 1)
        )
        engines = _engines(plain, precision, card, card.has_wgmma and not turns)
        problems = [problem for engine in engines for problem in _splits(engine)]
        copies = [functools.partial(_copied, x, _lines(x, slot)) for slot, x in enumerate(operands)]
        problem = min(problems, key=lambda each: _cycles(each, sum(x(each) for x in copies), card))
        if not problem.engine.takes_views:
            needs = problem.planes, _needs_k_major(problem)
            pairs = zip(
                *(_prepare(x, slot, *needs) for slot, x in enumerate(operands)), strict=True
            )
            operands = [plane for pair in pairs for plane in pair]
        result = graph.apply(Gemm(precision, problem.engine, problem.k_per_split), *operands)
        if problem.split_k > 1:
            result = reduce.sum(result, -3, dtype=result.dtype).astype(plain.dtype)
        return result

    return rewrite(computation, rule, into=CseBuilder()).finish()


def choose_staged_engines(
    computation: Computation, card: Card, default_precision: str
) -> Computation:
    """As a direct product or a reduction of rows, which can keep an operand in registers."""

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op, MatMul):
            return None
        (a, b), precision = operands, op.precision or default_precision
        plain = GemmProblem.plain(a.type, b.type)
        has_cores = precision != "fma" and plain.dtype in _DIRECT_TYPES
        has_cores = has_cores and _has_cores(card, plain.dtype, plain.dtype == dtypes.FLOAT32)
        if has_cores and min(plain.m, plain.k, plain.n) >= _LEAST_DIRECT:
            products = (
                graph.apply(Gemm(precision, Engine.DIRECT, x.type.extents[-1], True), x, y)
                for x, y in cut_at_seams(a, b)
            )
            return functools.reduce(operator.add, products)
        matrix = a if plain.n == 1 else b
        if not _is_fixed(matrix) and (thin := as_thin_product(a, b)) is not None:
            return thin  # which reads the matrix in the order of its memory
        wide = dtypes.widened(plain.dtype)
        terms = expand_dims(a.astype(wide), -2) * expand_dims(transposed(b).astype(wide), -3)
        return reduce.sum(terms, -1, dtype=wide).astype(plain.dtype)

    return rewrite(computation, rule).finish()


def _is_fixed(x: Value) -> bool:
    """Whether a value of a loop's body is a view of something that no step changes."""
    pending, seen = [x], {x}
    while pending:
        if (value := pending.pop()).op.kind is Kind.VIEW:
            pending += (fresh := set(value.operands) - seen)
            seen |= fresh
        elif type(value.op) is not Input:
            return False
    return True


def _engines(
    plain: GemmProblem, precision: str, card: Card, has_wgmma: bool
) -> Iterator[GemmProblem]:
    yield plain
    planes = 2 if plain.dtype == dtypes.FLOAT32 and precision != "tf32" else 1
    is_suitable = precision != "fma" and max(plain.m, plain.k, plain.n) < _LARGEST_EXTENT
    if is_suitable and _has_cores(card, plain.dtype, planes == 2):
        has_wgmma &= plain.dtype != dtypes.FLOAT64
        yield replace(plain, engine=Engine.WGMMA if has_wgmma else Engine.MMA, planes=planes)
        if planes == 2:
            yield replace(plain, engine=Engine.DIRECT)


def _has_cores(card: Card, dtype: dtypes.DType, is_3xtf32: bool) -> bool:
    """Whether the card has tensor cores that are worth using for the type."""
    return card.splits_float32 if is_3xtf32 else card.mma_rate(dtype) > 0


def _splits(whole: GemmProblem) -> Iterator[GemmProblem]:
    """A few tiles of a long k would leave the card idle. Pieces are added in a fixed order."""
    yield whole
    for count in _PIECE_COUNTS if whole.k >= _LEAST_SPLIT_DEPTH else ():
        if (piece := math.ceil(whole.k / count / _PIECE_UNIT) * _PIECE_UNIT) >= _LEAST_PIECE:
            yield replace(whole, k_per_split=piece)


def _cycles(problem: GemmProblem, copied: int, card: Card) -> float:
    """With those of preparing so many bytes of the operands, and of adding up the pieces."""
    added = (
        (problem.split_k > 1)
        * problem.batch
        * problem.split_k
        * problem.m
        * problem.n
        * problem.result.itemsize
    )
    rate = card.memory_rate * card.multiprocessors
    others = (_LAUNCH_CYCLES + nbytes / rate for nbytes in (copied, added) if nbytes)
    return best_tile(problem, card)[1] + sum(others)


def _copied(x: Value, lines: StridedLayout | Im2colLayout | None, problem: GemmProblem) -> int:
    """The bytes that `_prepare` reads and writes."""
    if problem.engine.takes_views or _is_ready(x, lines, problem.planes, _needs_k_major(problem)):
        return 0
    return (1 + problem.planes) * (
        _views(x)[-1] if isinstance(lines, Im2colLayout) else x
    ).type.nbytes


def _needs_k_major(problem: GemmProblem) -> bool:
    """wgmma transposes only 16-bit operands."""
    return problem.engine is Engine.WGMMA and problem.dtype == dtypes.FLOAT32


def _lines(x: Value, slot: int) -> StridedLayout | Im2colLayout | None:
    found = operand_layout(x.graph.dag, x.node, slot)
    return None if found is None else found[1]


def _views(x: Value) -> list[Value]:
    return [x.graph.values[node] for node in views_behind(x.graph.dag, x.node) or ()]


def _is_ready(
    x: Value, lines: StridedLayout | Im2colLayout | None, planes: int, needs_k_major: bool
) -> bool:
    if lines is None or planes > 1 or (needs_k_major and not lines.is_k_major):
        return False
    # A gather does not round to TF32.
    return isinstance(lines, StridedLayout) or x.dtype != dtypes.FLOAT32


def _parts(x: Value) -> list[Value]:
    return [high := x.graph.apply(HighPart(), x), x.graph.apply(LowPart(), x, high)]


def _prepare(x: Value, slot: int, planes: int, needs_k_major: bool) -> list[Value]:
    if _is_ready(x, found := _lines(x, slot), planes, needs_k_major):
        return [x]
    if isinstance(found, Im2colLayout):
        *views, source = _views(x)
        copies = _parts(source)[:planes]
        for view in reversed(views):
            copies = [x.graph.apply(view.op, each) for each in copies]
        return copies
    # A copy keeps the order that the operand has in memory, if it may.
    turns = slot == 1 if needs_k_major else is_transposed(x)
    lines = transposed(x) if turns else x
    length, last = lines.type.extents[-1], lines.ndim - 1
    unit = LINE_BYTES if length * x.dtype.itemsize >= _LONG_BYTES else VECTOR_BYTES
    if spare := -length % (unit // x.dtype.itemsize):
        lines = pad(lines, with_axis([(0, 0)] * lines.ndim, last, (0, spare)))
    copies = [here(lines)] if planes == 1 else _parts(lines)
    copies = [narrow(each, last, 0, length) for each in copies] if spare else copies
    return [each.mT for each in copies] if turns else copies
