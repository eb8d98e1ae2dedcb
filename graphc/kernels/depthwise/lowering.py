"""Which convolutions take the depthwise kernels, and the op that stands for them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from graphc.card import Card
from graphc.ir import dtypes
from graphc.ir.types import TensorType
from graphc.kernels.config import ceil_div
from graphc.kernels.depthwise.tiles import THREADS, DepthwiseProblem, DepthwiseTile, ranked_tiles
from graphc.kernels.layouts import in_memory
from graphc.ops import reduce
from graphc.ops.convolution import Convolution
from graphc.ops.core import Value
from graphc.ops.movement import moveaxis

_WIDEST_GROUP = 8  # input channels. Tensor cores are faster on more.


@dataclass(frozen=True)
class DepthwiseConvolution(Convolution):
    """A convolution that gives an output or a weight, and has a kernel of its own.

    A weight comes as `splits` unrounded partial sums, each of (*taps, inputs of a group, outputs).
    Those follow the tile, which is therefore chosen here.
    """

    is_composite = False

    tile: DepthwiseTile | None = None
    splits: int = 0

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        whole = super().infer(a, b)
        shape = self.splits, *whole.shape[1:], whole.shape[0]
        return TensorType(shape, dtypes.widened(whole.dtype)) if self.splits else whole

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        type_ = self.infer(*(TensorType(x.shape, x.dtype) for x in (a, b)))
        a, b = (x.astype(dtypes.widened(x.dtype), copy=False) for x in (a, b))
        result, groups = np.zeros(type_.extents, a.dtype), self.groups
        slide = self.slide(b.shape[1:-1] if self.splits else self.extents)
        for tap in itertools.product(*map(range, self.taps)):
            before = tuple(np.subtract(self.before, np.multiply(tap, self.dilations)).tolist())
            seen = replace(slide, taps=(1,) * self.rank, before=before).reference(a)
            seen = seen.reshape(-1, groups, a.shape[-1] // groups)
            if self.splits:
                grads = b.reshape(len(seen), groups, -1)
                sums = np.einsum("pgi,pgo->igo", seen, grads, dtype=dtypes.FLOAT64)
                result[0, *tap] = sums.reshape(seen.shape[-1], -1)
            else:
                weights = np.moveaxis(b, 0, -2)[tap].reshape(groups, -1, b.shape[-1])
                result += np.einsum("pgi,goi->pgo", seen, weights).reshape(result.shape)
        return result.astype(type_.dtype, copy=False)


def as_depthwise(op: Convolution, x: Value, other: Value, card: Card) -> Value | None:
    """Build the output or the weight, if the groups are narrow and fit the registers."""
    if op.groups == 1 or op.rank > 2 or x.type.extents[-1] > op.groups * _WIDEST_GROUP:
        return None
    problem = DepthwiseProblem.of(op, x.type, other.type)
    if not (tiles := ranked_tiles(problem, card)):
        return None
    direct = DepthwiseConvolution(**op.attributes)
    if op.gives == "output":
        # With the outputs last, a warp's loads of the weights are coalesced.
        weight = moveaxis(in_memory(moveaxis(other, 0, -1)), -1, 0)
        return x.graph.apply(direct, in_memory(x), weight)
    direct = replace(direct, tile=tiles[0], splits=_splits(problem, tiles[0], card))
    partial = x.graph.apply(direct, in_memory(x), in_memory(other))
    return moveaxis(reduce.sum(partial, 0).astype(x.dtype), -1, 0)


def _splits(problem: DepthwiseProblem, tile: DepthwiseTile, card: Card) -> int:
    """Count the blocks for each channel. No more than fill the card, since each ends in a sum."""
    lanes = tile.lanes(problem)
    across = ceil_div(problem.channels // tile.width, lanes)
    shares = ceil_div(tile.strips(problem), THREADS // lanes)
    resident = max(tile.resident_blocks(problem) * card.multiprocessors // across, 1)
    return ceil_div(shares, ceil_div(shares, resident))
