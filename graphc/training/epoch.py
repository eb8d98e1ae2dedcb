"""One pass over a data set, many steps to a call."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from graphc.model.program import Program
from graphc.runtime.array import Array
from graphc.training.dataset import Dataset

_BYTES_A_CALL = 256 << 20  # of data
_SECONDS_A_CALL = 0.25  # as predicted, so that progress shows
_CALLS_IN_FLIGHT = 2  # reading losses waits for their call, so they are read this far behind


def run_epoch(
    step: Program,
    data: Dataset,
    batch: int,
    order: np.ndarray,
    advance: Callable[[int], object] = lambda steps: None,
) -> float:
    """The mean of the step's output over the rows. `advance` is told of the steps that are done."""
    pending: deque[tuple[int, Array]] = deque()
    total = 0.0

    def collect() -> float:
        rows, losses = pending.popleft()
        advance(losses.size)
        return rows * float(losses.numpy().sum(dtype=np.float64))

    for rows, is_stacked, inputs in data.runs(batch, _steps_a_call(step, data, batch), order):
        pending.append((rows, step.loop(inputs) if is_stacked else step(inputs)))
        total += collect() if len(pending) > _CALLS_IN_FLIGHT else 0
    while pending:
        total += collect()
    return total / data.rows


def _steps_a_call(step: Program, data: Dataset, batch: int) -> int:
    shapes = {name: (min(batch, data.rows), *x.shape[1:]) for name, x in data.columns.items()}
    shapes |= {name: x.shape for name, x in data.fixed.items()}
    seconds = step.plan(**step.sizes_of(shapes)).predicted_seconds
    nbytes = data.nbytes // data.rows * batch
    return max(int(min(_SECONDS_A_CALL / max(seconds, 1e-6), _BYTES_A_CALL / max(nbytes, 1))), 1)
