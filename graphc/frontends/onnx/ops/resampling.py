"""Resize and GridSample: weighted sums of the elements around fractional coordinates."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.frontends.axes import along_axis, positions
from graphc.frontends.onnx.folding import extents, numbers, settled, sizes
from graphc.frontends.onnx.table import choice, translates
from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.types import as_axes, product
from graphc.ops import indexing, reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import add, ceil, clip, floor, multiply, relu, round
from graphc.ops.movement import moveaxis
from graphc.ops.passing import where
from graphc.ops.reduce import wide_float

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
}
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}


def _weight(distance: Value, radius: int, a: float = -0.75) -> Any:
    """Return the weight at `distance` of the triangle filter, or of Keys's cubic one."""
    d = abs(distance)
    if radius == 1:
        return relu(1 - d)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return where(d <= 1, near, where(d < 2, far, 0))


@dataclass(frozen=True)
class _Stretch:
    """The resizing of one axis. `scale` is None where it is the ratio of two named sizes."""

    axis: int
    old: Size
    new: Size
    scale: float | None

    def coordinates(self, x: Value, mode: str, crop: Sequence[float]) -> Value:
        """Return the fractional coordinate of each new element among the old ones.

        They are rounded as in other runtimes, which decides the ties among nearest neighbours.
        """
        dtype = wide_float(x).dtype
        old, new = (x.graph.constant(each, dtype) for each in (self.old, self.new))
        at = x.graph.arange(self.new, dtype=dtype)
        scale = new / old if self.scale is None else self.scale
        width, centred = new if self.scale is None else old * scale, (at + 0.5) / scale - 0.5
        cornered = where(new == 1, 0, at * (old - 1) / (new - 1))
        start, span = crop[0] * (old - 1), crop[1] - crop[0]
        modes = {
            "half_pixel": centred,
            "half_pixel_symmetric": old / 2 * (1 - new / width) + centred,
            "pytorch_half_pixel": where(new > 1, centred, 0),
            "align_corners": cornered,
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "tf_crop_and_resize": start + span * where(new > 1, cornered, (old - 1) / 2),
        }
        return choice("coordinate transformation", mode, modes)


@translates("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    new_sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    along, radius = as_axes(axes, x.ndim), choice("mode", mode, _RADII)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    box = numbers(roi) if crops else [0] * len(along) + [1] * len(along)
    y = wide_float(x) if radius else x
    for n, each in enumerate(_stretches(x, along, scales, new_sizes, keep_aspect_ratio_policy)):
        crop = box[n :: len(along)]
        is_shifted = crop != [0, 1] or coordinate_transformation_mode == "tf_half_pixel_for_nn"
        if each.scale == 1 and not is_shifted:
            continue
        at = each.coordinates(x, coordinate_transformation_mode, crop)
        if radius:
            y = _interpolated(y, at, each, radius, cubic_coeff_a, antialias, exclude_outside)
        else:
            y = _nearest(y, choice("nearest mode", nearest_mode, _ROUNDINGS)(at), each.axis)
        if crops:
            is_outside = along_axis(settled((at < 0) | (at > each.old - 1)), each.axis, x)
            y = where(is_outside, x.graph.constant(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and x.dtype not in dtypes.FLOATS:
        y = clip(round(y), *dtypes.extremes(x.dtype))
    return y.astype(x.dtype)


def _stretches(
    x: Value, axes: Sequence[int], scales: Value | None, new_sizes: Value | None, policy: str
) -> list[_Stretch]:
    olds = [x.shape[axis] for axis in axes]
    if new_sizes is None or new_sizes.size == 0:
        factors = numbers(scales)
        news = [_times(old, factor) for old, factor in zip(olds, factors, strict=True)]
    elif policy == "stretch":
        news = sizes(new_sizes)
        factors = [1 if new == old else None for old, new in zip(olds, news, strict=True)]
    else:
        ratios = np.divide(numbers(new_sizes), extents(olds)).tolist()
        factor = choice("policy", policy, {"not_larger": min, "not_smaller": max})(ratios)
        factors, news = [factor] * len(axes), [int(factor * int(old) + 0.5) for old in olds]
    return [_Stretch(*each) for each in zip(axes, olds, news, factors, strict=True)]


def _times(size: Size, scale: float) -> Size:
    if not scale > 0:
        raise Error(f"a scale must be positive, not {scale}")
    top, bottom = scale.as_integer_ratio()
    if bottom <= 256:
        return size * top // bottom
    # The product is rounded to float32 first, so that 10 * 0.7 is 7.
    return int(np.float32(extents([size])[0]) * np.float32(scale))


def _interpolated(
    x: Value, at: Value, stretch: _Stretch, radius: int, a: float, antialias: int, stays_inside: int
) -> Value:
    """Interpolate x at coordinates `at`. `antialias` widens the filter as the axis shrinks."""
    narrowing = 1.0
    if antialias:
        new, old = extents([stretch.new, stretch.old])
        narrowing = min(stretch.scale or new / old, 1)
    reach = math.ceil(radius / narrowing)
    taps = floor(at) + x.graph.arange(1 - reach, reach + 1)[:, None]
    weights = _weight((taps - at) * narrowing, radius, a)
    if stays_inside:
        weights = where((taps < 0) | (taps >= stretch.old), 0, weights)
    weights = settled(weights / reduce.sum(weights, 0))
    terms = (
        _nearest(x, tap, stretch.axis) * along_axis(weight, stretch.axis, x)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return functools.reduce(add, terms)


def _nearest(x: Value, whole: Value, axis: int) -> Value:
    """Gather the elements of x at whole coordinates, which are clamped to the axis."""
    indices = settled(clip(whole.astype(dtypes.INT32), 0, x.shape[axis] - 1))
    return indexing.take_checked(x, indices, axis)


@translates("Upsample")
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """Translate `Upsample`, or `Resize` before opset 11. Like ONNX Runtime, shrinking rounds up."""
    resized = functools.partial(resize, coordinate_transformation_mode="asymmetric")
    if mode != "nearest":
        return resized(x, None, scales, mode=mode)
    for rounding, pick in (("ceil", np.minimum), ("floor", np.maximum)):
        x = resized(x, None, x.graph.constant(pick(numbers(scales), 1)), nearest_mode=rounding)
    return x


@translates("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    radius = choice("mode", mode.removeprefix("bi"), _RADII)
    batch, channels, *spatial = x.shape
    margin = 0.0 if align_corners else 0.5

    def padded(at: Value, extent: Size) -> Any:
        last = x.graph.constant(extent - 1, at.dtype)
        span = last + 2 * margin
        mirrored = where(span == 0, 0, span - abs((at + margin) % (2 * span) - span) - margin)
        choices = {"zeros": at, "border": clip(at, 0, last), "reflection": clip(mirrored, 0, last)}
        return choice("padding mode", padding_mode, choices)

    def taps(axis: int, extent: Size) -> list[tuple[Value, Any, Value]]:
        """Return each neighbour along one axis: its index, its weight, and whether it exists."""
        unit = (wide_float(grid)[..., len(spatial) - 1 - axis] + 1) / 2
        at = unit * (extent - bool(align_corners)) - margin
        at = at if radius == 2 else padded(at, extent)
        around = [floor(at) + step for step in range(1 - radius, radius + 1)] or [round(at)]
        places = [padded(each, extent) for each in around] if radius == 2 else around
        return [
            (
                clip(place.astype(dtypes.INT64), 0, extent - 1),
                _weight(each - at, radius) if radius else x.graph.ones((), x.dtype),
                (place >= 0) & (place < extent),
            )
            for each, place in zip(around, places, strict=True)
        ]

    rows = moveaxis(x, 1, -1).reshape(batch * product(spatial), channels)
    images, terms = positions(grid[..., 0], 0), []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(spatial))):
        indices, weights, exists = zip(*corner, strict=True)
        row = indexing.flat_index([images, *indices], (batch, *spatial))
        term = indexing.take_checked(rows, row, 0) * functools.reduce(multiply, weights)[..., None]
        terms.append(where(functools.reduce(multiply, exists)[..., None], term, 0))
    return moveaxis(functools.reduce(add, terms), -1, 1).astype(x.dtype)
