"""Drawing a language model's next token."""

from __future__ import annotations

from numbers import Real

import numpy as np

from graphc.errors import Error
from graphc.ir.types import as_count
from graphc.nn.activations import softmax
from graphc.nn.layers import check_probability
from graphc.ops import promotion, sorting
from graphc.ops.core import Value
from graphc.ops.indexing import take_along_axis
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import where
from graphc.ops.random import categorical
from graphc.ops.reduce import argmax, cumulative_sum, wide_float


@operation
def sample(
    logits: Value,
    temperature: Operand = 1.0,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    name: str | None = None,
) -> Value:
    """Draw a class for each row from softmax(logits / temperature), or at 0 take the likeliest.

    Only the `top_k` likeliest take part, and of those the fewest that together have `top_p`.
    The temperature may be a value, with a number for each row.

    >>> logits = graphc.Graph().constant([[0.0, 3.0, 1.0]] * 4)
    >>> nn.sample(logits, 0.8, top_p=0.5).eval().tolist()
    [1, 1, 1, 1]
    """
    if not logits.ndim or logits.shape[-1] == 0:
        raise Error("the logits need a last axis with at least one class")
    if isinstance(temperature, Real) and not float(temperature) >= 0:
        raise Error(f"the temperature must not be negative, and it is {temperature}")
    top_k = None if top_k is None else as_count(top_k, "top_k")
    check_probability(top_p := 1 if top_p is None else top_p, "top_p")
    if isinstance(temperature, Real) and temperature == 0:
        return argmax(logits, -1)
    scores, classes = wide_float(logits), None
    if top_k is not None or top_p < 1:
        count = int(logits.shape[-1])
        scores, classes = sorting.top_k(scores, min(top_k or count, count))
    divisor = promotion.as_value(temperature, scores, scores.dtype)[..., None]
    scaled = scores / where(divisor > 0, divisor, 1)
    if top_p < 1:
        probabilities = softmax(scaled)
        before = cumulative_sum(probabilities, axis=-1) - probabilities
        scaled = where((before < top_p) | (before == 0), scaled, -np.inf)
    drawn = categorical(scaled, name=name)
    if not isinstance(temperature, Real):
        drawn = where(divisor[..., 0] > 0, drawn, argmax(scores, -1))
    return drawn if classes is None else take_along_axis(classes, drawn[..., None], -1)[..., 0]
