"""Choosing each GEMM's engine and split-K, and preparing its operands for that.

All that decides a GEMM's bits is settled here, from its shape and the card alone.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.op import Kind
from graphc.ir.types import TensorType, with_axis
from graphc.kernels.gemm.ops import Engine, Gemm, HighPart, LowPart
from graphc.kernels.gemm.problem import GemmProblem
from graphc.kernels.gemm.rewrites import as_thin_product, cut_at_seams, is_transposed, transposed
from graphc.kernels.gemm.tiles import best_tile, candidates
from graphc.kernels.layouts import (
    VECTOR_BYTES,
    Im2colLayout,
    OperandLayout,
    StridedLayout,
    operand_layout,
    views_behind,
)
from graphc.ops import reduce
from graphc.ops.collective import materialize
from graphc.ops.core import Value
from graphc.ops.creation import Input
from graphc.ops.movement import expand_dims
from graphc.ops.slicing import narrow, pad

_LAUNCH_CYCLES = 6000
_SPLIT_KS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_SPLIT_UNIT = 64  # so that no warp's step along k straddles two splits
_LEAST_SPLIT, _LEAST_K_TO_SPLIT = 256, 1024
_DIRECT_TYPES, _LEAST_DIRECT = (*dtypes.HALVES, dtypes.FLOAT32), 4
_LARGEST_DIRECT = 1 << 23  # multiply-adds of a 16-bit GEMM that may load straight to registers
_LEAST_TALL, _LARGEST_RESIDENT = 4096, 1 << 14  # rows of a, and elements of b
_LONGEST_GATHERED = 64  # k of a tall GEMM's windows, which TMA loads faster beyond that
_CACHE_LINE_BYTES = 128
_LONG_BYTES = 16 * _CACHE_LINE_BYTES  # a copy's rows can then afford to be whole cache lines
_LARGEST_EXTENT = 1 << 30  # the tensor-core templates count rows and columns in 32 bits


def lower_for_launch(
    operands: Sequence[Value], precision: str, card: Card, is_ordered: bool = False
) -> Value:
    """Multiply by the engine and split-K that take the fewest cycles, copies included.

    If it `is_ordered`, its sizes have no say in either.
    """
    problem = _best_problem(operands, precision, card, is_ordered)[0]
    if not problem.engine.takes_views:
        pairs = zip(*(_prepare(x, slot, problem) for slot, x in enumerate(operands)), strict=True)
        operands = [plane for pair in pairs for plane in pair]
    return _multiplied(operands, precision, problem).astype(problem.dtype)


def lower_3xfp16(parts: Sequence[Value], card: Card) -> Value:
    """Multiply the operands of a `SplitMatMul`."""
    problem = _best_3xfp16(parts[0].type, parts[1].type, card)[0]
    plane = replace(problem, planes=1)
    planes = [_prepare(x, number % 2, plane)[0] for number, x in enumerate(parts)]
    return _multiplied(planes, "float32", problem)


def cycles_saved_by_3xfp16(operands: Sequence[Value], card: Card) -> float:
    """Predict how much sooner a float32 GEMM would end, if its float16 parts cost nothing."""
    if any(isinstance(x, Im2colLayout) for x in map(_layout, operands, (0, 1))):
        return 0
    usual = _best_problem(operands, "float32", card, False)[1]
    return usual - _best_3xfp16(operands[0].type, operands[1].type, card)[1]


def _best_3xfp16(a: TensorType, b: TensorType, card: Card) -> tuple[GemmProblem, float]:
    whole = replace(GemmProblem.plain(a, b), dtype=dtypes.FLOAT16, engine=Engine.WGMMA, planes=2)
    return min(((x, _cycles(x, 0, card)) for x in _splits(whole)), key=operator.itemgetter(1))


def _best_problem(
    operands: Sequence[Value], precision: str, card: Card, is_ordered: bool
) -> tuple[GemmProblem, float]:
    plain = replace(GemmProblem.plain(*(x.type for x in operands)), is_ordered=is_ordered)
    layouts = list(map(_layout, operands, (0, 1)))
    # For wgmma, float32 windows that are not k-major would have to be stored.
    turns = plain.dtype == dtypes.FLOAT32 and Im2colLayout(is_k_major=False) in layouts
    has_long_windows = isinstance(layouts[0], Im2colLayout) and plain.k > _LONGEST_GATHERED
    engines = _engines(plain, precision, card, card.has_wgmma and not turns, not has_long_windows)

    def timed(problem: GemmProblem) -> tuple[GemmProblem, float]:
        return problem, _cycles(problem, sum(map(_copied, operands, layouts, [problem] * 2)), card)

    if is_ordered:
        return timed(next((each for each in engines if not each.engine.takes_views), plain))
    return min((timed(x) for each in engines for x in _splits(each)), key=operator.itemgetter(1))


def _multiplied(operands: Sequence[Value], precision: str, problem: GemmProblem) -> Value:
    """Apply the GEMM. With split-K, the sum of its splits is left unrounded."""
    gemm = Gemm(precision, problem.engine, problem.k_per_split, is_ordered=problem.is_ordered)
    result = operands[0].graph.apply(gemm, *operands)
    return reduce.sum(result, -3, dtype=result.dtype) if problem.split_k > 1 else result


def launch_cycles(a: TensorType, b: TensorType, precision: str, card: Card) -> float:
    """Predict the cycles of a product and its launch, if its operands need no copy."""
    engines = _engines(GemmProblem.plain(a, b), precision, card, card.has_wgmma)
    return _LAUNCH_CYCLES + min(_cycles(x, 0, card) for each in engines for x in _splits(each))


def lower_for_stage(operands: Sequence[Value], precision: str, card: Card) -> Value:
    """Multiply by direct GEMMs or a reduction of rows, which can cache an operand in registers."""
    a, b = operands
    plain = GemmProblem.plain(a.type, b.type)
    has_cores = precision != "fma" and plain.dtype in _DIRECT_TYPES
    has_cores = has_cores and _has_cores(card, plain.dtype, plain.dtype == dtypes.FLOAT32)
    if has_cores and min(plain.m, plain.k, plain.n) >= _LEAST_DIRECT:
        pairs = cut_at_seams(a, b)
        gemm = Gemm(precision, Engine.DIRECT, is_staged=True, is_term=len(pairs) > 1)
        terms = (
            a.graph.apply(replace(gemm, k_per_split=x.type.extents[-1]), x, y) for x, y in pairs
        )
        return functools.reduce(operator.add, terms).astype(plain.dtype)
    matrix = a if plain.n == 1 else b
    if not _is_fixed(matrix) and (thin := as_thin_product(a, b)) is not None:
        return thin  # which reads the matrix in the order of its memory
    wide = dtypes.widened(plain.dtype)
    products = expand_dims(a.astype(wide), -2) * expand_dims(transposed(b).astype(wide), -3)
    return reduce.sum(products, -1, dtype=wide).astype(plain.dtype)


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
    plain: GemmProblem, precision: str, card: Card, has_wgmma: bool, may_gather: bool = True
) -> Iterator[GemmProblem]:
    yield plain
    planes = 2 if plain.dtype == dtypes.FLOAT32 and precision != "tf32" else 1
    is_suitable = precision != "fma" and max(plain.m, plain.k, plain.n) < _LARGEST_EXTENT
    if is_suitable and _has_cores(card, plain.dtype, planes == 2):
        has_wgmma &= plain.dtype != dtypes.FLOAT64
        yield replace(plain, engine=Engine.WGMMA if has_wgmma else Engine.MMA, planes=planes)
        is_small = plain.batch * plain.m * plain.k * plain.n < _LARGEST_DIRECT
        if planes == 2 or (plain.dtype in dtypes.HALVES and is_small):
            yield replace(plain, engine=Engine.DIRECT)
        if may_gather and _is_tall(tall := replace(plain, engine=Engine.TALL), card):
            yield tall


def _is_tall(problem: GemmProblem, card: Card) -> bool:
    has_many_rows = problem.batch == 1 and problem.m >= _LEAST_TALL
    b_fits = problem.dtype in dtypes.HALVES and problem.k * problem.n <= _LARGEST_RESIDENT
    return has_many_rows and b_fits and bool(candidates(problem, card))


def _has_cores(card: Card, dtype: dtypes.DType, is_3xtf32: bool) -> bool:
    """Whether the card has tensor cores that are worth using for the type."""
    return card.splits_float32 if is_3xtf32 else card.mma_rate(dtype) > 0


def _splits(whole: GemmProblem) -> Iterator[GemmProblem]:
    """Yield the choices of split-K, without which a few tiles of a long k leave the card idle."""
    yield whole
    if whole.k < _LEAST_K_TO_SPLIT or whole.engine is Engine.TALL:
        return
    for count in _SPLIT_KS:
        if (length := math.ceil(whole.k / count / _SPLIT_UNIT) * _SPLIT_UNIT) >= _LEAST_SPLIT:
            yield replace(whole, k_per_split=length)


def _cycles(problem: GemmProblem, copied: int, card: Card) -> float:
    """Predict a GEMM's cycles, with those of copying so many bytes and of adding the splits."""
    partials = problem.batch * problem.split_k * problem.m * problem.n * (problem.split_k > 1)
    added, rate = partials * problem.result.itemsize, card.memory_rate * card.multiprocessors
    others = (_LAUNCH_CYCLES + nbytes / rate for nbytes in (copied, added) if nbytes)
    return best_tile(problem, card)[1] + sum(others)


def _copied(x: Value, layout: OperandLayout | None, problem: GemmProblem) -> int:
    """Count the bytes that `_prepare` reads and writes."""
    if problem.engine.takes_views or _is_ready(x, layout, problem):
        return 0
    source = _views(x)[-1] if isinstance(layout, Im2colLayout) else x
    return (1 + problem.planes) * source.type.nbytes


def _needs_k_major(problem: GemmProblem) -> bool:
    """Whether the operands must be k-major, since wgmma transposes only 16-bit ones."""
    return problem.engine is Engine.WGMMA and problem.dtype == dtypes.FLOAT32


def _layout(x: Value, slot: int) -> OperandLayout | None:
    found = operand_layout(x.graph.dag, x.node, slot)
    return None if found is None else found[1]


def _views(x: Value) -> list[Value]:
    return [x.graph.values[node] for node in views_behind(x.graph.dag, x.node) or ()]


def _is_ready(x: Value, layout: OperandLayout | None, problem: GemmProblem) -> bool:
    if layout is None or problem.planes > 1 or (_needs_k_major(problem) and not layout.is_k_major):
        return False
    # A gather does not round to TF32.
    return isinstance(layout, StridedLayout) or x.dtype != dtypes.FLOAT32


def _tf32_parts(x: Value) -> list[Value]:
    return [high := x.graph.apply(HighPart(), x), x.graph.apply(LowPart(), x, high)]


def _prepare(x: Value, slot: int, problem: GemmProblem) -> list[Value]:
    """Return an operand's planes in a layout that the tensor cores can load."""
    if _is_ready(x, layout := _layout(x, slot), problem):
        return [x]
    if isinstance(layout, Im2colLayout):
        *views, source = _views(x)
        copies = _tf32_parts(source)[: problem.planes]
        for view in reversed(views):
            copies = [x.graph.apply(view.op, each) for each in copies]
        return copies
    # A copy keeps the order that the operand has in memory, if it may.
    turns = slot == 1 if _needs_k_major(problem) else is_transposed(x)
    rows = transposed(x) if turns else x
    length, last = rows.type.extents[-1], rows.ndim - 1
    unit = _CACHE_LINE_BYTES if length * x.dtype.itemsize >= _LONG_BYTES else VECTOR_BYTES
    if spare := -length % (unit // x.dtype.itemsize):
        rows = pad(rows, with_axis([(0, 0)] * rows.ndim, last, (0, spare)))
    copies = [materialize(rows)] if problem.planes == 1 else _tf32_parts(rows)
    copies = [narrow(each, last, 0, length) for each in copies] if spare else copies
    return [each.mT for each in copies] if turns else copies
