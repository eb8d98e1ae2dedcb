"""Convolutions and pools: the ops that slide a window over all axes but the first two."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphc.errors import Error, unknown
from graphc.frontends.axes import along_axis
from graphc.frontends.onnx.folding import extents, folded, numbers, settled, sizes
from graphc.frontends.onnx.ops.shapes import pad_axis
from graphc.frontends.onnx.table import OnnxNode, translates
from graphc.ir import dims, dtypes
from graphc.ir.dims import Size
from graphc.ir.types import Shape, product
from graphc.ops import reduce
from graphc.ops.convolution import convolve, convolve_transposed
from graphc.ops.core import Value
from graphc.ops.indexing import scatter, scatter_add, take_checked
from graphc.ops.passing import where
from graphc.ops.reduce import like_float, wide_float
from graphc.ops.windows import windows

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

_Padding = list[tuple[Any, Any]]


@dataclass(frozen=True)
class _Window:
    """A sliding window's kernel, strides, dilations and padding, from a node's attributes."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: _Padding
    auto_pad: str

    @staticmethod
    def of(
        kernel_shape: Sequence[Any],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
    ) -> _Window:
        if auto_pad not in _AUTO_PADS:
            raise unknown("auto_pad", auto_pad, _AUTO_PADS)
        rank = len(kernel_shape)
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        pairs = list(zip(pads[:rank], pads[rank:], strict=True))
        ones = [1] * rank
        return _Window(extents(kernel_shape), strides or ones, dilations or ones, pairs, auto_pad)

    @property
    def axes(self) -> range:
        """The axes of the result of `over` that run within a window."""
        return range(-len(self.kernel), 0)

    def along(self, spatial: Shape) -> list[tuple[Any, int, int, tuple[Any, Any]]]:
        """Return each spatial axis's size, stride, window span and padding."""
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        return list(zip(spatial, self.strides, spans, self.pads, strict=True))

    def halves(self, total: Size) -> tuple[Size, Size]:
        less, more = total // 2, total - total // 2
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def fitted(self, x: Value) -> _Window:
        """Return this window with the padding that `auto_pad` asks for on x."""
        if not self.auto_pad.startswith("SAME"):
            return self
        totals = (span - 1 - (n - 1) % stride for n, stride, span, _ in self.along(x.shape[2:]))
        return replace(self, pads=[self.halves(dims.positive_part(each)) for each in totals])

    def overhang(self, x: Value) -> _Padding:
        """Return the padding that `ceil_mode` adds. No window may start beyond the input."""
        extra = []
        for n, stride, span, (before, after) in self.along(x.shape[2:]):
            room = before + n + after - span
            last = dims.smaller((room + stride - 1) // stride, (before + n - 1) // stride)
            extra.append((0, dims.positive_part(last * stride - room)))
        return extra

    def over(self, x: Value, fill: Any, ceil_mode: int = 0, overhang_fill: Any = None) -> Value:
        extra = self.overhang(x) if ceil_mode else []
        x = _padded(x, self.pads, fill)
        x = _padded(x, extra, fill if overhang_fill is None else overhang_fill)
        return windows(x, self.kernel, self.strides, self.dilations)


def _padded(x: Value, padding: _Padding, fill: Any = 0) -> Value:
    for axis, (before, after) in enumerate(padding, 2):
        x = pad_axis(x, axis, before, after, fill=fill)
    return x


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + along_axis(bias, 1, y)


@translates("Conv")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    window = _Window.of(weight.shape[2:], **attributes).fitted(x)
    padding = window.pads
    if not all(isinstance(width, int) for pair in padding for width in pair):
        x, padding = _padded(x, padding), [(0, 0)] * len(padding)
    return _biased(convolve(x, weight, window.strides, padding, window.dilations, group), bias)


@translates("ConvTranspose")
def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    window, crops = _Window.of(weight.shape[2:], **attributes), []
    for axis, (n, stride, span, (before, after)) in zip(
        window.axes, window.along(x.shape[2:]), strict=True
    ):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or window.auto_pad.startswith("SAME"):
            wanted = output_shape[axis] if output_shape else n * stride
            (total,) = extents([(n - 1) * stride + span + extra - wanted])
            before, after = window.halves(total) if total > 0 else (0, total)
        crops.append((before, after - extra))
    y = convolve_transposed(x, weight, window.strides, crops, window.dilations, group)
    return _biased(y, bias)


@translates("MaxPool")
def max_pool(
    x: Value, *, node: OnnxNode, ceil_mode: int = 0, storage_order: int = 0, **attributes: Any
) -> Any:
    window = _Window.of(**attributes).fitted(x)
    patches = window.over(x, dtypes.extremes(x.dtype)[0], ceil_mode)
    if not node.wants(1):
        return reduce.max(patches, window.axes)
    spatial, graph = x.shape[2:], x.graph
    area = product(spatial)
    places = window.over(graph.arange(area).reshape(1, 1, *spatial), area, ceil_mode)
    peaks = reduce.max(patches, window.axes, keepdims=True)
    first = reduce.min(where(patches < peaks, area, places), window.axes)
    if storage_order:
        first = take_checked(graph.arange(area).reshape(spatial[::-1]).T.reshape(-1), first, 0)
    images = graph.arange(product(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(spatial))
    return peaks.reshape(first.shape), images * area + first


@translates("AveragePool")
def average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Value:
    window = _Window.of(**attributes).fitted(x)
    is_dilated = any(each > 1 for each in window.dilations)
    if is_dilated and ceil_mode and count_include_pad and set(window.overhang(x)) != {(0, 0)}:
        raise Error(
            "dilations are not supported with both ceil_mode and count_include_pad:"
            " the standard's reference and ONNX Runtime count such a window differently"
        )
    patches = window.over(wide_float(x), 0, ceil_mode)
    if not ceil_mode and (count_include_pad or set(window.pads) == {(0, 0)}):
        return like_float(reduce.mean(patches, window.axes), x)
    ones = x.graph.ones((1, 1, *x.shape[2:]), patches.dtype)
    counts = reduce.sum(window.over(ones, count_include_pad, ceil_mode, 0), window.axes)
    return like_float(reduce.sum(patches, window.axes) / settled(counts), x)


@translates("LpPool")
def norm_pool(x: Value, *, ceil_mode: int = 0, p: int = 2, **attributes: Any) -> Value:
    window = _Window.of(**attributes).fitted(x)
    powers = window.over(abs(wide_float(x)) ** p, 0, ceil_mode)
    return like_float(reduce.sum(powers, window.axes) ** (1 / p), x)


@translates("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce.max(x, range(2, x.ndim), keepdims=True)


@translates("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return reduce.mean(x, range(2, x.ndim), keepdims=True)


@translates("GlobalLpPool")
def global_norm_pool(x: Value, *, p: int = 2) -> Value:
    total = reduce.sum(abs(wide_float(x)) ** p, range(2, x.ndim), keepdims=True)
    return like_float(total ** (1 / p), x)


@translates("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any
) -> Value:
    along = _Window.of(**attributes).along(x.shape[2:])
    spatial = [(n - 1) * stride + span - sum(pair) for n, stride, span, pair in along]
    shape = sizes(output_shape) or (*x.shape[:2], *spatial)
    return scatter(x.graph.zeros(product(shape), x.dtype), indices, x).reshape(shape)


@translates("Col2Im")
def fold(columns: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> Value:
    window, spatial = _Window.of(numbers(block_shape), **attributes), sizes(image_shape)
    area, block = product(spatial), product(window.kernel)
    batch, channels = columns.shape[0], columns.shape[1] // block
    # The padding's share goes to a spare last element.
    places = window.over(columns.graph.arange(area).reshape(1, 1, *spatial), area)
    blank = columns.graph.zeros((batch, channels, area + 1), columns.dtype)
    blocks = columns.reshape(batch, channels, block, columns.shape[2])
    image = scatter_add(blank, folded(places.reshape(-1, block).T), blocks, 2)
    return image[..., :-1].reshape(batch, channels, *spatial)
