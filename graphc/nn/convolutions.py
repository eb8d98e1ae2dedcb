"""Convolutions and pools, on a batch, channels, and one to three spatial axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.types import as_count
from graphc.nn.activations import as_activation
from graphc.nn.params import layer_name, layer_param
from graphc.ops import reduce
from graphc.ops.convolution import convolve, convolve_transposed
from graphc.ops.core import Value
from graphc.ops.operation import operation, operation_named
from graphc.ops.reduce import like_float, wide_float
from graphc.ops.slicing import pad
from graphc.ops.windows import window_counts, windows

Sizes: TypeAlias = int | Sequence[int]  # one for all the spatial axes, or one for each
_Pairs: TypeAlias = list[tuple[int, int]]

_SPACES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def _convolution(rank: int) -> Callable[..., Value]:
    @operation_named(f"conv{rank}d")
    def layer(
        x: Value,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        activation: Any = None,
        init: Any = "he_uniform",
        bias_init: Any = "zeros",
        precision: str | None = None,
        name: str | None = None,
    ) -> Value:
        """Apply a convolution layer, with a weight (out_channels, channels / groups, *kernel_size).

        `padding` may also be "valid" or "same".

        >>> y = nn.conv2d(graphc.Graph().input("x", ("batch", 3, 8, 8)), 16, 3, padding="same")
        >>> graphc.compile(y, on="cpu")(x=np.ones((2, 3, 8, 8))).shape
        (2, 16, 8, 8)
        """
        taps, strides, dilations = _geometry(x, rank, kernel_size, stride, dilation)
        name = layer_name(x, f"conv{rank}d", name)
        shape = as_count(out_channels, "out_channels"), _share(x.shape[1], groups), *taps
        pairs = _padding(padding, taps, strides, dilations)
        weight = layer_param(x, f"{name}.weight", shape, init)
        y = convolve(x, weight, strides, pairs, dilations, groups, precision)
        return as_activation(activation)(_shifted(y, name, bias_init) if bias else y)

    return layer


def _transposed_convolution(rank: int) -> Callable[..., Value]:
    @operation_named(f"conv_transpose{rank}d")
    def layer(
        x: Value,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        activation: Any = None,
        init: Any = "glorot_uniform",
        bias_init: Any = "zeros",
        precision: str | None = None,
        name: str | None = None,
    ) -> Value:
        """Apply a transposed convolution layer.

        Its weight has the shape (channels, out_channels / groups, *kernel_size).
        """
        taps, strides, dilations = _geometry(x, rank, kernel_size, stride, dilation)
        name = layer_name(x, f"conv_transpose{rank}d", name)
        shape = x.shape[1], _share(as_count(out_channels, "out_channels"), groups), *taps
        more = _each(output_padding, rank, "output_padding", 0)
        pairs = [(a, a - b) for a, b in zip(_each(padding, rank, "padding", 0), more, strict=True)]
        weight = layer_param(x, f"{name}.weight", shape, init)
        y = convolve_transposed(x, weight, strides, pairs, dilations, groups, precision)
        return as_activation(activation)(_shifted(y, name, bias_init) if bias else y)

    return layer


def _max_pool(rank: int) -> Callable[..., Value]:
    @operation_named(f"max_pool{rank}d")
    def layer(
        x: Value,
        kernel_size: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Value:
        """Take the maximum of each window. The stride defaults to the kernel's size."""
        steps = kernel_size if stride is None else stride
        geometry = _geometry(x, rank, kernel_size, steps, dilation)
        pairs = pool_padding(x, padding, ceil_mode, *geometry)
        padded = pad(x, [(0, 0), (0, 0), *pairs], constant_values=dtypes.extremes(x.dtype)[0])
        return reduce.max(windows(padded, *geometry), range(-rank, 0))

    return layer


def _average_pool(rank: int) -> Callable[..., Value]:
    @operation_named(f"avg_pool{rank}d")
    def layer(
        x: Value,
        kernel_size: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Value:
        """Take the mean of each window. The stride defaults to the kernel's size."""
        geometry = _geometry(x, rank, kernel_size, kernel_size if stride is None else stride, 1)
        pairs = pool_padding(x, padding, ceil_mode, *geometry)
        counted = [before * count_include_pad for before, _ in pairs]
        space = (size + 2 * each for size, each in zip(x.shape[2:], counted, strict=True))
        rest = [(a - each, b - each) for (a, b), each in zip(pairs, counted, strict=True)]
        wide = wide_float(x)
        counts = window_sums(x.graph.ones((1, 1, *space), wide.dtype), rest, *geometry)
        return like_float(window_sums(wide, pairs, *geometry) / counts, x)

    return layer


def window_sums(x: Value, padding: _Pairs, *geometry: list[int]) -> Value:
    """Sum the windows of x, with zeros as padding. `geometry` is taps, strides and dilations."""
    return reduce.sum(
        windows(pad(x, [(0, 0), (0, 0), *padding]), *geometry), range(-len(padding), 0)
    )


conv1d, conv2d, conv3d = map(_convolution, _SPACES)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, _SPACES)
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, _SPACES)
avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pool, _SPACES)


@operation
def global_avg_pool(x: Value) -> Value:
    """Take the mean of each channel over all the spatial axes, giving (batch, channels)."""
    return reduce.mean(x, _spatial_axes(x))


@operation
def global_max_pool(x: Value) -> Value:
    """Take the maximum of each channel over all the spatial axes, giving (batch, channels)."""
    return reduce.max(x, _spatial_axes(x))


def _spatial_axes(x: Value) -> range:
    if x.ndim < 3:
        raise Error("expected a batch, channels, and at least one spatial axis")
    return range(2, x.ndim)


def _each(sizes: Any, rank: int, what: str, least: int = 1) -> list[int]:
    listed = sizes if isinstance(sizes, list | tuple) else [sizes] * rank
    if len(listed) != rank:
        raise Error(f"{what} must be one number or {rank}, not {sizes!r}")
    return [as_count(size, what, least) for size in listed]


def _geometry(
    x: Value, rank: int, kernel_size: Any, stride: Any, dilation: Any
) -> tuple[list[int], list[int], list[int]]:
    if x.ndim != rank + 2:
        raise Error(f"the input must be (batch, channels, {_SPACES[rank]})")
    taps = _each(kernel_size, rank, "kernel_size")
    return taps, _each(stride, rank, "stride"), _each(dilation, rank, "dilation")


def _share(channels: Any, groups: Any) -> int:
    if int(channels) % as_count(groups, "groups"):
        raise Error(f"{channels} channels do not divide into {groups} groups")
    return channels // groups


def _padding(padding: Any, taps: list[int], strides: list[int], dilations: list[int]) -> _Pairs:
    if not isinstance(padding, str):
        return [(size, size) for size in _each(padding, len(taps), "padding", 0)]
    if padding not in (kinds := ("valid", "same")):
        raise unknown("padding", padding, kinds)
    if padding == "same" and set(strides) != {1}:
        raise Error("padding='same' needs a stride of 1")
    totals = ((k - 1) * d * (padding == "same") for k, d in zip(taps, dilations, strict=True))
    return [(total // 2, total - total // 2) for total in totals]


def pool_padding(
    x: Value,
    padding: Any,
    ceil_mode: bool,
    taps: list[int],
    strides: list[int],
    dilations: list[int],
) -> _Pairs:
    """Return the padding before and after each spatial axis that gives a pool's windows."""
    pairs = []
    sizes = _each(padding, len(taps), "padding", 0)
    for size, each, k, s, d in zip(x.shape[2:], sizes, taps, strides, dilations, strict=True):
        if 2 * each > k:
            raise Error(f"a padding of {each} is more than half of a window of {k}")
        more = 0
        if ceil_mode:  # a last window may overhang, if it starts before the padding does
            (count,) = window_counts([int(size) + 2 * each + s - 1], [k], [s], [d])
            last = min(int(count) - 1, (int(size) + each - 1) // s)
            more = max(last * s + (k - 1) * d + 1 - int(size) - 2 * each, 0)
        pairs.append((each, each + more))
    return pairs


def _shifted(y: Value, name: str, init: Any) -> Value:
    bias = layer_param(y, f"{name}.bias", y.shape[1:2], init)
    return y + bias.reshape(-1, *[1] * (y.ndim - 2))
