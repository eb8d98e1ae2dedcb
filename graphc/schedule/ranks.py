"""One rank's part of a plan in which each context is a process.

Transfers are gathered into rounds, and a rank's share of a round is one `Exchange`. All ranks cut
the same list of steps into the same rounds, and take them in that order, so none can wait for a
message that another is holding back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphc.ir.sharding import Split
from graphc.schedule.plan import Binding, Exchange, Plan, Region, Step, Transfer, Use
from graphc.schedule.races import Accesses, find_race
from graphc.schedule.streams import MAIN_STREAM, TRANSFER_STREAM, Clocks, Lane

_MAIN, _ASIDE = Lane(0, MAIN_STREAM), Lane(0, TRANSFER_STREAM)
_ELSEWHERE = Region(Use.INPUT, "another rank's", 0, 0)  # keeps the numbers; no call supplies it


def own_part(plan: Plan, rank: int) -> Plan:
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


def in_rounds(plan: Plan) -> Iterator[Step | list[Transfer]]:
    """The steps, with each transfer put off until some step touches the bytes of its round."""
    transfers: list[Transfer] = []
    touched = Accesses()
    for step in plan.steps:
        if isinstance(step, Transfer) and not step.reads[0].nbytes:
            continue
        if touched.conflicts(step):
            yield transfers
            transfers, touched = [], Accesses()
        if isinstance(step, Transfer):
            touched.add(len(transfers), step)
            transfers.append(step)
        else:
            yield step


def messages(plan: Plan) -> list[list[tuple[int, int, int]]]:
    """The source, destination and size of each round's: what the ranks' plans must agree on."""
    return [
        [(_source(plan, x), x.lane.context, x.reads[0].nbytes) for x in each]
        for each in in_rounds(plan)
        if isinstance(each, list)
    ]


def _source(plan: Plan, transfer: Transfer) -> int:
    return plan.regions[transfer.reads[0].region].context


def _own_steps(plan: Plan, rank: int) -> Iterator[Step]:
    for each in in_rounds(plan):
        if isinstance(each, Step):
            if each.lane.context == rank:
                yield each
            continue
        sends = [x for x in each if _source(plan, x) == rank]
        receives = [x for x in each if x.lane.context == rank]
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
