"""RNN, GRU and LSTM. Each is a cell, which runs in the scan of our own recurrent layers."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphc.frontends.onnx.ops import arithmetic
from graphc.frontends.onnx.table import choice, translates
from graphc.nn import elu, recurrent, softplus
from graphc.nn.recurrent import State
from graphc.ops import elementwise
from graphc.ops.core import Value
from graphc.ops.indexing import checked_index
from graphc.ops.movement import moveaxis, swapaxes
from graphc.ops.passing import where
from graphc.ops.slicing import split, stack

_Activation = Callable[[Value], Value]


def _affine(x: Value, alpha: float = 1.0, beta: float = 0.0) -> Any:
    return alpha * x + beta


def _scaled_tanh(x: Value, alpha: float = 1.0, beta: float = 1.0) -> Any:
    return alpha * elementwise.tanh(beta * x)


def _thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "affine": _affine,
    "elu": elu,
    "hardsigmoid": arithmetic.hard_sigmoid,
    "leakyrelu": arithmetic.leaky_relu,
    "relu": elementwise.relu,
    "scaledtanh": _scaled_tanh,
    "sigmoid": elementwise.sigmoid,
    "softplus": softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "tanh": elementwise.tanh,
    "thresholdedrelu": _thresholded_relu,
}


@dataclass(frozen=True)
class _Direction:
    """The weights and settings of one direction of an RNN. Gates lie along the last axis."""

    number: int
    weight: Value  # of the hidden state
    bias: Any
    activations: Sequence[_Activation]
    clip: float | None

    def gate(self, activation: int, x: Value) -> Value:
        held = x if self.clip is None else elementwise.clip(x, -self.clip, self.clip)
        return self.activations[activation](held)


@translates("RNN")
def rnn(*inputs: Any, **options: Any) -> tuple[Value, ...]:
    def cell(own: _Direction, state: State, from_x: Value) -> State:
        return [own.gate(0, from_x + (state[0] @ own.weight + own.bias))]

    return _run(cell, ["Tanh"], 1, *inputs, **options)


@translates("GRU")
def gru(*inputs: Any, linear_before_reset: int = 0, **options: Any) -> tuple[Value, ...]:
    def cell(own: _Direction, state: State, from_x: Value) -> State:
        (h,), (xz, xr, xn) = state, split(from_x, 3, -1)
        hz, hr, hn = split(h @ own.weight + own.bias, 3, -1)
        update, reset = own.gate(0, xz + hz), own.gate(0, xr + hr)
        if linear_before_reset:
            recalled = reset * hn
        else:
            recalled = (reset * h) @ split(own.weight, 3, -1)[2] + split(own.bias, 3)[2]
        return [(1 - update) * own.gate(1, xn + recalled) + update * h]

    return _run(cell, ["Sigmoid", "Tanh"], 1, *inputs, **options)


@translates("LSTM")
def lstm(*inputs: Any, input_forget: int = 0, **options: Any) -> tuple[Value, ...]:
    peepholes = inputs[7] if len(inputs) > 7 else None

    def cell(own: _Direction, state: State, from_x: Value) -> State:
        def peeping(gate: int, c: Value) -> Value:
            if peepholes is None:
                return own.gate(0, gates[gate])
            return own.gate(0, gates[gate] + split(peepholes[own.number], 3)[gate] * c)

        h, c = state
        gates = split(from_x + (h @ own.weight + own.bias), 4, -1)  # in, out, forget, new
        i = peeping(0, c)
        c = (1 - i if input_forget else peeping(2, c)) * c + i * own.gate(1, gates[3])
        return [peeping(1, c) * own.activations[2](c), c]

    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], 2, *inputs[:7], **options)


def _run(
    cell: Callable[[_Direction, State, Value], State],
    usual: list[str],
    states: int,
    x: Value,
    input_weight: Value,
    hidden_weight: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    *initial: Value | None,
    activations: list[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    def time_first(each: Value) -> Value:
        return swapaxes(each, 0, 1) if layout else each

    choices = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reverses, xs = choice("direction", direction, choices), time_first(x)
    settings = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(name, settings) for name in activations or usual * len(reverses)]
    zeros = x.graph.zeros((len(reverses), xs.shape[1], hidden_weight.shape[2]), x.dtype)
    firsts = [
        zeros if each is None else time_first(each) for each in (*initial, None, None)[:states]
    ]
    if bias is None:
        bias = x.graph.zeros((len(reverses), 2 * hidden_weight.shape[1]), x.dtype)
    if lengths is not None:
        lengths = checked_index(lengths, xs.shape[0] + 1, wraps=False)

    def one_direction(number: int, reverse: bool) -> list[Value]:
        input_bias, hidden_bias = split(bias[number], 2)
        weight, own_functions = input_weight[number].T, functions[number * len(usual) :]
        own = _Direction(number, hidden_weight[number].T, hidden_bias, own_functions, clip)

        def step(state: State, now: Value) -> State:
            return cell(own, state, now @ weight + input_bias)

        first = [each[number] for each in firsts]
        outputs, last = recurrent.over_time(step, first, xs, lengths, reverse)
        return [outputs, *last]

    outputs, *lasts = zip(*map(one_direction, range(len(reverses)), reverses), strict=True)
    y = stack(outputs, 1)
    return moveaxis(y, 2, 0) if layout else y, *(time_first(stack(each)) for each in lasts)


def _activation(name: str, settings: dict[str, Iterator[float]]) -> _Activation:
    """Return the named activation. Any alpha or beta that it has is the next in `settings`."""
    function = choice("activation", name.lower(), _ACTIVATIONS)
    own = inspect.signature(function).parameters
    taken = {key: x for key in own if key in settings for x in itertools.islice(settings[key], 1)}
    return functools.partial(function, **taken)
