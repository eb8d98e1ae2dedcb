"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, as scans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.errors import Error
from graphc.frontends.torch.table import translates
from graphc.nn.recurrent import Cell, RecurrentLayers, elman_cell, gru_cell, lstm_cell
from graphc.ops.core import Value
from graphc.ops.elementwise import relu, tanh
from graphc.ops.movement import swapaxes


def _recurrence(name: str, cell: Cell) -> None:
    @translates(f"{name}.input")
    def translation(
        x: Value,
        first: Value | Sequence[Value],
        params: Sequence[Value],
        has_biases: bool,
        layers: int,
        dropout: float,
        is_training: bool,
        is_bidirectional: bool,
        is_batch_first: bool,
    ) -> list[Value]:
        count, remaining = 2 + 2 * has_biases, iter(params)
        if len(params) != count * layers * (1 + is_bidirectional):
            raise Error("graphc has no LSTM with projections")

        def weights(*_: Any) -> list[Value]:
            return [next(remaining).T for _ in range(count)]

        states = [first] if isinstance(first, Value) else first
        options = int(states[0].shape[-1]), layers, dropout * is_training, is_bidirectional
        x = x if is_batch_first else swapaxes(x, 0, 1)
        outputs, lasts = RecurrentLayers(cell, weights, *options).run(x, None, states)
        return [outputs if is_batch_first else swapaxes(outputs, 0, 1), *lasts]


_recurrence("lstm", lstm_cell)
_recurrence("gru", gru_cell)
_recurrence("rnn_tanh", elman_cell(tanh))
_recurrence("rnn_relu", elman_cell(relu))
