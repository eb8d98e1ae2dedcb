"""One rank's steps of a plan in which each context is a process.

Transfers are gathered into rounds, and a rank's messages in a round are one `Exchange`. All ranks
find the same rounds and take them in order, and a round needs only what earlier ones have
brought. So no rank can wait for a message that another is holding back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from graphc.artifact import (
    MAIN_STREAM,
    TRANSFER_STREAM,
    Binding,
    Exchange,
    Queue,
    Region,
    Schedule,
    Step,
    Transfer,
    Use,
)
from graphc.schedule.plan import Plan
from graphc.schedule.races import Accesses, find_race
from graphc.schedule.streams import VectorClocks

_LARGE_BYTES = 1 << 20  # from one rank to all. Fewer take about as long as starting a round.
_MAIN, _ASIDE = Queue(0, MAIN_STREAM), Queue(0, TRANSFER_STREAM)
_ELSEWHERE = Region(Use.INPUT, "another rank's", 0, 0)  # keeps the numbers; no call supplies it
_S = TypeVar("_S", bound=Schedule)


def rank_plan(plan: _S, rank: int) -> _S:
    """Return what one rank does of a plan, as a plan for one context."""

    def local(binding: Binding) -> Binding:
        split = binding.split and (binding.split[0], (binding.split[1][rank],))
        return Binding((binding.regions[rank],), (0,), split)

    result = replace(
        plan,
        contexts=(plan.contexts[rank],),
        steps=tuple(_on_streams(list(_steps_of(plan, rank)))),
        regions=tuple(
            x._replace(context=0) if x.context == rank else _ELSEWHERE for x in plan.regions
        ),
        # The caller passes its shard as an array like any other.
        inputs={name: local(x)._replace(split=None) for name, x in plan.inputs.items()},
        states={name: local(binding) for name, binding in plan.states.items()},
        outputs=tuple(map(local, plan.outputs)),
        flags=tuple(map(local, plan.flags)),
        constants={n: x for n, x in plan.constants.items() if plan.regions[n].context == rank},
    )
    if isinstance(result, Plan):
        result = replace(result, targets=(result.targets[rank],))
    race = find_race(result)
    assert race is None, race
    return result


def messages(plan: Schedule) -> list[tuple[int, int, int, int]]:
    """Return each transfer's round, source, destination and size, which all ranks must agree on."""
    return [
        (round_, plan.source_of(step), step.queue.context, step.reads[0].nbytes)
        for round_, step in _with_rounds(plan)
        if isinstance(step, Transfer)
    ]


def _with_rounds(plan: Schedule) -> Iterator[tuple[int, Step]]:
    """Yield each transfer with its round, and each other step with the last round before it.

    A small transfer takes the earliest round that it can, so that there are few. A large one joins
    no round that a step is waiting for, nor one with a large transfer that could start sooner.
    """
    touched, rounds = Accesses(), dict[int, int]()
    reached: dict[int, int] = defaultdict(int)  # by rank
    latest_large: dict[int, tuple[int, int]] = {}  # its round, and the step that it follows
    for number, step in enumerate(plan.steps):
        if isinstance(step, Transfer) and not step.reads[0].nbytes:
            continue
        after = touched.conflicts(step)
        round_ = max((rounds[each] for each in after), default=0)
        if not isinstance(step, Transfer):
            rank = step.queue.context
            round_ = reached[rank] = max(reached[rank], round_)
        elif step.reads[0].nbytes * len(plan.contexts) < _LARGE_BYTES:
            round_ += 1
        else:
            rank = plan.source_of(step)
            ready = max(each for each in after if plan.steps[each].queue.context == rank)
            last_round, last_ready = latest_large.get(rank, (0, 0))
            round_ = max(round_ + 1, max(reached.values()) + 1, last_round + (ready > last_ready))
            latest_large[rank] = round_, max(ready, last_ready)
        rounds[number] = round_
        touched.add(number, step)
        yield round_, step


def _steps_of(plan: Schedule, rank: int) -> Iterator[Step]:
    rounds: dict[int, list[Step]] = defaultdict(list)
    for round_, step in _with_rounds(plan):
        rounds[round_].append(step)
    for _, steps in sorted(rounds.items()):
        transfers = [x for x in steps if isinstance(x, Transfer)]
        sends = [x for x in transfers if plan.source_of(x) == rank]
        receives = [x for x in transfers if x.queue.context == rank]
        if sends or receives:
            yield Exchange(
                _ASIDE,
                waits=(),
                reads=tuple(x.reads[0] for x in sends),
                writes=tuple(x.writes[0] for x in receives),
                destinations=tuple(x.queue.context for x in sends),
                sources=tuple(plan.source_of(x) for x in receives),
            )
        yield from (x for x in steps if x.queue.context == rank and not isinstance(x, Transfer))


def _on_streams(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield a rank's steps with their streams and waits.

    Kernels share the main stream, so that those between two exchanges are one submission. An
    exchange goes beside them if any can run meanwhile. The waits are found anew, because the
    whole plan leaves out those that follow from another context's.
    """
    clocks, touched = VectorClocks(), Accesses()
    exchanges: list[int] = []
    last_on_main = 0
    for number, step in enumerate(steps):
        after, queue = touched.conflicts(step), _MAIN
        if isinstance(step, Exchange):
            after.update(exchanges[-1:])
            exchanges.append(number)
            queue = _MAIN if last_on_main in after else _ASIDE
        last_on_main = number if queue == _MAIN else last_on_main
        touched.add(number, step)
        yield replace(step, queue=queue, waits=clocks.add(queue, after))
