"""An SPMD plan as one rank runs it, and as the contexts of one process run it together."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from graphc.artifact import (
    RANK,
    SIZE_PITCH,
    Binding,
    ContextSpec,
    Exchange,
    Launch,
    Queue,
    Replay,
    Schedule,
    SizeTable,
    Span,
    Step,
    Transfer,
    Use,
)
from graphc.schedule.cost import Target
from graphc.schedule.origins import Origins
from graphc.schedule.plan import Plan
from graphc.schedule.races import with_waits

_COUNT_BYTES = 4
_S = TypeVar("_S", bound=Schedule)


def rank_plan(plan: _S, rank: int) -> _S:
    """Return the plan of a rank that is a process, whose arrays are its own shards."""

    def local(binding: Binding) -> Binding:
        return binding._replace(
            split=binding.split and (binding.split[0], (binding.split[1][rank],))
        )

    return replace(
        plan,
        # The caller passes its shard as an array like any other.
        inputs={name: x._replace(split=None) for name, x in plan.inputs.items()},
        states={name: local(binding) for name, binding in plan.states.items()},
        outputs=tuple(map(local, plan.outputs)),
        constants=_constants(plan, rank),
    )


def joined(plans: Sequence[Plan], targets: Sequence[Target]) -> Plan:
    """Return one plan for all the contexts, in which each exchange has become transfers."""
    origins, first = Origins(), plans[0]
    sizes, slots = _joined_sizes(plans)
    starts = itertools.accumulate((len(plan.regions) for plan in plans), initial=0)
    ranks = [
        _Renumbering(plan, rank, start, slots[plan], targets[rank].name, origins)
        for rank, (plan, start) in enumerate(zip(plans, starts, strict=False))
    ]

    def together(own: Sequence[Binding]) -> Binding:
        regions = (rank.region(x.regions[0]) for rank, x in zip(ranks, own, strict=True))
        return Binding(tuple(regions), tuple(range(len(ranks))), own[0].split)

    regions = (
        x._replace(
            context=rank, nbytes=SIZE_PITCH * len(sizes.results) if x.use is Use.SIZES else x.nbytes
        )
        for rank, plan in enumerate(plans)
        for x in plan.regions
    )
    return replace(
        first,
        contexts=tuple(ContextSpec(target.name, target.card.arch) for target in targets),
        regions=tuple(regions),
        steps=tuple(with_waits(_interleaved(ranks))),
        inputs={x: together([plan.inputs[x] for plan in plans]) for x in first.inputs},
        states={x: together([plan.states[x] for plan in plans]) for x in first.states},
        outputs=tuple(map(together, zip(*(plan.outputs for plan in plans), strict=True))),
        constants={
            x.start + n: data for x in ranks for n, data in _constants(x.plan, x.rank).items()
        },
        sizes=sizes,
        targets=tuple(targets),
        origins=origins,
        predicted_seconds=max(plan.predicted_seconds for plan in plans),
    )


def _constants(plan: Schedule, rank: int) -> dict[int, np.ndarray]:
    number = np.array([rank], np.int32).view(np.uint8)
    return {n: number if plan.regions[n].key == RANK else x for n, x in plan.constants.items()}


def _joined_sizes(plans: Iterable[Plan]) -> tuple[SizeTable, dict[Plan, int]]:
    """Return a table with every plan's dynamic sizes, and the place of each one's first."""
    rows, results, slots = list[tuple[Any, ...]](), list[int](), dict[Plan, int]()
    for plan in dict.fromkeys(plans):
        slots[plan], start = len(results), len(rows)
        results += (start + row for row in plan.sizes.results)
        for operation, *arguments in plan.sizes.rows:
            is_leaf = operation in ("name", "number")
            rows.append((operation, *(x if is_leaf else start + x for x in arguments)))
    return SizeTable(tuple(rows), tuple(results)), slots


class _Renumbering:
    """A rank's steps, with the joined plan's numbers. Their origins are added to its own."""

    def __init__(
        self, plan: Plan, rank: int, start: int, slot: int, name: str, origins: Origins
    ) -> None:
        self.plan, self.rank, self.start, self._slot = plan, rank, start, slot
        self._first_kernel, self._first_loop = len(origins.kernels), len(origins.loops)
        origins.loops.extend(plan.origins.loops)
        origins.codes.update(plan.origins.codes)
        for kernel in plan.origins.kernels:
            spans = {node: self._moved(span) for node, span in kernel.spans.items()}
            origins.kernels.append(replace(kernel, context=name, spans=spans))

    def region(self, number: int | None) -> int | None:
        return None if number is None else self.start + number

    def steps(self) -> Iterator[Step]:
        return map(self._moved, self.plan.steps)

    def _moved(self, x: Any) -> Any:
        if isinstance(x, Span):
            is_size = x.nbytes and self.plan.regions[x.region].use is Use.SIZES
            return Span(
                self.start + x.region, x.offset + SIZE_PITCH * self._slot * bool(is_size), x.nbytes
            )
        if isinstance(x, Queue):
            return Queue(self.rank, x.stream)
        if isinstance(x, Step):
            fields = {key: y if key == "routes" else self._moved(y) for key, y in vars(x).items()}
            if isinstance(x, Launch | Replay):
                fields["number"] += (
                    self._first_kernel if isinstance(x, Launch) else self._first_loop
                )
            return type(x)(**fields)
        return getattr(x, "_make", tuple)(map(self._moved, x)) if isinstance(x, tuple) else x


def _interleaved(ranks: Sequence[_Renumbering]) -> Iterator[Step]:
    """Yield every rank's steps up to an exchange, then its transfers, and so on."""
    pending = [rank.steps() for rank in ranks]
    while True:
        exchanges = []
        for steps in pending:
            for step in steps:
                if isinstance(step, Exchange):
                    exchanges.append(step)
                    break
                yield step
        if not exchanges:
            return
        yield from _transfers(exchanges)


def _transfers(exchanges: Sequence[Exchange]) -> Iterator[Transfer]:
    for part, (route, label) in enumerate(
        zip(exchanges[0].routes, exchanges[0].labels, strict=True)
    ):
        offsets = [{x.peer: x.offset for x in route.sends(rank)} for rank in range(len(exchanges))]
        for rank, step in enumerate(exchanges):
            for peer, offset, nbytes in route.receives(rank):
                sent, received = exchanges[peer].reads[part], step.writes[part]
                source = Span(sent.region, sent.offset + offsets[peer][rank], nbytes)
                destination = Span(received.region, received.offset + offset, nbytes)
                reads, row_bytes = (source, *_count_of(step, peer)), route.unit * route.is_ragged
                yield Transfer(step.queue, (), reads, (destination,), label, row_bytes)


def _count_of(step: Exchange, source: int) -> list[Span]:
    """Return where a ragged exchange has the number of rows that come from a rank."""
    return [
        Span(x.region, x.offset + x.nbytes // 2 + _COUNT_BYTES * source, _COUNT_BYTES)
        for x in step.reads[len(step.routes) :]
    ]
