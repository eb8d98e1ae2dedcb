"""Measuring a plan: a whole call as it always runs, and then each step between two stamps."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphc.runtime.clocks import Clock, WaitingClock, WorkerClock
from graphc.runtime.context import Batch, Buffer, Context, Event, Launcher
from graphc.runtime.cpu import CpuContext
from graphc.runtime.cuda.clock import CudaClock
from graphc.runtime.cuda.context import CudaContext
from graphc.runtime.executor import Executable
from graphc.runtime.repeat import Replayer
from graphc.schedule.plan import Boundary, Kernel, Plan, Repeat, Round, Step, Transfer
from graphc.schedule.streams import MAIN_STREAM, STREAM_COUNT

_STEPS_AT_ONCE = 48  # with their stamps and waits, they fit in a queue that is being held
_MOST_ROUNDS = 7
_ENOUGH_SECONDS = 1.0
_TICK = 1e-9  # for a step that ends before its clock has moved


class Interval(NamedTuple):
    start: float
    seconds: float


@dataclass(frozen=True)
class Timing:
    """`seconds` are medians, of each step with its context to itself. The `timeline` is one round
    on the plan's own streams, where a kernel may wait for the multiprocessors that another holds.
    """

    call_seconds: float
    seconds: dict[Step, float]  # also of the steps in each replayed loop's first turn
    timeline: dict[Step, Interval]


_Round = tuple[float, dict[Step, float]]  # the seconds of a call, and of each step


def time_plan(plan: Plan, contexts: Sequence[Context], regions: Sequence[Buffer]) -> Timing:
    """It runs the plan several times, so `regions` must be the caller's own to spoil."""
    with ExitStack() as stack:
        clocks = [stack.enter_context(_clock_for(context)) for context in contexts]
        timer = _Timer(plan, contexts, clocks, regions)
        timer.round()  # which touches the memory and uploads the graphs
        rounds, end = list[_Round](), time.perf_counter() + _ENOUGH_SECONDS
        while not rounds or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < end):
            rounds.append(timer.round())
        timeline = timer.timeline()
    calls, steps = zip(*rounds, strict=True)
    seconds = {step: statistics.median(each[step] for each in steps) for step in steps[0]}
    return Timing(statistics.median(calls), seconds, timeline)


def _clock_for(context: Context) -> Clock:
    if isinstance(context, CudaContext):
        return CudaClock(context)
    return WorkerClock(context) if isinstance(context, CpuContext) else WaitingClock(context)


class _Timer:
    def __init__(
        self,
        plan: Plan,
        contexts: Sequence[Context],
        clocks: Sequence[Clock],
        regions: Sequence[Buffer],
    ) -> None:
        self._contexts, self._clocks, self._regions = contexts, clocks, regions
        self._numbers = {step: number for number, step in enumerate(plan.steps)}
        self._whole = Executable(plan, contexts)
        self._steps = list(_with_samples(plan.steps))
        self._launchers: dict[Step, Launcher] = {}
        for number, context in enumerate(contexts):
            own = [step for step in self._steps if step.lane.context == number]
            self._launchers |= _load(own, context)

    def round(self) -> _Round:
        with self._held():
            starts = [clock.stamp(MAIN_STREAM) for clock in self._clocks]
            self._whole.run(self._regions)
            ends = [clock.stamp(MAIN_STREAM) for clock in self._clocks]
        call_seconds = max(end() for end in ends) - min(start() for start in starts)
        alone = (self._time(steps, overlaps=False) for _, steps in self._stretches())
        return call_seconds, {step: x.seconds for each in alone for step, x in each.items()}

    def timeline(self) -> dict[Step, Interval]:
        timeline, now = dict[Step, Interval](), 0.0
        for is_planned, steps in self._stretches():
            intervals = self._time(steps, overlaps=True)
            if is_planned and intervals:  # the pauses between stretches are cut out
                shift = now - min(start for start, _ in intervals.values())
                timeline |= {x: Interval(a + shift, b) for x, (a, b) in intervals.items()}
                now = shift + max(map(sum, intervals.values()))
        return timeline

    def _stretches(self) -> Iterator[tuple[bool, list[Step]]]:
        for is_planned, steps in itertools.groupby(self._steps, self._numbers.__contains__):
            while stretch := list(itertools.islice(steps, _STEPS_AT_ONCE)):
                yield is_planned, stretch

    def _time(self, steps: Sequence[Step], overlaps: bool) -> dict[Step, Interval]:
        awaited, events, stamps = {x for step in steps for x in step.waits}, dict[int, Event](), {}
        with self._held():
            for step in steps:
                context, clock = self._contexts[step.lane.context], self._clocks[step.lane.context]
                stream = step.lane.stream if overlaps else MAIN_STREAM
                for number in events.keys() & step.waits:  # earlier stretches have finished
                    context.wait_for(events[number], stream)
                if not isinstance(step, Boundary):
                    start = clock.stamp(stream)
                    self._launchers[step](stream, self._regions)
                    stamps[step] = start, clock.stamp(stream)
                if self._numbers.get(step) in awaited:
                    events[self._numbers[step]] = context.record(stream)
        times = ((step, start(), end()) for step, (start, end) in stamps.items())
        return {step: Interval(start, max(end - start, _TICK)) for step, start, end in times}

    @contextmanager
    def _held(self) -> Iterator[None]:
        """The block's work starts together, and is finished afterwards."""
        try:
            with ExitStack() as stack:
                for clock in self._clocks:
                    stack.enter_context(clock.holding())
                yield
        finally:
            for context, stream in itertools.product(self._contexts, range(STREAM_COUNT)):
                context.record(stream).wait()


def _with_samples(steps: Sequence[Step]) -> Iterator[Step]:
    """Before each replayed loop comes its first turn, step by step. The loop then starts afresh."""
    for step in steps:
        if isinstance(step, Repeat):
            yield replace(step, waits=(), rounds=(Round(1, 1, ()),))  # sets carries and position
            yield from _with_samples(step.turn)
        yield step


def _load(steps: Sequence[Step], context: Context) -> dict[Step, Launcher]:
    """A launcher for each step alone."""
    kernels = [step for step in steps if isinstance(step, Kernel)]
    loops = {step: Replayer(step, context) for step in steps if isinstance(step, Repeat)}
    batches: list[Batch] = [{0: replace(kernel, waits=())} for kernel in kernels]
    batches += [batch for loop in loops.values() for batch in loop.batches]
    loaded = iter(context.load(batches) if batches else ())
    launchers: dict[Step, Launcher] = {kernel: next(loaded) for kernel in kernels}
    launchers |= {step: loop.take(loaded) for step, loop in loops.items()}
    transfers = (step for step in steps if isinstance(step, Transfer))
    return launchers | {step: functools.partial(_copy, step, context) for step in transfers}


def _copy(step: Transfer, context: Context, stream: int, regions: Sequence[Buffer]) -> None:
    to, source = (regions[n].view(offset, size) for n, offset, size in step.writes + step.reads)
    context.copy(to, source, stream)
