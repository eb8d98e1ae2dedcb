"""Enqueueing a loop that is replayed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from graphc.runtime.context import Batch, Buffer, Context, Launcher
from graphc.schedule.plan import POSITION_BYTES, Kernel, Repeat, Round, Span


class Replayer:
    """`batches` are the runs of kernels in it. `take` is given their launchers, in that order."""

    def __init__(self, repeat: Repeat, context: Context) -> None:
        self._repeat, self._context = repeat, context
        self._runs = [list(self._runs_of(each)) for each in repeat.rounds]
        self._launchers: list[list[Launcher]] = []

    @property
    def batches(self) -> list[Batch]:
        runs = itertools.chain.from_iterable(self._runs)
        return [x for run in runs for x in (run.batches if isinstance(run, Replayer) else [run])]

    def take(self, launchers: Iterator[Launcher]) -> Launcher:
        self._launchers = [
            [run.take(launchers) if isinstance(run, Replayer) else next(launchers) for run in runs]
            for runs in self._runs
        ]
        return self._launch

    def _runs_of(self, round_: Round) -> Iterator[Batch | Replayer]:
        for is_kernel, steps in itertools.groupby(round_.steps, lambda x: isinstance(x, Kernel)):
            if is_kernel:
                yield dict(enumerate(steps))
            else:
                yield from (Replayer(x, self._context) for x in steps if isinstance(x, Repeat))

    def _launch(self, stream: int, regions: Sequence[Buffer]) -> None:
        def bytes_of(span: Span) -> Buffer:
            return regions[span.region].view(span.offset, span.nbytes)

        repeat, copy = self._repeat, self._context.copy
        for to, source in repeat.copies:
            copy(bytes_of(to), bytes_of(source), stream)
        window, positions, start = bytes_of(repeat.window), bytes_of(repeat.positions), 0
        for round_, launchers in zip(repeat.rounds, self._launchers, strict=True):
            nbytes = POSITION_BYTES * round_.length
            for _ in range(round_.times):
                copy(window.view(0, nbytes), positions.view(start, nbytes), stream)
                start += nbytes
                for launch in launchers:
                    launch(stream, regions)
