"""Which family computes a part."""

from __future__ import annotations

from graphc.card import Card
from graphc.kernels.layout import Layout
from graphc.kernels.map import MapLayout
from graphc.kernels.matmul import MatmulLayout
from graphc.kernels.reduction import ReductionLayout
from graphc.kernels.running_total import RunningTotalLayout
from graphc.kernels.scatter import ScatterLayout
from graphc.ops.indexing import Scatter
from graphc.ops.linalg import MatMul
from graphc.ops.reduce import CumulativeSum
from graphc.passes.part import Part


def choose_layout(part: Part, card: Card) -> Layout:
    match part.anchor:
        case MatMul():
            return MatmulLayout.choose(part, card)
        case Scatter() as scatter:
            return ScatterLayout.choose(part, scatter, card)
        case CumulativeSum() as total:
            return RunningTotalLayout.choose(part, total)
    if part.group.lines is not None:
        return ReductionLayout.choose(part, part.group.lines, card)
    return MapLayout.choose(part)
