"""Recurrent layers. Each is a plain `scan`, and is compiled like one that a user writes.

Sequences are (batch, time, features). A layer returns its outputs at all times, and its last state.
Past a sequence's length the outputs are zero, and the state stays as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from graphc import initializers
from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.types import as_count
from graphc.nn import layers
from graphc.nn.params import layer_name, layer_param
from graphc.ops.core import Value
from graphc.ops.elementwise import relu, sigmoid, tanh
from graphc.ops.indexing import checked_index
from graphc.ops.movement import broadcast_to, swapaxes
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import where
from graphc.ops.promotion import as_value
from graphc.ops.scan import scan
from graphc.ops.slicing import concat, split, stack

State = list[Value]  # the output, h, comes first
Cell = Callable[[State, Value, Value], State]  # of the state, and the projections of x and of h
# Of a layer's inputs and its suffix: the (inputs, units) weights of x and of h, and any biases.
LayerWeights = Callable[[Value, str], Sequence[Value]]


def elman_cell(nonlinearity: Callable[[Value], Value]) -> Cell:
    return lambda state, from_x, from_h: [nonlinearity(from_x + from_h)]


def gru_cell(state: State, from_x: Value, from_h: Value) -> State:
    (xr, xz, xn), (hr, hz, hn) = split(from_x, 3, -1), split(from_h, 3, -1)
    reset, update = sigmoid(xr + hr), sigmoid(xz + hz)
    return [(1 - update) * tanh(xn + reset * hn) + update * state[0]]


def lstm_cell(state: State, from_x: Value, from_h: Value) -> State:
    i, f, g, o = split(from_x + from_h, 4, -1)  # the input, forget, cell and output gates
    c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return [sigmoid(o) * tanh(c), c]


@operation
def rnn(
    x: Value,
    hidden_size: int,
    *,
    lengths: Operand = None,
    h0: Operand = None,
    num_layers: int = 1,
    nonlinearity: str = "tanh",
    bias: bool = True,
    dropout: float = 0.0,
    bidirectional: bool = False,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Apply an Elman RNN, as PyTorch's, batch first. Return the outputs and each layer's last h."""
    if nonlinearity not in (functions := {"tanh": tanh, "relu": relu}):
        raise unknown("nonlinearity", nonlinearity, functions)
    weights = _params(layer_name(x, "rnn", name), 1, hidden_size, bias)
    options = hidden_size, num_layers, dropout, bidirectional
    stacked = RecurrentLayers(elman_cell(functions[nonlinearity]), weights, *options)
    outputs, (h,) = stacked.run(x, lengths, [h0])
    return outputs, h


@operation
def gru(
    x: Value,
    hidden_size: int,
    *,
    lengths: Operand = None,
    h0: Operand = None,
    num_layers: int = 1,
    bias: bool = True,
    dropout: float = 0.0,
    bidirectional: bool = False,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Apply a GRU, as PyTorch's, batch first. Return the outputs and each layer's last h."""
    weights = _params(layer_name(x, "gru", name), 3, hidden_size, bias)
    stacked = RecurrentLayers(gru_cell, weights, hidden_size, num_layers, dropout, bidirectional)
    outputs, (h,) = stacked.run(x, lengths, [h0])
    return outputs, h


@operation
def lstm(
    x: Value,
    hidden_size: int,
    *,
    lengths: Operand = None,
    h0: Operand = None,
    c0: Operand = None,
    num_layers: int = 1,
    bias: bool = True,
    dropout: float = 0.0,
    bidirectional: bool = False,
    name: str | None = None,
) -> tuple[Value, tuple[Value, Value]]:
    """Apply an LSTM, as PyTorch's, batch first. Return the outputs and each layer's last (h, c).

    >>> outputs, (h, c) = nn.lstm(graphc.Graph().input("x", ("batch", "time", 4)), 8)
    >>> [each.shape for each in graphc.compile([outputs, h], on="cpu")(x=np.ones((2, 5, 4)))]
    [(2, 5, 8), (1, 2, 8)]
    """
    weights = _params(layer_name(x, "lstm", name), 4, hidden_size, bias)
    stacked = RecurrentLayers(lstm_cell, weights, hidden_size, num_layers, dropout, bidirectional)
    outputs, (h, c) = stacked.run(x, lengths, [h0, c0])
    return outputs, (h, c)


@operation
def reservoir(
    x: Value,
    units: int,
    *,
    lengths: Operand = None,
    spectral_radius: float = 0.9,
    leak: float = 1.0,
    input_scaling: float = 1.0,
    bias_scaling: float = 0.0,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Run an echo state reservoir of fixed weights: h = (1 - leak) h + leak tanh(h W + x W_in + b).

    W is normal, scaled to the spectral radius. W_in and b are uniform within their scalings.
    Returns every h, and the last.
    """
    units, name = as_count(units, "units"), layer_name(x, "reservoir", name)
    numbers = {
        "spectral_radius": spectral_radius,
        "input_scaling": input_scaling,
        "bias_scaling": bias_scaling,
    }
    for key, number in numbers.items():
        if not isinstance(number, Real) or not 0 <= number < float("inf"):
            raise Error(f"{key} must be a number, at least 0, not {number!r}")
    if not isinstance(leak, Real) or not 0 < leak <= 1:
        raise Error(f"leak must be above 0 and at most 1, not {leak!r}")
    xs = _time_first(x)

    def fixed(key: str, init: Any, *rows: Any) -> Value:
        return layer_param(x, f"{name}.{key}", (*rows, units), init, trainable=False)

    w = fixed("weight", initializers.spectral(spectral_radius), units)
    w_in = fixed("input_weight", initializers.uniform(-input_scaling, input_scaling), x.shape[2])
    b = fixed("bias", initializers.uniform(-bias_scaling, bias_scaling))

    def step(state: State, u: Value) -> State:
        (h,) = state
        new = tanh(h @ w + (u @ w_in + b))
        return [new if leak == 1 else (1 - leak) * h + leak * new]

    first = x.graph.zeros((x.shape[0], units), xs.dtype)
    outputs, (last,) = over_time(step, [first], xs, _checked_lengths(lengths, x), False)
    return swapaxes(outputs, 0, 1), last


def _params(name: str, gates: int, hidden_size: int, bias: bool) -> LayerWeights:
    """Make layers' params with PyTorch's names and inits, but (inputs, units) weights."""

    def weights(xs: Value, suffix: str) -> list[Value]:
        def param(key: str, *rows: Any) -> Value:
            init = initializers.uniform(-(hidden_size**-0.5), hidden_size**-0.5)
            return layer_param(xs, f"{name}.{key}_{suffix}", (*rows, gates * hidden_size), init)

        matrices = [param("weight_ih", xs.shape[2]), param("weight_hh", hidden_size)]
        return [*matrices, param("bias_ih"), param("bias_hh")] if bias else matrices

    return weights


@dataclass(frozen=True)
class RecurrentLayers:
    cell: Cell
    weights: LayerWeights
    hidden_size: int
    num_layers: int
    dropout: float
    bidirectional: bool

    def run(self, x: Value, lengths: Any, initial: Sequence[Any]) -> tuple[Value, State]:
        xs, lengths = _time_first(x), _checked_lengths(lengths, x)
        directions = (False, True) if self.bidirectional else (False,)
        count = as_count(self.num_layers, "num_layers") * len(directions)
        shape = count, x.shape[0], as_count(self.hidden_size, "hidden_size")
        if self.num_layers > 1:
            layers.check_probability(self.dropout, "dropout")
        firsts = [
            broadcast_to(as_value(0 if s is None else s, x, xs.dtype), shape) for s in initial
        ]
        lasts: list[State] = []
        for layer in range(self.num_layers):
            inputs, outputs = layers.dropout(xs, self.dropout) if layer else xs, []
            for reverse in directions:
                step = self._step(inputs, f"l{layer}{'_reverse' * reverse}")
                first = [each[len(lasts)] for each in firsts]
                output, last = over_time(step, first, inputs, lengths, reverse)
                outputs.append(output)
                lasts.append(last)
            xs = concat(outputs, -1)
        return swapaxes(xs, 0, 1), [stack(each) for each in zip(*lasts, strict=True)]

    def _step(self, xs: Value, suffix: str) -> Callable[[State, Value], State]:
        of_x, of_h, *biases = self.weights(xs, suffix)

        def step(state: State, x: Value) -> State:
            projections = x @ of_x, state[0] @ of_h
            shifted = [y + b for y, b in zip(projections, biases, strict=False)]
            return self.cell(state, *(shifted or projections))

        return step


def over_time(
    step: Callable[[State, Value], State],
    first: State,
    xs: Value,
    lengths: Value | None,
    reverse: bool,
) -> tuple[Value, State]:
    """Scan `step` over time-major `xs`, masked by `lengths`. Return the outputs and last state."""

    def masked(state: State, now: tuple[Value, Value | None]) -> tuple[State, Value]:
        x, is_live = now
        new = step(state, x)
        if is_live is None:
            return new, new[0]
        kept = [where(is_live, a, b) for a, b in zip(new, state, strict=True)]
        return kept, where(is_live, new[0], 0)

    is_live = None
    if lengths is not None:
        is_live = xs.graph.arange(xs.shape[0])[:, None, None] < lengths[:, None]
        xs = where(is_live, xs, 0)  # padding that is not finite would spoil the gradients
    last, outputs = scan(masked, first, (xs, is_live), reverse=reverse)
    return outputs, last


def _time_first(x: Value) -> Value:
    if x.ndim != 3:
        raise Error("the input must be (batch, time, features)")
    return swapaxes(x.astype(dtypes.floating(x.dtype)), 0, 1)


def _checked_lengths(lengths: Any, x: Value) -> Value | None:
    if lengths is None:
        return None
    lengths = as_value(lengths, x)
    if lengths.ndim != 1 or lengths.dtype not in dtypes.INTEGERS:
        raise Error(f"the lengths must be a whole number for each sequence, not {lengths.type}")
    return checked_index(lengths, x.shape[1] + 1, wraps=False)
