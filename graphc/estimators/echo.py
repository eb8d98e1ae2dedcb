"""Echo state networks: a fixed reservoir, and a linear readout."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.estimators.batches import batches, checked_count, in_batches
from graphc.estimators.ridge import Ridge
from graphc.ir.arguments import typed
from graphc.ir.host import as_numbers
from graphc.ir.site import user_line
from graphc.model.compiling import compile
from graphc.model.graph import Graph
from graphc.nn.recurrent import reservoir
from graphc.ops.elementwise import maximum
from graphc.ops.passing import where


class EchoStateNetwork:
    """An echo state network: a fixed reservoir, whose state a ridge regression reads out.

    Sequences are (count, time, inputs). The first `washout` steps of one, and those past its
    length, are not fitted or averaged. `options` go to `nn.reservoir`.
    """

    def __init__(
        self,
        inputs: int,
        units: int,
        outputs: int,
        *,
        ridge: float = 1e-6,
        washout: int = 0,
        seed: int = 0,
        on: Any = None,
        **options: Any,
    ) -> None:
        inputs, outputs = checked_count(inputs, "inputs", 0), checked_count(outputs, "outputs", 0)
        g = self.graph = Graph(seed)
        x = g.input("sequences", ("batch", "time", inputs))
        targets = g.input("targets", ("batch", "time", outputs), "float64")
        lengths = g.input("lengths", ("batch",), "int32")
        states, _ = reservoir(x, units, lengths=lengths, name="reservoir", **options)
        times = g.arange(x.shape[1])
        counts = (times >= checked_count(washout, "washout", 0)) & (times < lengths[:, None])
        self.readout = Ridge(states, targets, ridge=ridge, mask=counts, on=on, name="readout")

        counted = where(counts[..., None], self.readout.prediction, 0)
        mean = counted.sum(1) / maximum(counts.sum(1, keepdims=True), 1)
        self._states, self._steps, self._means = (
            compile(value, on=on) for value in (states, self.readout.prediction, mean)
        )

    def fit(self, sequences: Any, targets: Any, lengths: Any = None, *, batch: int = 256) -> None:
        """Fit the readout. `targets` has a row for each step, or one for each sequence."""
        arrays, targets = self._arrays(sequences, lengths), as_numbers(targets)
        if targets.ndim == 2:
            shape = len(targets), arrays["sequences"].shape[1], targets.shape[1]
            targets = np.broadcast_to(targets[:, None], shape)
        self.readout.reset()
        for each in batches({**arrays, "targets": targets}, batch):
            self.readout.accumulate(each)
        self.readout.solve()

    @typed
    def predict(
        self, sequences: Any, lengths: Any = None, *, average: bool = False, batch: int = 256
    ) -> np.ndarray:
        """Return the readout at each step, or its `average` over each sequence."""
        program = self._means if average else self._steps
        return in_batches(program, self._arrays(sequences, lengths), batch)

    def states(self, sequences: Any, lengths: Any = None, *, batch: int = 256) -> np.ndarray:
        """Return the reservoir's state at each step, as (count, time, units)."""
        return in_batches(self._states, self._arrays(sequences, lengths), batch)

    def _arrays(self, sequences: Any, lengths: Any) -> dict[str, np.ndarray]:
        if (sequences := as_numbers(sequences)).ndim != 3:
            raise Error(
                f"{user_line()}: sequences are (count, time, inputs), not {sequences.shape}"
            )
        whole = np.full(len(sequences), sequences.shape[1])
        return {"sequences": sequences, "lengths": whole if lengths is None else lengths}
