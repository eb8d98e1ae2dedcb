"""Enqueueing a plan's steps on their contexts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from graphc.runtime.context import Batch, Buffer, Context, Event, Launcher
from graphc.runtime.ranks.links import Link
from graphc.runtime.repeat import Replayer
from graphc.schedule.plan import Exchange, Kernel, Plan, Repeat, Span, Step, Transfer
from graphc.schedule.streams import Lane


@dataclass(frozen=True)
class _Entry:
    """One turn of a stream: it waits, then launches or copies, then perhaps records an event."""

    context: Context
    stream: int
    waits: tuple[int, ...]
    launcher: Launcher | None
    transfer: tuple[Span, Span] | None  # to and from
    event: int | None  # the number of the step that it stands for


class Executable:
    """A plan that is compiled and loaded. One rank's part of a plan needs a link to the others."""

    def __init__(self, plan: Plan, contexts: Sequence[Context], link: Link | None = None) -> None:
        steps, self._link = dict(enumerate(plan.steps)), link
        # The last step on a context closes the call there.
        self._ends = {step.lane.context: number for number, step in steps.items()}
        awaited = {number for step in plan.steps for number in step.waits}
        is_whole = all(contexts[each].takes_whole_plans for each in self._ends)
        is_whole &= not any(isinstance(step, Repeat | Exchange) for step in plan.steps)
        self.is_one_launch = is_whole and len(self._ends) == 1
        batches = [steps] if self.is_one_launch else _batches(steps, awaited)
        launchers = _load(batches, contexts)
        if link is not None:
            exchanges = ((n, step) for n, step in steps.items() if isinstance(step, Exchange))
            launchers |= {n: functools.partial(link.launch, step) for n, step in exchanges}
        awaited.update(self._ends.values())
        self._entries = []
        for batch in batches:
            first, last = min(batch), max(batch)
            step = batch[first]
            self._entries.append(
                _Entry(
                    contexts[step.lane.context],
                    step.lane.stream,
                    step.waits,
                    launchers.get(first),
                    (step.writes[0], step.reads[0]) if isinstance(step, Transfer) else None,
                    last if last in awaited else None,
                )
            )

    def run(self, regions: Sequence[Buffer]) -> dict[int, Event]:
        """Enqueue one call. Returns the event that ends it on each context."""
        events: dict[int, Event] = {}
        for entry in self._entries:
            context, stream = entry.context, entry.stream
            for number in entry.waits:
                context.wait_for(events[number], stream)
            if entry.launcher is not None:
                entry.launcher(stream, regions)
            elif entry.transfer is not None:
                to, source = (regions[n].view(offset, size) for n, offset, size in entry.transfer)
                context.copy(to, source, stream)
            if entry.event is not None:
                events[entry.event] = context.record(stream)
        if self._link is not None:
            self._link.see_through(events[self._ends[0]])
        return {context: events[number] for context, number in self._ends.items()}


def _batches(steps: Batch, awaited: set[int]) -> Sequence[Batch]:
    """Runs of kernels on one stream, with no event between them. Other steps stand alone."""
    batches: list[dict[int, Step]] = []
    unfinished: dict[Lane, dict[int, Step]] = {}
    for number, step in steps.items():
        batch = unfinished.pop(step.lane, None)
        if batch is None or step.waits or not isinstance(step, Kernel):
            batches.append(batch := {})
        batch[number] = step
        if isinstance(step, Kernel) and number not in awaited:
            unfinished[step.lane] = batch
    return batches


def _load(batches: Sequence[Batch], contexts: Sequence[Context]) -> dict[int, Launcher]:
    """A launcher for each batch that has kernels, by the number of its first step."""
    launchers: dict[int, Launcher] = {}
    for number, context in enumerate(contexts):
        own = [batch for batch in batches if batch[min(batch)].lane.context == number]
        plain = [batch for batch in own if any(isinstance(x, Kernel) for x in batch.values())]
        steps = (each for batch in own for each in batch.items())
        loops = {n: Replayer(step, context) for n, step in steps if isinstance(step, Repeat)}
        if everything := [*plain, *(batch for loop in loops.values() for batch in loop.batches)]:
            loaded = iter(context.load(everything))
            launchers |= {min(batch): next(loaded) for batch in plain}
            launchers |= {first: loop.take(loaded) for first, loop in loops.items()}
    return launchers
