"""A profile: where a call's time goes."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from graphc.artifact import Launch, Replay, Step, Transfer
from graphc.files import replacing
from graphc.runtime.timing import Timing
from graphc.schedule.plan import Plan
from graphc.views import work
from graphc.views.ceilings import Ceilings
from graphc.views.trace import trace_events
from graphc.views.wording import listed, printable, short_places, sites_of

_MOST_ROWS = 25
_HEADINGS = "share", "time", "runs", "bandwidth", "arithmetic", "of ceiling", "context", "kernel"


@dataclass(frozen=True)
class ProfileRow:
    """All the runs of one kernel on one context, in one call. A transfer counts as a kernel."""

    name: str
    context: str
    nodes: list[str]
    lines: list[str]
    runs: int
    seconds: float
    share: float
    bytes: int
    flops: int
    bound_by: str | None  # "bandwidth" or "arithmetic", whichever the card needs longer for
    of_ceiling: float | None  # that time, as a share of `seconds`


class Profile:
    """A measured call: its `seconds`, and a row for each of its `kernels`, slowest first."""

    def __init__(self, plan: Plan, timing: Timing, ceilings: Sequence[Ceilings | None]) -> None:
        self._plan, self._timing = plan, timing
        alike: dict[Hashable, dict[Launch | Transfer, int]] = defaultdict(dict)
        for step, runs in _counted(plan.steps):
            kind = step.function if isinstance(step, Launch) else plan.source_of(step)
            alike[step.queue.context, kind][step] = runs
        total = sum(timing.seconds[step] * runs for step, runs in _counted(plan.steps))
        rows = (_row(plan, steps, timing, total, ceilings) for steps in alike.values())
        self.seconds = timing.call_seconds
        self.kernels = sorted(rows, key=lambda row: -row.seconds)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every context's streams as JSON, for ui.perfetto.dev."""
        events = list(trace_events(self._plan, self._timing.timeline))
        with replacing(path) as scratch:
            scratch.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))

    def __repr__(self) -> str:
        contexts = ", ".join(target.name for target in self._plan.targets)
        shown, rest = self.kernels[:_MOST_ROWS], self.kernels[_MOST_ROWS:]
        lines = [
            f"A call takes {_duration(self.seconds)} on {contexts}. Timed one by one, its kernels"
            f" take {_duration(sum(row.seconds for row in self.kernels))}.",
            "",
            *_table(shown, names_contexts=len(self._plan.targets) > 1),
        ]
        if rest:
            lines.append(f"{len(rest)} more take {sum(row.share for row in rest):.1%}")
        return "\n".join(map(printable, lines))


def _counted(steps: Iterable[Step], runs: int = 1) -> Iterator[tuple[Launch | Transfer, int]]:
    for step in steps:
        if isinstance(step, Replay):
            is_while = step.control is not None and step.control.goes_on is not None
            iterations = 1 if is_while else sum(x.times * x.iterations for x in step.parts)
            yield from _counted(step.first_iteration, runs * iterations)
        elif isinstance(step, Launch | Transfer):
            yield step, runs


def _row(
    plan: Plan,
    steps: dict[Launch | Transfer, int],
    timing: Timing,
    total: float,
    ceilings: Sequence[Ceilings | None],
) -> ProfileRow:
    first, runs = next(iter(steps)), sum(steps.values())
    seconds = sum(timing.seconds[step] * count for step, count in steps.items())
    measured, context = (runs, seconds, seconds / total), plan.contexts[first.queue.context].name
    if isinstance(first, Transfer):
        labels = list(dict.fromkeys(x.label for x in steps if isinstance(x, Transfer)))
        nbytes = sum(step.reads[0].nbytes for step in steps)
        name = f"transfer from {plan.contexts[plan.source_of(first)].name}"
        return ProfileRow(name, context, labels, [], *measured, nbytes, 0, None, None)
    fusions = (
        x for step in steps if isinstance(step, Launch) for x in plan.origins.fusions_of(step)
    )
    sites = [site for fusion in fusions for site in sites_of(fusion)]
    nodes = list(dict.fromkeys(site.label for site in sites))
    lines = list(dict.fromkeys(site.place for site in sites if short_places([site.place])))
    kernel = plan.origins.kernels[first.number]
    nbytes, flops = runs * work.bytes_moved(kernel), work.flops(kernel)
    bound_by = of_ceiling = None
    if most := ceilings[first.queue.context]:
        computing = sum(runs * count / most.flops_a_second[unit] for unit, count in flops.items())
        least, bound_by = max(
            (nbytes / most.bytes_a_second, "bandwidth"), (computing, "arithmetic")
        )
        of_ceiling = least / seconds
    numbers = *measured, nbytes, runs * flops.total(), bound_by, of_ceiling
    return ProfileRow(first.function, context, nodes, lines, *numbers)


def _table(rows: Sequence[ProfileRow], names_contexts: bool) -> Iterator[str]:
    table = [_HEADINGS] + [
        (
            f"{row.share:.1%}",
            _duration(row.seconds),
            str(row.runs),
            _rate(row.bytes / row.seconds, "B/s"),
            _rate(row.flops / row.seconds, "FLOP/s") if row.flops else "",
            "" if row.of_ceiling is None else f"{row.of_ceiling:.0%} {row.bound_by}",
            row.context if names_contexts else "",
            _title(row),
        )
        for row in rows
    ]
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns[:-1]]
    return map("  ".join, zip(*aligned, *columns[-1:], strict=True))


def _title(row: ProfileRow) -> str:
    """Return a row's title. A kernel's number in it is that of the plan and the sources."""
    if row.name.startswith("transfer from "):
        return f"{row.name}: {listed(row.nodes, 2)}"
    number = row.name.rpartition("_")[2]
    return f"{number}: {listed(row.nodes, 3)}  {short_places(row.lines)}".rstrip()


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{1 if unit == 'µs' else 2}f} {unit}"


def _rate(amount: float, unit: str) -> str:
    prefixes = (1e12, "T"), (1e9, "G"), (1e6, "M")
    scale, prefix = next((each for each in prefixes if amount >= each[0]), (1e3, "k"))
    return f"{amount / scale:.{1 if amount < 100 * scale else 0}f} {prefix}{unit}"
