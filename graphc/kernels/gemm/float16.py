"""3xFP16: a large float32 GEMM from three float16 ones, which take half the time of TF32's.

float16 has TF32's 11 bits, and a narrow range. So each row of a and each column of b is scaled by a
power of two, and only what is far below its largest element loses bits. The result shows whether
that can have mattered. If so, or if it is not finite, a branch computes it again by 3xTF32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.types import TensorType
from graphc.kernels.family import LoweringOptions
from graphc.kernels.gemm.lowering import cycles_saved_by_3xfp16
from graphc.kernels.gemm.ops import LOW_SCALE, Engine, Float16Unit, Gemm, SplitMatMul
from graphc.kernels.gemm.rewrites import is_transposed, transposed
from graphc.ops import elementwise, reduce
from graphc.ops.branching import LikelyPredicate, branch
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.linalg import MatMul
from graphc.passes.rewrite import rewrite

_LAUNCH_CYCLES = 30_000  # of the small kernels that it adds
_LEAST_SIZE = 256  # of m, k and n, below which the passes over memory cost more than it can save
# A scaled element's parts miss it by at most 2⁻³⁵ through underflow, and it meets one under 2¹⁵.
_UNDERFLOW = 2 * 2.0**-35 * 2.0**15  # the most that one term of a sum can lose
_TOLERANCE = 1e-7  # of such losses, against the norm of a row of the result


def split_large_products(computation: Computation, options: LoweringOptions) -> Computation:
    """Use 3xFP16 wherever it is predicted to be faster.

    One row can send all to 3xTF32. So it is not for batch invariance, nor beside padding's garbage.
    """
    card, dag = options.card, computation.dag
    if not card.has_wgmma or options.is_batch_invariant or options.is_padded or options.is_for_cpu:
        return computation

    def may_split(op: Op, types: Sequence[TensorType]) -> bool:
        if type(op) is not MatMul or (op.precision or options.precision) in ("tf32", "fma"):
            return False
        sizes = (size for x in types for size in x.extents[-2:])
        return types[0].dtype == dtypes.FLOAT32 and min(sizes) >= _LEAST_SIZE

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if not may_split(op, [x.type for x in operands]):
            return None
        a, b = operands
        return _product(a, b) if _is_faster(a, b, card) else None

    products = (x for x in computation.live_nodes() if type(dag[x].op) is MatMul)
    if any(may_split(dag[x].op, [dag[y].type for y in dag.operands(x)]) for x in products):
        return rewrite(computation, rule).finish()
    return computation


def _is_faster(a: Value, b: Value, card: Card) -> bool:
    """Each operand is read twice and written once, and so is the result."""
    result_bytes = a.type.nbytes // a.type.extents[-1] * b.type.extents[-1]
    nbytes = 3 * (a.type.nbytes + b.type.nbytes + result_bytes)
    added = _LAUNCH_CYCLES + nbytes / (card.memory_rate * card.multiprocessors)
    return cycles_saved_by_3xfp16([a, b], card) > added


def _product(a: Value, b: Value) -> Value:
    graph, k = a.graph, a.type.extents[-1]
    (a_high, a_low, a_peak, a_unit), (b_high, b_low, _, b_unit) = _parts(a, -1), _parts(b, -2)
    scaled = graph.apply(SplitMatMul("float32"), a_high, b_high, a_low, b_low)

    # In units of the largest column's, so that the same bound holds for all of a row.
    relative = scaled * materialize(b_unit / reduce.max(b_unit, -1, keepdims=True))
    squares = reduce.sum(relative * relative, -1, keepdims=True)
    least = b.type.extents[-1] * (k * _UNDERFLOW / _TOLERANCE) ** 2
    is_accurate = ((squares >= least) | (a_peak == 0)) & (squares < math.inf)

    # The lesser unit comes first, or a finite result could overflow on its way.
    result = scaled * elementwise.minimum(a_unit, b_unit) * elementwise.maximum(a_unit, b_unit)
    again = graph.apply(Gemm("float32", Engine.DIRECT, k), a, b)
    return branch(graph.apply(LikelyPredicate(), reduce.all(is_accurate)), result, again)


def _parts(x: Value, k_axis: int) -> list[Value]:
    """Return the high and low parts, the largest magnitudes along k, and the units of those."""
    if is_transposed(x):  # the parts keep the order that it has in memory
        return [each.mT for each in _parts(transposed(x), -3 - k_axis)]
    peak = reduce.max(abs(x), k_axis, keepdims=True)
    unit = materialize(x.graph.apply(Float16Unit(), peak))
    scaled = x * materialize(1 / unit)
    high = scaled.astype(dtypes.FLOAT16)
    low = ((scaled - high.astype(dtypes.FLOAT32)) * LOW_SCALE).astype(dtypes.FLOAT16)
    return [high, low, peak, unit]
