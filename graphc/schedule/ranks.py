"""One rank's part of a plan in which each context is a process.

Transfers are gathered into rounds, and a rank's share of a round is one `Exchange`. All ranks find
the same rounds and take them in order, and a round needs only what earlier ones have brought. So
no rank can wait for a message that another is holding back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphc.ir.sharding import Split
from graphc.schedule.plan import Binding, Exchange, Plan, Region, Step, Transfer, Use
from graphc.schedule.races import Accesses, find_race
from graphc.schedule.streams import MAIN_STREAM, TRANSFER_STREAM, Clocks, Lane

_LARGE_BYTES = 1 << 20  # from one rank to all. Fewer take about as long as starting a round.
_MAIN, _ASIDE = Lane(0, MAIN_STREAM), Lane(0, TRANSFER_STREAM)
_ELSEWHERE = Region(Use.INPUT, "another rank's", 0, 0)  # keeps the numbers; no call supplies it


def rank_plan(plan: Plan, rank: int) -> Plan:
    """A plan for one context."""

    def own(binding: Binding) -> Binding:
        split = binding.split and own_piece(binding.split, rank)
        return Binding((binding.regions[rank],), (0,), split)

    part = replace(
        plan,
        targets=(plan.targets[rank],),
        steps=tuple(_on_streams(list(_own_steps(plan, rank)))),
        regions=tuple(
            replace(x, context=0) if x.context == rank else _ELSEWHERE for x in plan.regions
        ),
        # The caller passes its piece as an array like any other.
        inputs={name: replace(own(x), split=None) for name, x in plan.inputs.items()},
        states={name: own(binding) for name, binding in plan.states.items()},
        outputs=tuple(map(own, plan.outputs)),
        constants={n: x for n, x in plan.constants.items() if plan.regions[n].context == rank},
    )
    race = find_race(part)
    assert race is None, race
    return part


def own_piece(split: Split, rank: int) -> Split:
    return Split(split.axis, (split.sizes[rank],))


def messages(plan: Plan) -> list[tuple[int, int, int, int]]:
    """The round, source, destination and size of each: what the ranks' plans must agree on."""
    return [
        (round_, _source(plan, step), step.lane.context, step.reads[0].nbytes)
        for round_, step in _with_rounds(plan)
        if isinstance(step, Transfer)
    ]


def _with_rounds(plan: Plan) -> Iterator[tuple[int, Step]]:
    """Each transfer with its round, and each other step with the last round before it.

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
            rank = step.lane.context
            round_ = reached[rank] = max(reached[rank], round_)
        elif step.reads[0].nbytes * len(plan.targets) < _LARGE_BYTES:
            round_ += 1
        else:
            rank = _source(plan, step)
            ready = max(each for each in after if plan.steps[each].lane.context == rank)
            last_round, last_ready = latest_large.get(rank, (0, 0))
            round_ = max(round_ + 1, max(reached.values()) + 1, last_round + (ready > last_ready))
            latest_large[rank] = round_, max(ready, last_ready)
        rounds[number] = round_
        touched.add(number, step)
        yield round_, step


def _source(plan: Plan, transfer: Transfer) -> int:
    return plan.regions[transfer.reads[0].region].context


def _own_steps(plan: Plan, rank: int) -> Iterator[Step]:
    rounds: dict[int, list[Step]] = defaultdict(list)
    for round_, step in _with_rounds(plan):
        rounds[round_].append(step)
    for _, steps in sorted(rounds.items()):
        transfers = [x for x in steps if isinstance(x, Transfer)]
        sends = [x for x in transfers if _source(plan, x) == rank]
        receives = [x for x in transfers if x.lane.context == rank]
        if sends or receives:
            yield Exchange(
                _ASIDE,
                plan.targets[rank].name,
                waits=(),
                reads=tuple(x.reads[0] for x in sends),
                writes=tuple(x.writes[0] for x in receives),
                destinations=tuple(x.lane.context for x in sends),
                sources=tuple(_source(plan, x) for x in receives),
            )
        yield from (x for x in steps if x.lane.context == rank and not isinstance(x, Transfer))


def _on_streams(steps: Sequence[Step]) -> Iterator[Step]:
    """Kernels share the main stream, so that those between two exchanges are one launch.

    An exchange goes beside them if any can run meanwhile. The waits are found anew, because the
    whole plan leaves out those that follow from another context's.
    """
    clocks, touched = Clocks(), Accesses()
    exchanges: list[int] = []
    last_on_main = 0
    for number, step in enumerate(steps):
        after, lane = touched.conflicts(step), _MAIN
        if isinstance(step, Exchange):
            after.update(exchanges[-1:])
            exchanges.append(number)
            lane = _MAIN if last_on_main in after else _ASIDE
        last_on_main = number if lane == _MAIN else last_on_main
        touched.add(number, step)
        yield replace(step, lane=lane, waits=clocks.add(lane, after))
