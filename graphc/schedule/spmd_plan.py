"""The plan of a sharded program: one for each kind of rank, however many ranks there are."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

from graphc.artifact import Use
from graphc.errors import byte_count
from graphc.kernels.source import KernelCode
from graphc.schedule import ranks, text
from graphc.schedule.cost import Target, traffic
from graphc.schedule.origins import Kernel
from graphc.schedule.plan import Plan


class SpmdPlan(Plan):
    """Ranks of one kind have equal shards on equal cards. Only the first kind is planned at once.

    To run in one process it has the steps and regions of `ranks.joined`, which are made on demand.
    """

    def __init__(
        self,
        first: Plan,
        targets: Sequence[Target],
        splits: Collection[tuple[int, ...]],
        make: Callable[[int, int], Plan],
    ) -> None:
        """`make` plans for a rank, given the number of its first kernel."""
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        columns = zip(*splits, strict=True) if splits else [()] * len(targets)
        for rank, (target, sizes) in enumerate(zip(targets, columns, strict=True)):
            kinds[target.card, target.speed, target.memory_limit, sizes].append(rank)
        vars(self).update(
            targets=tuple(targets), kinds=[*kinds.values()], _plans=[first], _make=make
        )
        vars(self).update(predicted_seconds=first.predicted_seconds, updated=first.updated)

    kinds: list[list[int]]  # the ranks of each
    _plans: list[Plan]
    _make: Callable[[int, int], Plan]

    def __getattr__(self, name: str) -> Any:
        if name not in Plan.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.joined, name)

    def of_kind(self, number: int) -> Plan:
        while (count := len(self._plans)) <= number:
            first_kernel = sum(len(plan.codes) for plan in self._plans)
            self._plans[count:] = [self._make(self.kinds[count][0], first_kernel)]
        return self._plans[number]

    def of_rank(self, rank: int) -> Plan:
        return self.of_kind(next(n for n, own in enumerate(self.kinds) if rank in own))

    @property
    def kernels(self) -> list[Kernel]:
        own = zip(self.targets, self._by_rank(), strict=True)
        return [replace(x, context=target.name) for target, plan in own for x in plan.kernels]

    @property
    def codes(self) -> list[KernelCode]:
        return [code for number in range(len(self.kinds)) for code in self.of_kind(number).codes]

    @property
    def peak_bytes(self) -> int:
        return self.nbytes()

    def nbytes(self, context: int | None = None, use: Use | None = None) -> int:
        if context is not None:
            return self.of_rank(context).nbytes(use=use)
        return sum(len(own) * self.of_kind(n).nbytes(use=use) for n, own in enumerate(self.kinds))

    def traffic(self, context: int) -> tuple[int, int]:
        return traffic((x for step in self.of_kind(0).exchanges for x in step.routes), context)

    def largest_buffers(self, context: int) -> list[str]:
        return self.of_rank(context).largest_buffers(0)

    def describe_loops(self) -> list[str]:
        return self.of_kind(0).describe_loops()

    def __str__(self) -> str:
        first = self.of_kind(0)
        lines = [f"{self._summary()}, {text.prediction(self.targets, self.predicted_seconds)}"]
        if first.exchanges:
            lines[0] += f" if each context's link carries {first.targets[0].link / 1e9:,.0f} GB/s"
        for number, own in enumerate(self.kinds):
            plan, names = self.of_kind(number), [self.targets[rank].name for rank in own]
            name = ", ".join(names) if len(own) <= 3 else f"{names[0]} and {len(own) - 1} like it"
            title, *steps = text.context_lines(
                plan, plan.origins, 0, replace(plan.targets[0], name=name)
            )
            sent, received = map(byte_count, self.traffic(own[0]))
            lines += ["", title, f"  each sends {sent} and receives {received}", *steps]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Plan({self._summary()})"

    def _summary(self) -> str:
        return f"{text.summary(self.of_kind(0))} on each of {len(self.targets)} contexts"

    def _by_rank(self) -> list[Plan]:
        plans = {rank: self.of_kind(n) for n, own in enumerate(self.kinds) for rank in own}
        return [plans[rank] for rank in range(len(plans))]

    @functools.cached_property
    def joined(self) -> Plan:
        """The steps of all the contexts, with transfers in place of the collectives."""
        return ranks.joined(self._by_rank(), self.targets)
