"""A measured call in the Trace Event Format: a process for each context, a thread for a stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from graphc.artifact import MAIN_STREAM, TRANSFER_STREAM, Launch, Queue, Replay, Step, Transfer
from graphc.runtime.timing import Interval
from graphc.schedule.plan import Plan
from graphc.schedule.tasks import strategy_of
from graphc.views import work
from graphc.views.wording import sites_of

_STREAM_NAMES = {MAIN_STREAM: "main", TRANSFER_STREAM: "transfers"}


def trace_events(plan: Plan, timeline: Mapping[Step, Interval]) -> Iterator[dict[str, Any]]:
    for queue in sorted({step.queue for step in timeline}):
        names = {
            "process_name": plan.targets[queue.context].name,
            "thread_name": _STREAM_NAMES.get(queue.stream, f"stream {queue.stream}"),
        }
        for kind, name in names.items():
            yield {"ph": "M", "name": kind, "args": {"name": name}, **_track(queue)}

    def at_start(step: Step) -> dict[str, Any]:
        return {"ts": timeline[step].start * 1e6, **_track(step.queue)}

    for number, step in enumerate(plan.steps):
        if step not in timeline:
            continue
        name, details = _described(plan, step)
        length = {"dur": timeline[step].seconds * 1e6, "args": {"step": number, **details}}
        yield {"ph": "X", "name": name, **at_start(step), **length}
        for earlier in (x for x in step.waits if plan.steps[x] in timeline):
            arrow = {"name": "wait", "cat": "wait", "id": earlier * len(plan.steps) + number}
            yield {"ph": "s", **arrow, **at_start(plan.steps[earlier])}
            yield {"ph": "f", "bp": "e", **arrow, **at_start(step)}


def _track(queue: Queue) -> dict[str, int]:
    """Return a queue's ids. Perfetto needs threads' to be unique, and takes 0 for the idle one."""
    return {"pid": queue.context + 1, "tid": 1000 * (queue.context + 1) + queue.stream}


def _described(plan: Plan, step: Step) -> tuple[str, dict[str, Any]]:
    """Return the name of a step's slice, and the details that a click on it shows."""
    if isinstance(step, Transfer):
        source = plan.contexts[plan.source_of(step)].name
        return f"transfer {step.label}", {"from": source, "bytes": step.reads[0].nbytes}
    assert isinstance(step, Launch | Replay)
    fusions = plan.origins.fusions_of(step)
    nodes = list(dict.fromkeys(str(site) for fusion in fusions for site in sites_of(fusion)))
    if isinstance(step, Replay):
        return str(strategy_of(fusions[0])), {"nodes": nodes}
    kernel = plan.origins.kernels[step.number]
    amounts = {"bytes": work.bytes_moved(kernel), "flops": work.flops(kernel).total()}
    return step.function, {"nodes": nodes, **amounts}
