"""Ball arithmetic: each op's NumPy reference, and how far from it the contract lets a device be.

The radius is zero where the bits are fixed. It is infinite where any result is right: beside an
overflow, a pole or a jump that rounding could cross, and after a cast that C leaves undefined.
"""

import itertools
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from graphc.ir import dtypes
from graphc.ir.op import Kind
from graphc.ops.formula import Elementwise
from graphc.ops.gelu import Gelu, GeluSlope
from graphc.ops.indexing import Scatter, Take
from graphc.ops.linalg import MatMul
from graphc.ops.passing import Cast, Copy, Where
from graphc.ops.reduce import CumulativeSum, Max, Min, Prod, Reduce, Sum
from graphc.ops.scatter_reduce import ScatterReduce
from graphc.ops.scatter_rows import ScatterRows, SegmentSum
from graphc.ops.sorting import TopIndices, TopValues

_ULPS = 8  # between two libraries' versions of a function such as tanh
_INEXACT = """acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 hypot log log10 log1p
    lgamma log2 logaddexp pow rsqrt sigmoid sin sinh tan tanh""".split()
_READS_SIGNS = "atan2 copysign divide floor_divide pow reciprocal rsqrt signbit".split()
_LOSES_SIGNS = "maximum minimum relu scatter_reduce".split()  # of zeros
_TF32_STEPS = 1 << 11


@dataclass(frozen=True)
class Ball:
    value: np.ndarray
    radius: np.ndarray
    is_signed: bool = True  # whether the signs of its zeros are fixed

    @staticmethod
    def exactly(value):
        return Ball(np.asarray(value), np.zeros(np.shape(value)))

    @property
    def wide(self):
        return self.value.astype("float64")

    @property
    def is_unknown(self):
        return self.radius == np.inf

    @property
    def magnitude(self):
        """Of the finite elements."""
        return np.where(np.isfinite(self.wide), np.abs(self.wide), 0)

    @property
    def bound(self):
        """On the magnitudes. Indices stay as they are."""
        is_float = self.value.dtype in dtypes.FLOATS
        return Ball.exactly(self.magnitude + self.radius) if is_float else self

    def unknown_where(self, mask):
        return Ball(self.value, np.where(mask, np.inf, self.radius), self.is_signed)

    def excludes(self, actual):
        """The elements of `actual` that are wrong."""
        if self.value.dtype not in dtypes.FLOATS:
            return (actual != self.value) & ~self.is_unknown
        actual = actual.astype("float64")
        is_flipped = (self.wide == 0) & (np.signbit(actual) != np.signbit(self.wide))
        is_flipped &= self.is_signed & (self.radius == 0)
        return is_flipped | (_distance(actual, self.wide) > self.radius)


def apply(op, operands):
    value = np.asarray(op.reference(*(x.value for x in operands)))
    radius = np.broadcast_to(_radius(op, value, operands), value.shape)
    is_sum = (
        isinstance(op, Reduce | MatMul | CumulativeSum | SegmentSum) or op.name == "scatter_add"
    )
    is_signed = all(x.is_signed for x in operands) and not is_sum and op.name not in _LOSES_SIGNS
    return Ball(value, np.where(np.isnan(radius), np.inf, radius), is_signed)


def perhaps_rounded(x, dtype):
    if dtype is None or x.value.dtype not in dtypes.FLOATS:
        return x
    limits, size = ml_dtypes.finfo(dtype), x.bound.value
    radius = x.radius + float(limits.eps) * size + float(limits.smallest_subnormal) * (size > 0)
    return Ball(x.value, radius, x.is_signed).unknown_where(size > float(limits.max))


def in_shares(total, size, count):
    """A sum of terms whose magnitudes add up to `size`, of which `count` shares are rounded."""
    error = _summing_error(size, count, 0, total.value.dtype, ulps=0) * (size != 0)
    return Ball(total.value, total.radius + np.where(np.isnan(error), np.inf, error), False)


def reordered(total, a, b):
    """`a + b` as a step of a longer sum, whose order is the compiler's to choose."""
    size = a.magnitude + b.magnitude
    error = _summing_error(size, 2, min(_quantum(a), _quantum(b)), total.value.dtype)
    return Ball(total.value, total.radius + error * (size > 0), False)


def _radius(op, value, operands):
    is_float = value.dtype in dtypes.FLOATS
    match op:
        case Where():
            condition, *choices = operands
            chosen = np.where(condition.value, *(x.radius for x in choices))
            return np.where(condition.is_unknown, np.inf, chosen)
        case Copy():
            return operands[0].radius
        case Elementwise():
            return _of_function(op, value, operands)
        case Gelu():
            return _of_gelu(op, *operands)
        case Cast():
            return _of_cast(op, value, *operands)
        case Max() | Min() if is_float:
            (x,) = operands
            ends = [op.reference(x.wide + side * x.radius) for side in (-1, 1)]
            return np.where(x.is_unknown.any(op.axis, keepdims=True), np.inf, _spread(value, ends))
        case Prod() if is_float:
            return _of_product(op, value, *operands)
        case MatMul():
            return _of_matmul(value, *operands)
        case Sum() | CumulativeSum():
            count = operands[0].value.size // max(value.size, 1)
            count = value.shape[op.axis] if isinstance(op, CumulativeSum) else count
            return _of_sum(op, value, operands, [0], count)
        case SegmentSum():
            return _of_sum(op, value, operands, [1], operands[0].value.size)
        case Scatter(adds=True):
            return _of_sum(op, value, operands, [0, 2], operands[1].value.size + 1)
        case ScatterReduce():
            return _of_scatter_reduce(op, value, operands)
        case TopValues():  # no element moves further than the farthest of its row
            return operands[0].radius.max(-1, keepdims=True, initial=0)
        case TopIndices():
            return np.where(operands[0].radius.any(-1, keepdims=True), np.inf, 0)
        case Reduce():
            return operands[0].radius.max(op.axis, keepdims=True, initial=0)
        case Take() | Scatter() | ScatterRows():
            moved = [0] if isinstance(op, Take) else [0, len(operands) - 1]
            return _routed(op, operands, moved, lambda x: x.radius)
    if op.kind is Kind.VIEW and operands:
        return op.reference(*(x.radius for x in operands))
    return np.inf if any(x.is_unknown.any() for x in operands) else 0.0


def _routed(op, operands, slots, measure):
    """The op on a `measure` of the operands in `slots`. The others are its indices."""
    if any(x.is_unknown.any() for slot, x in enumerate(operands) if slot not in slots):
        return np.inf
    return op.reference(*(measure(x) if n in slots else x.value for n, x in enumerate(operands)))


def _of_scatter_reduce(op, value, operands):
    def over(function, measure):
        return _routed(replace(op, function=function), operands, [0, 2], measure)

    radius = over("maximum", lambda x: x.radius)
    if op.function != "multiply" or value.dtype not in dtypes.FLOATS:
        return radius
    limits, count = ml_dtypes.finfo(value.dtype), operands[1].value.size + 1
    largest = over("multiply", lambda x: np.maximum(np.abs(x.wide), 1))
    least = over("multiply", lambda x: np.where(x.wide == 0, 1, np.minimum(np.abs(x.wide), 1)))
    is_tame = (radius == 0) & (largest < float(limits.max)) & (least > float(limits.tiny))
    return np.where(is_tame, count * float(limits.eps) * np.abs(value.astype("float64")), np.inf)


def _distance(a, b):
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(a - b), np.inf, np.abs(a - b)))


def _spread(value, others):
    """The radius that holds the `others`, whether or not they are rounded to the value's type."""
    if value.dtype not in dtypes.FLOATS:
        return np.where(np.any([other != value for other in others], 0), np.inf, 0)
    others = np.array([np.broadcast_to(other, value.shape) for other in others], "float64")
    both = np.concatenate([others, others.astype(value.dtype).astype("float64")])
    return _distance(both, value.astype("float64")).max(0)


def _corners(x, reads_signs=False):
    """Points between which every elementwise function is monotonic, but for its `_jumps`."""
    if x.value.dtype not in dtypes.FLOATS:
        return [x.value]
    points = [wide := x.wide]
    if x.radius.any():
        has_zero = (np.abs(wide) <= x.radius) & (x.radius > 0)
        points += [wide - x.radius, wide + x.radius]
        points += [np.where(has_zero, zero, wide) for zero in (0.0, -0.0) if has_zero.any()]
    if reads_signs:
        points.append(np.where(np.isnan(wide) | ((wide == 0) & (not x.is_signed)), -wide, wide))
    return [each.astype(dtypes.widened(x.value.dtype)) for each in points]


def _of_gelu(op, x):
    """Neither it nor its slope is steeper than 1.2. A slope overflows where x squared does."""
    limits, size = np.finfo(x.value.dtype), x.bound.value
    error = 4 * _ULPS * limits.eps if isinstance(op, GeluSlope) else _ULPS * limits.eps * size
    is_tame = np.isfinite(x.wide) & (size < np.sqrt(limits.max))
    return np.where(is_tame, 1.2 * x.radius + error + limits.smallest_subnormal, np.inf)


def _of_function(op, value, operands):
    unknown = np.any([x.is_unknown for x in operands], 0)
    if operands[0].value.dtype not in dtypes.FLOATS:
        return np.where(unknown, np.inf, 0)
    corners = list(itertools.product(*(_corners(x, op.name in _READS_SIGNS) for x in operands)))
    results = [value] if op.formula.takes_type else [op.reference(*each) for each in corners]
    if op.name in _INEXACT:
        limits = np.finfo(wide := dtypes.widened(value.dtype))
        may_underflow = np.all([x.magnitude + x.radius > 0 for x in operands], 0)
        for result in [each.astype("float64") for each in results]:
            size = np.abs(result)
            if op.name == "logaddexp":  # its logarithm is rounded, and may then cancel the maximum
                size = np.fmax(
                    size, np.minimum(result - np.maximum(*(x.wide for x in operands)), np.log(2))
                )
            error = _ULPS * float(limits.eps) * size + float(limits.tiny) * may_underflow
            error = np.where(np.isfinite(result), error, 0)
            results += [(result + side * error).astype(wide) for side in (-1, 1)]
    return np.where(unknown | _jumps(op.name, operands, corners), np.inf, _spread(value, results))


def _jumps(name, operands, corners):
    """Where the function may do more between the corners than at them."""
    a, b = operands[0], operands[-1]
    is_inexact = a.radius + b.radius > 0
    match name:
        case "equal" | "not_equal":
            return is_inexact & (np.abs(a.wide - b.wide) <= a.radius + b.radius)
        case "sin" | "cos":
            return a.radius > 0.5
        case "tan":
            return (a.radius > 0.5) | (np.cos(a.wide - a.radius) * np.cos(a.wide + a.radius) <= 0)
        case "remainder":
            return np.ptp([np.floor_divide(*each) for each in corners], 0) * is_inexact > 0
        case "pow":
            return (a.wide <= a.radius) & (b.radius > 0)
        case "lgamma":  # it has poles below zero, and between them no bound in ulps
            return is_inexact | (a.wide < 0)
        case "nextafter":
            return is_inexact
    return False


def _of_cast(op, value, x):
    unknown = x.is_unknown
    if x.value.dtype in dtypes.FLOATS and value.dtype in dtypes.INTEGERS:
        low, high = dtypes.extremes(value.dtype)
        unknown = unknown | ~((x.wide - x.radius > low - 1) & (x.wide + x.radius < high + 1))
    return np.where(unknown, np.inf, _spread(value, list(map(op.reference, _corners(x)))))


def _quantum(x):
    """The greatest power of two that divides every element, or zero if one is inexact."""
    fractions, exponents = np.frexp(x.magnitude[x.magnitude > 0])
    digits = np.ldexp(fractions, 53).astype("int64")
    least = np.ldexp((digits & -digits).astype("float64"), exponents - 53).min(initial=1.0)
    return 0.0 if x.radius.any() else least


def _summing_error(size, count, quantum, dtype, ulps=_ULPS):
    """Of `count` terms whose magnitudes add up to `size`, in any order.

    Multiples of a `quantum` add up exactly while the total has digits to spare.
    """
    limits = ml_dtypes.finfo(dtype)
    eps, tiny = float(limits.eps), float(limits.tiny)
    error = eps * (ulps + count / 2) * size + count * tiny
    error = np.where((size * eps <= quantum / 2) & (quantum >= tiny), 0, error)
    return np.where(size + error > float(limits.max), np.inf, error)


def _around_sum(value, wide, radius):
    ends = _spread(value, [wide - radius, wide + radius])
    return np.where(np.isfinite(radius), ends, np.inf)


def _of_sum(op, value, operands, slots, count):
    inherited = _routed(op, operands, slots, lambda x: x.radius)
    if value.dtype not in dtypes.FLOATS:
        return inherited
    size = _routed(op, operands, slots, lambda x: x.magnitude + x.radius)
    terms = _routed(op, operands, slots, lambda x: 1.0 * (x.magnitude + x.radius > 0))
    quantum = min(_quantum(operands[slot]) for slot in slots)
    error = _summing_error(size, count, quantum, dtypes.widened(value.dtype))
    wide = _routed(op, operands, slots, lambda x: x.wide)
    return _around_sum(value, wide, inherited + np.where(terms > 1, error, 0))


def _of_matmul(value, a, b):
    if value.dtype not in dtypes.FLOATS:
        return a.radius @ np.ones_like(b.radius) + np.ones_like(a.radius) @ b.radius
    dtype = dtypes.widened(value.dtype)
    a, b = (_on_tensor_cores(x, dtype) for x in (a, b))
    inherited = a.radius @ (b.magnitude + b.radius) + a.magnitude @ b.radius
    is_short = all(x.magnitude.max(initial=0) <= _quantum(x) * _TF32_STEPS for x in (a, b))
    size, quantum = a.magnitude @ b.magnitude + inherited, _quantum(a) * _quantum(b) * is_short
    radius = inherited + _summing_error(size, a.value.shape[-1], quantum, dtype)
    infinite = [1.0 * np.isinf(x.wide) for x in (a, b)]
    unsigned = [1.0 * ((x.radius > 0) & (x.radius >= x.magnitude)) for x in (a, b)]
    clashes = infinite[0] @ unsigned[1] + unsigned[0] @ infinite[1]
    return _around_sum(value, a.wide @ b.wide, np.where(clashes > 0, np.inf, radius))


def _on_tensor_cores(x, dtype):
    """A subnormal operand keeps fewer bits than it has."""
    tiny = float(np.finfo(dtype).tiny)
    return Ball(x.value, x.radius + tiny * ((x.magnitude > 0) & (x.magnitude < tiny)))


def _of_product(op, value, x):
    limits, count = np.finfo(value.dtype), x.value.size // max(value.size, 1)
    high, low = x.magnitude + x.radius, np.maximum(x.magnitude - x.radius, 0)
    largest = op.reference(np.maximum(high, 1))
    least = op.reference(np.where(high > 0, np.minimum(low, 1), 1))
    radius = op.reference(high) * (1 + count * float(limits.eps)) - op.reference(x.magnitude)
    # In some order of the factors, a partial product might leave the type's range.
    is_safe = (largest < float(limits.max) / 2) & (least > float(limits.tiny) * 2)
    return np.where(is_safe, radius, np.inf)
