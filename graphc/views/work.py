"""What a kernel must do at the least: the bytes that it moves, and its products' arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.kernels.gemm.ops import Engine
from graphc.kernels.gemm.tiles import GemmProblem
from graphc.loops.op import Loop
from graphc.loops.persistent import PersistentConfig
from graphc.ops.attention import KERNELS, Attention
from graphc.ops.linalg import MatMul
from graphc.schedule.origins import Kernel
from graphc.views.ceilings import Unit


def bytes_moved(kernel: Kernel) -> int:
    return sum(_bytes_moved(body.fusion) for body in kernel.bodies)


def flops(kernel: Kernel) -> Counter[Unit]:
    """A multiply-add counts as two."""
    total = Counter[Unit]()
    for body in kernel.bodies:
        for unit, count in _multiply_adds(body.fusion):
            total[unit] += 2 * count
    return total


def _bytes_moved(fusion: Fusion) -> int:
    """Each buffer once. Of a table, a gather or a scatter touches only as much as it has rows."""
    is_whole = isinstance(fusion.anchor, MatMul | Attention | Loop)
    buffers = (fusion.dag[node] for node in fusion.reads + fusion.writes)
    types = (each.type for each in buffers if not isinstance(each.op, Loop))
    return sum(
        x.dtype.itemsize * (x.count if is_whole else min(x.count, fusion.group.elements))
        for x in types
    )


def _multiply_adds(fusion: Fusion) -> Iterator[tuple[Unit, int]]:
    op, dag = fusion.anchor, fusion.dag
    if isinstance(op, Loop) and isinstance(op.strategy, PersistentConfig):
        for stage in op.strategy.fusions:
            yield from (
                (unit, op.strategy.body.steps * n) for unit, n in _multiply_adds(stage.fusion)
            )
    elif isinstance(op, Attention):
        q, k = (dag[node].type for node in dag.operands(fusion.group.members[0])[:2])
        products = 2 + KERNELS.index(op.siblings)  # of the scores' size, repeated ones included
        count = products * q.count * k.extents[2] // (1 + op.is_causal)
        yield Unit.TENSOR_16 if q.dtype in dtypes.HALVES else _fma(q.dtype), count
    for problem in (GemmProblem.of(fusion, node) for node in fusion.products):
        yield _unit(problem), problem.batch * problem.m * problem.k * problem.n


def _unit(problem: GemmProblem) -> Unit:
    if problem.engine is Engine.FMA:
        return _fma(problem.dtype)
    if problem.dtype == dtypes.FLOAT32:
        return Unit.TENSOR_SPLIT if problem.is_3xtf32 else Unit.TENSOR_TF32
    return Unit.TENSOR_64 if problem.dtype == dtypes.FLOAT64 else Unit.TENSOR_16


def _fma(dtype: dtypes.DType) -> Unit:
    return Unit.FMA_64 if dtype == dtypes.FLOAT64 else Unit.FMA
