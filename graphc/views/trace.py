"""A measured call in the Trace Event Format: a process for each context, a thread for a stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from graphc.loops.op import Loop
from graphc.runtime.timing import Interval
from graphc.schedule.plan import Kernel, Plan, Repeat, Step, Transfer
from graphc.schedule.streams import MAIN_STREAM, TRANSFER_STREAM, Lane
from graphc.views import work
from graphc.views.wording import sites_of

_STREAM_NAMES = {MAIN_STREAM: "main", TRANSFER_STREAM: "transfers"}


def trace_events(plan: Plan, timeline: Mapping[Step, Interval]) -> Iterator[dict[str, Any]]:
    for lane in sorted({step.lane for step in timeline}):
        names = {
            "process_name": plan.targets[lane.context].name,
            "thread_name": _STREAM_NAMES.get(lane.stream, f"stream {lane.stream}"),
        }
        for kind, name in names.items():
            yield {"ph": "M", "name": kind, "args": {"name": name}, **_track(lane)}

    def at_start(step: Step) -> dict[str, Any]:
        return {"ts": timeline[step].start * 1e6, **_track(step.lane)}

    for number, step in enumerate(plan.steps):
        if step not in timeline:
            continue
        name, details = _described(step)
        length = {"dur": timeline[step].seconds * 1e6, "args": {"step": number, **details}}
        yield {"ph": "X", "name": name, **at_start(step), **length}
        for earlier in (x for x in step.waits if plan.steps[x] in timeline):
            arrow = {"name": "wait", "cat": "wait", "id": earlier * len(plan.steps) + number}
            yield {"ph": "s", **arrow, **at_start(plan.steps[earlier])}
            yield {"ph": "f", "bp": "e", **arrow, **at_start(step)}


def _track(lane: Lane) -> dict[str, int]:
    """Perfetto takes thread 0 for the idle one, and a thread's number for unique."""
    return {"pid": lane.context + 1, "tid": 1000 * (lane.context + 1) + lane.stream}


def _described(step: Step) -> tuple[str, dict[str, Any]]:
    if isinstance(step, Transfer):
        return f"transfer {step.label}", {"from": step.source, "bytes": step.reads[0].nbytes}
    if isinstance(step, Repeat):
        assert isinstance(step.fusion.anchor, Loop)
        name, fusions, amounts = str(step.fusion.anchor.strategy), [step.fusion], {}
    else:
        assert isinstance(step, Kernel)
        name, fusions = step.name, [body.fusion for body in step.bodies]
        amounts = {"bytes": work.bytes_moved(step), "flops": work.flops(step).total()}
    nodes = dict.fromkeys(str(site) for fusion in fusions for site in sites_of(fusion))
    return name, {"nodes": list(nodes), **amounts}
