"""The oracle for gradients: forward-mode differentiation in float64, by rules of its own.

It shares no VJP with graphc, and runs scans forward. A gradient g is right if sum(g * v) is the
loss's derivative along a random v. A derivative that is not finite here allows any gradient.
"""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from scipy import special

from graphc.ir import dtypes
from graphc.ir.op import Kind
from graphc.ops.core import Builder
from graphc.ops.creation import Input, IsTraining, Like, State
from graphc.ops.formula import Elementwise
from graphc.ops.passing import Cast, Copy
from graphc.ops.random import Uniform
from graphc.ops.scan import Carry, Scan, ScanSlice, ScanStep
from graphc.ops.tuples import GetTupleElement, TupleOp
from tests.fuzz.scripts import extents
from tests.fuzz.walking import Walk


def _share(y, a, b):
    return np.where(a == -np.inf, 0, np.where(a == b, 0.5, special.expit(a - b)))


# For each operand, the slope from the result and the operands. The others are piecewise constant.
_SLOPES = {
    "abs": lambda y, x: [np.sign(x)],
    "acos": lambda y, x: [-1 / np.sqrt(1 - x * x)],
    "acosh": lambda y, x: [1 / np.sinh(y)],
    "add": lambda y, a, b: [1, 1],
    "asin": lambda y, x: [1 / np.sqrt(1 - x * x)],
    "asinh": lambda y, x: [1 / np.cosh(y)],
    "atan": lambda y, x: [np.cos(y) ** 2],
    "atan2": lambda y, a, b: [np.cos(y) / np.hypot(a, b), -np.sin(y) / np.hypot(a, b)],
    "atanh": lambda y, x: [np.cosh(y) ** 2],
    "copysign": lambda y, a, b: [np.where(a == 0, 0, y / a), None],
    "cos": lambda y, x: [-np.sin(x)],
    "cosh": lambda y, x: [np.sinh(x)],
    "divide": lambda y, a, b: [1 / b, -a / b**2],
    "erf": lambda y, x: [np.exp(-(x**2)) / special.gamma(1.5)],
    "exp": lambda y, x: [y],
    "expm1": lambda y, x: [y + 1],
    "hypot": lambda y, a, b: [np.where(y == 0, 0, x / y) for x in (a, b)],
    "lgamma": lambda y, x: [special.digamma(x)],
    "log": lambda y, x: [1 / x],
    "log10": lambda y, x: [np.log10(np.e) / x],
    "log1p": lambda y, x: [np.exp(-y)],
    "log2": lambda y, x: [np.log2(np.e) / x],
    "logaddexp": lambda y, a, b: [_share(y, a, b), _share(y, b, a)],
    "maximum": lambda y, a, b: [np.heaviside(a - b, 0.5), np.heaviside(b - a, 0.5)],
    "minimum": lambda y, a, b: [np.heaviside(b - a, 0.5), np.heaviside(a - b, 0.5)],
    "multiply": lambda y, a, b: [b, a],
    "negative": lambda y, x: [-1],
    "nextafter": lambda y, a, b: [1, None],
    "positive": lambda y, x: [1],
    "pow": lambda y, a, b: [b * a ** (b - 1), y * np.log(a)],
    "reciprocal": lambda y, x: [-1 / x**2],
    "relu": lambda y, x: [np.heaviside(x, 0)],
    "remainder": lambda y, a, b: [1, (y - a) / b],
    "rsqrt": lambda y, x: [-0.5 * x**-1.5],
    "sigmoid": lambda y, x: [y * special.expit(-x)],
    "sin": lambda y, x: [np.cos(x)],
    "sinh": lambda y, x: [np.cosh(x)],
    "sqrt": lambda y, x: [0.5 * x**-0.5],
    "square": lambda y, x: [2 * x],
    "subtract": lambda y, a, b: [1, -1],
    "tan": lambda y, x: [np.cos(x) ** -2],
    "tanh": lambda y, x: [np.cosh(x) ** -2],
}
_LINEAR = "sum cumulative_sum take scatter scatter_add".split()
_PASS_INFINITIES = "add subtract exp log logaddexp max sum where astype stop_gradient".split()


@dataclass(frozen=True)
class Dual:
    value: np.ndarray
    tangent: np.ndarray | None = None  # None if it depends on nothing that is varied
    is_norm: bool = False  # a sum of squares or exponentials, whose root or log is flat at zero

    @property
    def moved(self):
        return np.zeros(self.value.shape) if self.tangent is None else self.tangent


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    is_open: bool = False


def judge(loss, found, wanted, leaves, trial):
    """`found` holds graphc's gradients by those of the `wanted` values that it says have one."""
    dag, rng = loss.graph.dag, np.random.default_rng(loss.node)
    directions = {x.node: rng.uniform(0.5, 1.5, extents(x.shape, trial.sizes)) for x in wanted}
    with np.errstate(all="ignore"):
        forward = _Evaluation(dag, leaves, trial, directions)
        expected = forward.of([loss.node])[0].moved.sum()
        if forward.is_wild or not np.isfinite(expected):
            return Verdict(is_open=True)
        backward = _Evaluation(dag, leaves, trial, {})
        gradients = backward.of([x.node for x in found.values()])
        terms = [g.value * directions[x.node] for x, g in zip(found, gradients, strict=True)]
        actual, size = (sum(f(x).sum() for x in terms) for f in (np.asarray, np.abs))
    # A rule's constants, such as log(2), are rounded to the type that it works in.
    tolerance = 4 * forward.epsilon * size + 1e-10 * (1 + forward.largest + backward.largest)
    if abs(actual - expected) <= tolerance:
        return Verdict()
    return Verdict(f"gives the derivative {actual}, not {expected} ± {tolerance:.2g}")


def judge_jvp(output, found, values, tangents, leaves, trial):
    """`found` is graphc's derivative of `output`, as the `values` move along the `tangents`."""
    dag = output.graph.dag
    with np.errstate(all="ignore"):
        plain = _Evaluation(dag, leaves, trial, {})
        actual, *given = (x.value for x in plain.of([x.node for x in (found, *tangents)]))
        directions = {}
        for x, tangent in zip(values, given, strict=True):  # a value may be listed twice
            directions[x.node] = directions.get(x.node, 0) + tangent
        forward = _Evaluation(dag, leaves, trial, directions)
        expected = forward.of([output.node])[0].moved
        if forward.is_wild or not np.isfinite(expected).all():
            return Verdict(is_open=True)
        error = np.abs(actual - expected).sum()
    size, largest = np.abs(expected).sum(), forward.largest + plain.largest
    if error <= (tolerance := 4 * forward.epsilon * size + 1e-10 * expected.size * (1 + largest)):
        return Verdict()
    return Verdict(f"is off by {error} in all, and not by at most {tolerance:.2g}")


class _Evaluation(Walk):
    def __init__(self, dag, leaves, trial, directions):
        super().__init__(dag)
        self._leaves, self._trial, self._directions = leaves, trial, directions
        self.is_wild = False  # whether a NaN, an infinity or an empty array excuses any gradient
        self.epsilon = 1e-9  # of the coarsest type
        self.largest = 0.0  # of the numbers that could cancel

    def _node(self, node):
        op, type_ = self._dag[node].op.bound(self._trial.sizes), self._dag[node].type
        if isinstance(op, Scan):
            return self._scan(node, op)
        operands = [self._known[x] for x in self._dag.operands(node)]
        if op.name == "fused_attention":
            return self._expanded(op, operands)
        if 0 in (shape := extents(type_.shape, self._trial.sizes)):
            self.is_wild = True
            return Dual(np.zeros(shape, _wide(type_.dtype)))
        result = self._applied(op, operands, _wide(type_.dtype))
        result = replace(result, value=np.asarray(result.value, _wide(type_.dtype)))
        if node in self._directions:
            result = Dual(result.value, result.moved + self._directions[node])
        if type_.dtype in dtypes.FLOATS:
            self.epsilon = max(self.epsilon, float(ml_dtypes.finfo(type_.dtype).eps))
            sizes = np.abs(result.value if result.tangent is None else result.tangent)
            self.largest = max(self.largest, sizes.max(initial=0, where=sizes < 1e8))
        return result

    def _applied(self, op, operands, dtype):
        match op:
            case Input() | State():
                return Dual(self._leaves[op.key])
            case IsTraining():
                return Dual(self._trial.training)
            case Like():
                return Dual(op.as_full(operands[0].value).reference())
            case Uniform():
                return Dual(op.reference(self._leaves[op.stream], *(x.value for x in operands)))
            case ScanStep():
                return Dual(self._turns[op.loop][0])
            case Carry():
                return replace(self._turns[op.loop][1][op.number], is_norm=False)
            case ScanSlice():
                xs, step = operands[0], int(operands[1].value)
                return Dual(xs.value[step], None if xs.tangent is None else xs.tangent[step])
            case GetTupleElement():
                return operands[0][op.number]
            case Cast() if dtype == dtypes.FLOAT64:
                return operands[0]
            case Copy() if op.name == "stop_gradient":
                return Dual(operands[0].value)
            case _ if op.name == "track" or isinstance(op, Copy):
                return operands[0]
            case _ if op.name in ("convolution", "dequantize"):
                return self._expanded(op, operands)[0]
        value = np.asarray(op.reference(*(x.value for x in operands)))
        if dtype != dtypes.FLOAT64 or all(x.tangent is None for x in operands):
            return Dual(value)
        is_passed = op.kind is Kind.VIEW or op.name in _PASS_INFINITIES
        for x in (value, *(x.value for x in operands)):
            self.is_wild |= bool((np.isnan(x) if is_passed else ~(np.abs(x) < 1e30)).any())
        return Dual(value, _tangent(op, value, operands), _is_norm(op, operands))

    def _expanded(self, op, operands):
        """An op that mixes all its operands' elements keeps no zero apart from an infinity."""
        graph, leaves = Builder(), {f"x{n}": x.value for n, x in enumerate(operands)}
        inputs = [graph.input(name, x.shape, x.dtype) for name, x in leaves.items()]
        is_tuple = isinstance(op, TupleOp)
        if 0 in (x.size for x in leaves.values()):
            type_ = op.infer(*(x.type for x in inputs))
            return [Dual(np.zeros(x.shape)) for x in (type_.members if is_tuple else [type_])]
        pairs = zip(inputs, operands, strict=True)
        directions = {x.node: y.tangent for x, y in pairs if y.tangent is not None}
        inner = _Evaluation(graph.dag, leaves, self._trial, directions)
        expanded = op.expanded(*inputs)
        results = inner.of([x.node for x in (expanded if is_tuple else [expanded])])
        is_tame = all(np.isfinite(x).all() for x in (*directions.values(), results[0].value))
        self.is_wild |= not is_tame or not all(np.isfinite(x.value).all() for x in operands[:3])
        self.largest = max(self.largest, inner.largest)
        return results

    def _scan(self, node, op):
        carries, ys = self._steps(node, op)
        results = [Dual(x.value, x.tangent) for x in carries]
        for slices in zip(*ys, strict=True):
            is_fixed = all(y.tangent is None for y in slices)
            tangent = None if is_fixed else np.stack([y.moved for y in slices])
            results.append(Dual(np.stack([y.value for y in slices]), tangent))
        return results


def _wide(dtype):
    return dtypes.FLOAT64 if dtype in dtypes.FLOATS else dtype


def _is_norm(op, operands):
    first, *rest = operands
    if op.name in ("square", "exp") or (op.name == "multiply" and first is rest[0]):
        return True
    if op.name == "add":
        return first.is_norm and rest[0].is_norm
    is_scaled = op.name == "divide" and rest[0].tangent is None
    return first.is_norm and (is_scaled or op.name in ("sum", "reshape"))


def _tangent(op, y, operands):
    """What data leaves out still counts as 0 times its tangent, which keeps a NaN."""
    x = operands[0]
    if isinstance(op, Elementwise):
        slopes = _SLOPES[op.name](y, *(x.value for x in operands)) if op.name in _SLOPES else ()
        pairs = zip(slopes, operands, strict=False)
        terms = [k * x.tangent for k, x in pairs if k is not None and x.tangent is not None]
        if op.name in ("sqrt", "log") and x.is_norm:
            return np.where(x.value == 0, 0, terms[0])
        return sum(terms) if terms else None
    if op.kind is Kind.VIEW or op.name in _LINEAR:
        is_float = [x.value.dtype == dtypes.FLOAT64 for x in operands]
        pairs = zip(operands, is_float, strict=True)
        return np.asarray(op.reference(*(x.moved if moves else x.value for x, moves in pairs)))
    match op.name:
        case "where":
            return x.value * operands[1].moved + ~x.value * operands[2].moved
        case "matmul":
            return x.moved @ operands[1].value + x.value @ operands[1].moved
        case "max" | "min":
            wins = x.value == y
            return (wins * x.tangent).sum(op.axis, keepdims=True) / wins.sum(op.axis, keepdims=True)
        case "prod":  # by a complex step
            return np.prod(x.value + 1e-40j * x.tangent, op.axis, keepdims=True).imag * 1e40
        case "top_k_values":
            keys = -x.value if op.largest else x.value
            return np.take_along_axis(x.tangent, keys.argsort(kind="stable")[..., : op.k], -1)
        case "scatter_reduce":
            return _of_scatter(op, y, *operands)
        case "gelu" | "gelu_slope":
            near, far = (
                op.reference(x.value + h) - op.reference(x.value - h) for h in (1e-3, 2e-3)
            )
            return (8 * near - far) / 12e-3 * x.tangent
    raise NotImplementedError(f"no tangent for {op.name}")


def _of_scatter(op, y, x, indices, updates):
    key = (*[slice(None)] * op.axis, indices.value)
    if op.function == "multiply":  # by a complex step
        np.multiply.at(z := x.value + 1e-40j * x.moved, key, updates.value + 1e-40j * updates.moved)
        return z.imag * 1e40
    wins, others = (x.value == y).astype("float64"), updates.value == y[key]
    np.add.at(total := wins * x.moved, key, others * updates.moved)
    np.add.at(wins, key, others)
    return total / wins
