"""The im2col matrices that TMA can load by itself, in its im2col mode."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from graphc.artifact import Im2colBox, TensorMap
from graphc.ir.dag import Dag
from graphc.kernels.gemm.tiles import BLOCK_K_BYTES
from graphc.kernels.layouts import VECTOR_BYTES, views_behind
from graphc.ops.movement import Reshape, Transpose
from graphc.ops.windows import Slide

# The limits of cuTensorMapEncodeIm2col, and of the instruction's offsets, for images.
_CORNERS, _STRIDES, _OFFSETS = range(-128, 128), range(1, 9), range(256)


class WindowAxis(NamedTuple):
    """So many `windows` on `size` pixels. Tap t of w is lower + w * stride + t * dilation."""

    size: int
    windows: int
    taps: int
    lower: int
    stride: int
    dilation: int

    @property
    def upper(self) -> int:
        return self.lower + (self.windows - 1) * self.stride - (self.size - 1)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class TmaWindows:
    channels: int  # of one tap
    axes: tuple[WindowAxis, WindowAxis]  # across, and down
    batch: int
    strides: tuple[int, int, int]  # of a pixel, a row and an image

    def tensor_map(self, name: str, read: int, dtype: str) -> TensorMap:
        box = Im2colBox(*zip(*((x.lower, x.upper, x.stride) for x in self.axes), strict=True))
        extents = self.channels, *(x.size for x in self.axes), self.batch
        return TensorMap(name, read, dtype, 0, extents, self.strides, box)


def tma_windows(dag: Dag, node: int) -> TmaWindows | None:
    """Describe a GEMM's operand, if it is all the windows of a stored image, or their transpose."""
    views = (views_behind(dag, node) or [])[:-1]
    if views and dag[views[0]].op == Transpose((1, 0)):
        del views[0]
    others = [each for each in views if not isinstance(dag[each].op, Reshape)]
    if len(others) != 1 or not isinstance(slide := dag[others[0]].op, Slide):
        return None
    image, counts = dag[dag.operands(others[0])[0]].type, dag[others[0]].type.extents
    batch, *sizes, channels = image.extents
    matrix = math.prod(counts[: 1 + slide.rank]), math.prod(counts[1 + slide.rank :])
    is_plain = not slide.is_reversed and len(sizes) == slide.rank <= 2
    if not is_plain or dag[views[0]].type.extents != matrix:
        return None
    lowers = (-each for each in slide.before)
    geometry = zip(
        sizes, counts[1:], slide.taps, lowers, slide.strides, slide.dilations, strict=False
    )
    y, x = [WindowAxis(1, 1, 1, 0, 1, 1), *(WindowAxis(*each) for each in geometry)][-2:]
    strides = channels, x.size * channels, y.size * x.size * channels
    step = BLOCK_K_BYTES // image.dtype.itemsize
    if channels % step and x.dilation == 1 and x.lower >= 0 and x.upper + x.reach <= 0:
        # With no padding beside it, a row of taps is one run of memory, and counts as one tap.
        channels, x = channels * x.taps, x._replace(size=x.size - x.reach, taps=1)
    is_in_steps = channels % step == 0 or x.taps * y.taps == 1
    fits = all(
        a.lower in _CORNERS and a.upper in _CORNERS and a.stride in _STRIDES and a.reach in _OFFSETS
        for a in (x, y)
    )
    is_aligned = strides[0] * image.dtype.itemsize % VECTOR_BYTES == 0
    return (
        TmaWindows(channels, (x, y), batch, strides)
        if is_in_steps and fits and is_aligned
        else None
    )
