"""What a kernel must do at the least: the bytes that it moves, and its products' arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphc.ir import dtypes
from graphc.kernels.persistent import PersistentLayout
from graphc.ops.attention import KERNELS, Attention
from graphc.ops.linalg import MatMul
from graphc.ops.loop import Loop
from graphc.ops.tiled import Engine
from graphc.passes.part import Part
from graphc.passes.tiles import Product
from graphc.schedule.plan import Kernel
from graphc.views.ceilings import Unit


def bytes_moved(kernel: Kernel) -> int:
    return sum(_bytes_moved(body.part) for body in kernel.bodies)


def flops(kernel: Kernel) -> Counter[Unit]:
    """A multiply-add counts as two."""
    total = Counter[Unit]()
    for body in kernel.bodies:
        for unit, count in _multiply_adds(body.part):
            total[unit] += 2 * count
    return total


def _bytes_moved(part: Part) -> int:
    """Each buffer once. Of a table, a gather or a scatter touches only as much as it has rows."""
    is_whole = isinstance(part.anchor, MatMul | Attention | Loop)
    buffers = (part.dag[node] for node in part.reads + part.writes)
    types = (each.type for each in buffers if not isinstance(each.op, Loop))
    return sum(
        x.dtype.itemsize * (x.count if is_whole else min(x.count, part.group.elements))
        for x in types
    )


def _multiply_adds(part: Part) -> Iterator[tuple[Unit, int]]:
    op, dag = part.anchor, part.dag
    if isinstance(op, Loop) and isinstance(op.way, PersistentLayout):
        for stage in op.way.parts:
            yield from ((unit, op.way.body.steps * n) for unit, n in _multiply_adds(stage.part))
    elif isinstance(op, Attention):
        q, k = (dag[node].type for node in dag.operands(part.group.members[0])[:2])
        products = 2 + KERNELS.index(op.siblings)  # of the scores' size, repeated ones included
        count = products * q.count * k.extents[2] // (1 + op.is_causal)
        yield Unit.TENSOR_16 if q.dtype in dtypes.HALVES else _fma(q.dtype), count
    for product in (Product.of(part, node) for node in part.products):
        yield _unit(product), product.batch * product.m * product.k * product.n


def _unit(product: Product) -> Unit:
    if product.engine is Engine.FMA:
        return _fma(product.dtype)
    if product.dtype == dtypes.FLOAT32:
        return Unit.TENSOR_SPLIT if product.is_split else Unit.TENSOR_TF32
    return Unit.TENSOR_64 if product.dtype == dtypes.FLOAT64 else Unit.TENSOR_16


def _fma(dtype: dtypes.DType) -> Unit:
    return Unit.FMA_64 if dtype == dtypes.FLOAT64 else Unit.FMA
