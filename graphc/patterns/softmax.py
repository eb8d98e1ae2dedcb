"""A softmax over the last axis, and the guards and dropout that may follow it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from graphc.ir import dtypes
from graphc.ops.attention import GUARDED, NAN, ZEROS
from graphc.ops.core import Value
from graphc.ops.literals import behind_moves
from graphc.ops.movement import Broadcast, Reshape
from graphc.ops.passing import Cast, Copy, Where, where
from graphc.ops.random import Uniform
from graphc.ops.reduce import AllTrue, AnyTrue, Max, Reduce, Sum
from graphc.patterns.numbers import is_widened, number, unwidened

_DEEPEST = 12
_INVERSIONS = "logical_not", "bitwise_invert"


@dataclass(frozen=True)
class SoftmaxWeights:
    """where(keep, softmax(scores), 0) * gain. `keep` has the scores' elements, in any shape."""

    scores: Value
    masked_rows: str = NAN
    keep: Value | None = None
    gain: Value | float = 1.0
    zeroed: Hashable | None = None  # the `key_of` a mask that sets some to zero


def keeps_matrices(x: Value) -> bool:
    """Whether it is a reshape of the leading axes alone."""
    return isinstance(x.op, Reshape) and x.operands[0].shape[-2:] == x.shape[-2:]


def scaled(x: Value) -> tuple[Value, float] | None:
    """Return the value and the finite number, not zero, of which x is the product."""
    if x.op.name not in ("multiply", "divide"):
        return None
    for value, factor in (x.operands, x.operands[::-1])[: 1 + (x.op.name == "multiply")]:
        if (found := number(factor)) and math.isfinite(found):
            return value, found if x.op.name == "multiply" else 1 / found
    return None


def key_of(mask: Value, when: bool) -> Hashable:
    """Return a key for the places where `mask` equals `when`, through its views and inversions."""
    views = []
    while len(mask.operands) == 1 and mask.operands[0].dtype == dtypes.BOOL:
        if mask.op.name in _INVERSIONS:
            when = not when
        else:
            views.append(mask.op.text)
        (mask,) = mask.operands
    return mask.node, when, *views


def as_weights(p: Value, dtype: dtypes.DType, depth: int = _DEEPEST) -> SoftmaxWeights | None:
    """Match attention's weights. They may be rounded to `dtype`, as the kernel rounds them too."""

    def inner(x: Value) -> SoftmaxWeights | None:
        return as_weights(x, dtype, depth - 1) if depth else None

    is_rounded = isinstance(p.op, Cast) and p.dtype == dtype
    if keeps_matrices(p) or is_widened(p) or is_rounded:
        return inner(p.operands[0])
    if (scores := _scores_of(p)) is not None:
        return SoftmaxWeights(scores)
    if (product := scaled(p)) and (weights := inner(product[0])):
        return replace(weights, gain=weights.gain * product[1])
    if isinstance(p.op, Where):
        condition, yes, no = p.operands
        for kept, other, is_kept in ((yes, no, True), (no, yes, False)):
            if number(other) == 0 and (weights := inner(kept)):
                return _masked(weights, condition, is_kept, kept)
        if behind_moves(condition).ndim == 0 and (a := inner(yes)) and (b := inner(no)):
            return _either(behind_moves(condition), a, b)
    if p.op.name == "multiply":
        for kept, factor in (p.operands, p.operands[::-1]):
            is_mask = isinstance(factor.op, Cast) and factor.operands[0].dtype == dtypes.BOOL
            if is_mask and _is_drawn(factor.operands[0]) and (weights := inner(kept)):
                return _masked(weights, factor.operands[0], True, kept)
    return None


def _masked(weights: SoftmaxWeights, mask: Value, is_kept: bool, p: Value) -> SoftmaxWeights | None:
    """Match weights that are zero wherever `mask` differs from `is_kept`."""
    while mask.op.name in _INVERSIONS and mask.operands[0].dtype == dtypes.BOOL:
        mask, is_kept = mask.operands[0], not is_kept
    if weights.keep is not None:
        return None
    if _is_drawn(mask):
        return replace(weights, keep=mask if is_kept else ~mask)
    if weights.zeroed is not None or weights.masked_rows != NAN:
        return None
    name, tested = mask.op.name, {unwidened(x) for x in mask.operands}
    if (
        tested == {unwidened(p)}
        and name in (("isnan", "not_equal"), ("equal", "isfinite"))[is_kept]
    ):
        return replace(weights, masked_rows=GUARDED)
    if _tells_masked_rows(mask, is_kept, weights.scores):
        return replace(weights, masked_rows=ZEROS)
    return replace(weights, zeroed=key_of(mask, not is_kept))


def _either(condition: Value, a: SoftmaxWeights, b: SoftmaxWeights) -> SoftmaxWeights | None:
    """Match dropout that a flag turns on."""
    is_alike = a.scores is b.scores and a.masked_rows == b.masked_rows and a.zeroed == b.zeroed
    if a.keep is None or b.keep is not None or not is_alike:
        return None
    wide = dtypes.widened(a.scores.dtype)
    gains = (
        x if isinstance(x, Value) else condition.graph.full((), x, wide) for x in (a.gain, b.gain)
    )
    return replace(a, keep=where(condition, a.keep, True), gain=where(condition, *gains))


def _is_drawn(mask: Value) -> bool:
    is_comparison = mask.op.name in ("less", "less_equal", "greater", "greater_equal")
    sources = (x.operands[0] if x.op.is_hint else x for x in mask.operands)
    return is_comparison and any(isinstance(x.op, Uniform) for x in sources)


def _tells_masked_rows(mask: Value, is_kept: bool, scores: Value) -> bool:
    """Match the guard all(scores == -inf), or its opposite."""
    tested = _reduced(mask, AnyTrue if is_kept else AllTrue)
    if tested is None or tested.op.name != ("not_equal" if is_kept else "equal"):
        return False
    return unwidened(tested.operands[0]) is scores and number(tested.operands[1]) == -math.inf


def _scores_of(p: Value) -> Value | None:
    """Match exp(x - max(x)) / sum(exp(x - max(x))), and return x."""
    if p.op.name not in ("multiply", "divide") or (powers := p.operands[0]).op.name != "exp":
        return None
    if _reduced(p.operands[1], Sum, p.op.name == "multiply") is not unwidened(powers):
        return None
    if (shifted := unwidened(powers.operands[0])).op.name != "subtract":
        return None
    x, peak = shifted.operands
    return unwidened(x) if _reduced(peak, Max) is unwidened(x) else None


def _reduced(x: Value, kind: type[Reduce], is_inverted: bool = False) -> Value | None:
    """Match a reduction of each row, or its reciprocal, broadcast back. Return its operand."""
    rows = x.shape
    if not isinstance(x.op, Broadcast) or x.op.repeated != (x.ndim - 1,):
        return None
    (x,) = x.operands
    for _ in range(_DEEPEST):
        is_inverse = x.op.name == "divide" and number(x.operands[0]) == 1
        if is_inverted and (is_inverse or x.op.name == "reciprocal"):
            is_inverted = False
        elif not (isinstance(x.op, Reshape | Cast) or type(x.op) is Copy):
            break
        x = x.operands[-1]
    is_of_rows = isinstance(x.op, kind) and x.op.axis == (len(rows) - 1,)
    if is_inverted or not is_of_rows or x.operands[0].shape != rows:
        return None
    return unwidened(x.operands[0])
