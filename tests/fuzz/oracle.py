"""What a graph means: its nodes as the user built them, evaluated one by one, with no pass run."""

import numpy as np

from graphc.ir import dims, dtypes
from graphc.ir.op import Kind
from graphc.ops.attention import BIAS, LENGTHS, Attention
from graphc.ops.core import Builder
from graphc.ops.creation import Input, IsTraining, Like, State
from graphc.ops.random import Uniform
from graphc.ops.scan import Carry, Scan, ScanSlice, ScanStep
from graphc.ops.tracking import Track
from graphc.ops.tuples import GetTupleElement, TupleOp
from tests.fuzz import balls
from tests.fuzz.balls import Ball
from tests.fuzz.scripts import extents
from tests.fuzz.walking import Walk

_GELU_ERROR = 2e-7  # of |x|, as docs/numerics.md promises


class Oracle:
    """Stands in for the program that computes `outputs` and makes `updates`."""

    def __init__(self, graph, outputs, updates, trial):
        self._dag, self._trial, sizes = graph.dag, trial, trial.sizes
        self._outputs = [x.node for x in outputs]
        self.updated = {param.op.key: new.node for param, new in updates.items()}
        self._streams = {}
        self.state = {name: Ball.exactly(x.initial()) for name, x in graph.variables.items()}
        live = [graph.values[node] for node in graph.dag.needed_by(self._results)]
        # An average that only an empty array needs may or may not count as computed.
        self._has_empties = any(dims.evaluate(x.size, sizes) == 0 for x in live)
        self._averages = []
        for value in live:
            if isinstance(op := value.op, Uniform):
                self._streams[op.stream] = dims.evaluate(op.draws, sizes)
            elif isinstance(op, Track) and trial.training:
                _, average, observed = value.operands
                moved = (1 - op.momentum) * average + op.momentum * observed
                self.updated[average.op.key] = moved.node
                self._averages.append(average.op.key)

    @property
    def _results(self):
        return [*self._outputs, *self.updated.values()]

    def __call__(self, inputs):
        leaves = self.state | {name: Ball.exactly(x) for name, x in inputs.items()}
        with np.errstate(all="ignore"):
            results = _Evaluation(self._dag, leaves, self._trial).of(self._results)
        self.state |= zip(self.updated, results[len(self._outputs) :], strict=True)
        for name in self._averages:
            self.state[name] = self.state[name].unknown_where(self._has_empties)
        for stream, draws in self._streams.items():
            self.state[stream] = Ball.exactly(self.state[stream].value + [0, draws])
        return results[: len(self._outputs)]


class _Evaluation(Walk):
    def __init__(self, dag, leaves, trial, rounding=None, scores=()):
        super().__init__(dag)
        self._leaves, self._trial, self._scores = leaves, trial, scores
        is_coarse = trial.precision in ("tf32", "bfloat16")  # of which the second is coarser
        self._rounding = dtypes.BFLOAT16 if is_coarse else rounding  # that any result may undergo

    def _node(self, node):
        op = self._dag[node].op.bound(self._trial.sizes)
        if isinstance(op, Scan):
            return self._scan(node, op)
        type_, operands = self._dag[node].type, [self._known[x] for x in self._dag.operands(node)]
        if isinstance(op, Attention):
            return _attention(op, operands, self._trial)
        if 0 in (shape := extents(type_.shape, self._trial.sizes)):
            return Ball.exactly(np.zeros(shape, type_.dtype))
        match op:
            case Input() | State():
                return self._leaves[op.key]
            case IsTraining():
                return Ball.exactly(self._trial.training)
            case Like():
                return balls.apply(op.as_full(operands[0].value), [])
            case Uniform():
                return balls.apply(op, [self._leaves[op.stream], *operands])
            case Track():
                return operands[0]
            case ScanStep():
                return Ball.exactly(np.int32(self._turns[op.loop][0]))
            case Carry():
                return self._turns[op.loop][1][op.number]
            case ScanSlice():
                xs, step = operands
                return Ball(xs.value[step.value, ...], xs.radius[step.value, ...], xs.is_signed)
            case GetTupleElement():
                return operands[0][op.number]
        if node in self._scores:
            return _of_scores(op, operands, self._trial)
        if op.name == "matmul" and type_.dtype in dtypes.HALVES and self._weighs(node):
            operands[0] = balls.perhaps_rounded(operands[0], type_.dtype)
        result = self._computed(op, operands)
        if op.name == "multiply" and self._follows(node, ["erf", "tanh"], 2):
            # It may end a written-out GELU, which ours replaces, and rounds otherwise.
            result = balls.perhaps_rounded(result, type_.dtype)
            if type_.dtype == dtypes.FLOAT32 and (x := self._gelu_input(node)) is not None:
                radius = result.radius + _GELU_ERROR * self._known[x].bound.value
                result = Ball(result.value, radius, result.is_signed)
        if op.attributes.get("gives") == "input" and max(op.strides, default=1) > 1:
            # The reference multiplies the zeros between strides too. No kernel does.
            result = result.unknown_where(
                np.isnan(result.wide) & ~np.isfinite(operands[1].wide).all()
            )
        is_split = self._trial.layout in ("data", "hints") and type_.dtype in dtypes.HALVES
        if is_split and op.name in ("matmul", "convolution", "scatter_add"):
            size = self._computed(op, [x.bound for x in operands]).value
            return balls.in_shares(result, size, self._trial.contexts)
        if op.name == "add" and self._dag[node].loops and type_.dtype in dtypes.FLOATS:
            return balls.reordered(result, *operands)
        return result

    def _weighs(self, matmul):
        """Whether it may end a written-out attention, which rounds weights before it divides."""
        return self._follows(self._dag.operands(matmul)[0], ["exp"], 6)

    def _follows(self, node, names, depth):
        return any(self._dag[x].op.name in names for x in self._behind(node, depth))

    def _gelu_input(self, product):
        """The value that is both a factor of the product and the argument of its erf or tanh."""
        dag, names = self._dag, ["erf", "tanh"]
        factors = self._behind(product, 2, stops=names)
        functions = {x for x in factors if dag[x].op.name in names}
        arguments = set().union(*(self._behind(x, 5) for x in functions)) - functions
        return max(
            (x for x in factors & arguments if dag[x].type == dag[product].type), default=None
        )

    def _behind(self, node, depth, stops=()):
        nodes = {node}
        for _ in range(depth):
            passed = (x for x in nodes if self._dag[x].op.name not in stops)
            nodes |= {y for x in passed for y in self._dag.operands(x)}
        return nodes

    def _computed(self, op, operands):
        if op.name in ("matmul", "convolution"):
            operands = [balls.perhaps_rounded(x, self._rounding) for x in operands]
        if op.is_composite or op.name == "dequantize":
            return _expanded(op, operands, self._trial)[0]
        result = balls.apply(op, operands)
        return result if op.kind is Kind.VIEW else balls.perhaps_rounded(result, self._rounding)

    def _scan(self, node, op):
        carries, ys = self._steps(node, op)
        stacks = []
        for number, type_ in enumerate(self._dag[node].type.members[op.carries :]):
            shape = extents(type_.shape, self._trial.sizes)
            slices = [each[number] for each in ys]
            value = np.array([y.value for y in slices], type_.dtype).reshape(shape)
            radius = np.array([y.radius for y in slices]).reshape(shape)
            stacks.append(Ball(value, radius, all(y.is_signed for y in slices)))
        return carries + stacks


def _expanded(op, operands, trial, rounding=None):
    graph, leaves = Builder(), {f"x{number}": x for number, x in enumerate(operands)}
    inputs = [graph.input(name, x.value.shape, x.value.dtype) for name, x in leaves.items()]
    if 0 in (x.value.size for x in operands):
        type_ = op.infer(*(x.type for x in inputs))
        types = type_.members if isinstance(op, TupleOp) else [type_]
        return [Ball(np.zeros(x.shape, x.dtype), np.zeros(x.shape), False) for x in types]
    results = op.expanded(*inputs) if isinstance(op, TupleOp) else [op.expanded(*inputs)]
    scores = graph.dag.needed_by(x.operands[0].node for x in graph.values if x.op.name == "exp")
    return _Evaluation(graph.dag, leaves, trial, rounding, set(scores)).of(
        [x.node for x in results]
    )


def _of_scores(op, operands, trial):
    """They are never rounded to 16 bits. To allow that beside a mask of -1e9 would allow all."""
    if op.name == "matmul" and trial.precision in ("tf32", "bfloat16"):
        operands = [balls.perhaps_rounded(x, dtypes.BFLOAT16) for x in operands]
    result = balls.apply(op, operands)
    # A kernel may fuse the scale into the sum that follows, or round the two together.
    return balls.perhaps_rounded(result, result.value.dtype) if op.name == "multiply" else result


def _attention(op, operands, trial):
    """A kernel rounds the weights to the operands' type, and may skip what is masked."""
    results = _expanded(op, operands, trial, operands[0].value.dtype)
    skippable = [x for slot, x in enumerate(operands) if slot not in (BIAS, LENGTHS)]
    arrays = [x for x in skippable if x.value.ndim == 4]
    is_unknown = any((~np.isfinite(x.wide) | x.is_unknown).any() for x in arrays)
    return [result.unknown_where(is_unknown) for result in results]
