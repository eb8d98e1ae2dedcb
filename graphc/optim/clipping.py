"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.elementwise import clip, minimum, sqrt, square
from graphc.ops.operation import located
from graphc.ops.reduce import like_float, wide_float
from graphc.ops.slicing import stack


@located
def clip_grad_norm(gradients: Sequence[Value], max_norm: Value | float) -> list[Value]:
    """Scale all the gradients alike, so that their joint L2 norm is at most `max_norm`."""
    norm = sqrt(reduce.sum(stack([reduce.sum(square(wide_float(each))) for each in gradients])))
    scale = minimum(max_norm / (norm + 1e-6), 1)
    return [like_float(wide_float(each) * scale, each) for each in gradients]


@located
def clip_grad_value(gradients: Sequence[Value], clip_value: Value | float) -> list[Value]:
    """Clip each element of the gradients to ±`clip_value`."""
    return [clip(each, -clip_value, clip_value) for each in gradients]
