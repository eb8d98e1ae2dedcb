"""Fourier transforms, as matmuls with the DFT matrix. A last axis holds 1 or 2 components."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.frontends.onnx.folding import extents, number
from graphc.frontends.onnx.ops.shapes import pad_axis
from graphc.frontends.onnx.table import OnnxNode, translates
from graphc.ir.types import as_axis
from graphc.ops.core import Value
from graphc.ops.movement import moveaxis
from graphc.ops.reduce import like_float, wide_float
from graphc.ops.windows import windows

_LONGEST = 4096  # the matrix grows with the square of the length


@translates("DFT")
def fourier(
    x: Value,
    dft_length: Value | None = None,
    axis: Any = None,
    *,
    node: OnnxNode,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = as_axis((-2 if node.opset >= 20 else 1) if axis is None else number(axis), x.ndim)
    if (length := number(dft_length)) is None:
        (length,) = extents([x.shape[along]])
        length = 2 * (length - 1) if inverse and onesided else length
    return moveaxis(_transform(moveaxis(x, along, -2), length, inverse, onesided), -2, along)


@translates("STFT")
def short_time_fourier(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if (length := number(frame_length)) is None:
        (length,) = extents([signal.shape[1] if window is None else window.size])
    frames = moveaxis(windows(signal.mT, [length], [number(frame_step)], [1]), 1, -1)
    return _transform(frames if window is None else frames * window[:, None], length, 0, onesided)


def _transform(x: Value, length: int, inverse: int, onesided: int) -> Value:
    """Take the DFT along the second-last axis, by a matmul with NumPy's DFT of each unit signal."""
    if length > _LONGEST:
        raise Error(f"a transform of {length} points is not supported: the most is {_LONGEST}")
    points, components = length // 2 + 1 if inverse and onesided else length, int(x.shape[-1])
    x = pad_axis(x, x.ndim - 2, 0, points - x.shape[-2])
    units = np.eye(points)[:, None] * np.array([1, 1j])[:components, None]
    if inverse and onesided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        spectra = (np.fft.ifft if inverse else np.fft.fft)(units)
        spectra = spectra[..., : length // 2 + 1] if onesided else spectra
        matrix = np.stack([spectra.real, spectra.imag], -1)
    rows = wide_float(x).reshape(*x.shape[:-2], points * components)
    y = rows @ matrix.reshape(points * components, -1)
    return like_float(y.reshape(*x.shape[:-2], *matrix.shape[2:]), x)
