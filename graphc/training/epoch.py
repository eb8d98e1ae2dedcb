"""One pass over a data set, many steps to a call."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from graphc.model.program import Program
from graphc.passes.specialize import Repetition
from graphc.runtime.array import Array
from graphc.training.data.dataset import Dataset, Feed
from graphc.training.data.streaming import streamed

_BYTES_A_CALL = 128 << 20  # of data: the pinned buffers hold two calls' worth
_SECONDS_A_CALL = 0.25  # as predicted, so that progress shows
_CALLS_IN_FLIGHT = 2  # reading losses waits for their call, so they are read this far behind


def run_epoch(step: Program, data: Dataset, batch: int) -> float:
    """Run `step` on every batch, and return the mean of its output over the rows."""
    calls = ((feed.rows, launch(step, feed)) for feed in feeds_for(step, data, batch))
    return sum(rows * float(losses.sum()) for rows, losses in collected(calls)) / data.rows


def feeds_for(
    step: Program, data: Dataset, batch: int, first: int = 0, share: tuple[int, int] = (0, 1)
) -> Iterator[Feed]:
    """Yield the inputs of an epoch's calls, from its `first` step on, prefetched if that helps."""
    most = _steps_a_call(step, data, batch) if data.rows >= batch and not data.is_ragged else 0
    step.cover(data.varying_sizes(batch), (length := data.stack_length(batch, most)) or None)
    if length:  # so that it compiles beside the shuffler
        step.plan_ahead(_sizes(step, data, batch), Repetition(length, frozenset(data.columns)))
    feeds = data.feeds(batch, most, first, share)
    context, *others = step.contexts
    is_streamed = data.shuffler is None and context.runs_cuda and not others
    return streamed(feeds, context) if is_streamed else feeds


def single_feeds(
    program: Program, data: Dataset, batch: int, first: int = 0, share: tuple[int, int] = (0, 1)
) -> Iterator[Feed]:
    """Yield the batches one by one, for a `program` that is made to take them all on one plan."""
    program.cover(data.varying_sizes(batch))
    return data.feeds(batch, 0, first, share)


def plan_single_feeds(program: Program, data: Dataset, batch: int) -> None:
    """Let the kernels that `single_feeds` will need compile meanwhile."""
    if not data.is_ragged:
        program.cover(data.varying_sizes(batch))
        program.plan_ahead(_sizes(program, data, min(batch, data.rows)))


def launch(program: Program, feed: Feed) -> Any:
    call: Callable[..., Any] = program.loop if feed.is_stacked else program
    return call(feed.inputs)


def collected(calls: Iterable[tuple[int, Array]]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each call's batch size and step losses, while a few later calls stay in flight."""
    pending: deque[tuple[int, Array]] = deque()

    def oldest() -> tuple[int, np.ndarray]:
        rows, losses = pending.popleft()
        return rows, losses.numpy().astype(np.float64).ravel()

    for call in calls:
        pending.append(call)
        if len(pending) > _CALLS_IN_FLIGHT:
            yield oldest()
    while pending:
        yield oldest()


def _sizes(program: Program, data: Dataset, batch: int) -> dict[str, int]:
    shapes = {name: (batch, *x.shape[1:]) for name, x in data.columns.items()}
    return program.sizes_of(shapes | {name: x.shape for name, x in data.fixed.items()})


def _steps_a_call(step: Program, data: Dataset, batch: int) -> int:
    seconds = step.predicted_seconds(_sizes(step, data, batch))
    nbytes = data.row_bytes * batch
    return max(int(min(_SECONDS_A_CALL / max(seconds, 1e-6), _BYTES_A_CALL / max(nbytes, 1))), 1)
