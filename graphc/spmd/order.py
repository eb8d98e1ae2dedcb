"""Putting a rank's collectives into the order that all ranks share, and neighbours into buckets.

The order follows from the requests alone, so no rank can wait for one that another holds back.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphc.ir.dag import Computation, Dag
from graphc.ops.core import Builder, Value
from graphc.ops.spmd import Collective
from graphc.ops.tuples import GetTupleElement, elements
from graphc.passes.rewrite import Draft
from graphc.spmd.collectives import IssuePolicy, Request

_Key = tuple[int, float, float]  # a time, a place among that time's nodes, and a tie-break
_OVERLAPPED = IssuePolicy.EARLY, IssuePolicy.BUCKETED, IssuePolicy.TRAILING


class _Bucket(NamedTuple):
    key: _Key
    requests: Sequence[Request]

    @property
    def policy(self) -> IssuePolicy:
        return self.requests[0].policy


def sequenced(
    draft: Draft,
    requests: Sequence[Request],
    times: Sequence[int],
    stand_ins: Mapping[int, int],
    bucket_bytes: int,
) -> Computation:
    """Return the computation with its collectives chained. The last token is a further output.

    `times` has each node's. `stand_ins` has what other ranks read where this one has a constant.
    """
    dag, results = draft.graph.dag, [*draft.outputs, *draft.updates.values()]
    live = {value.node for value in results}
    for node in reversed(range(len(dag))):
        if node in live:
            live.update(dag.operands(node), [stand_ins[node]] if node in stand_ins else ())
    buckets = _buckets([each for each in requests if each.node in live], bucket_bytes)
    copier, requested = _Copier(dag), {each.node for each in requests}
    plain = (((times[node], node, 0), node) for node in live - requested)
    items: list[tuple[_Key, int | _Bucket]] = [*plain, *((x.key, x) for x in buckets)]
    deadlines = iter(_deadlines(buckets))
    for _, item in sorted(items, key=lambda item: item[0]):
        if isinstance(item, _Bucket):
            copier.add_collective(item.requests, next(deadlines))
        else:
            copier.copy(item)
    outputs = [*(copier.copy(value.node) for value in draft.outputs), *copier.token]
    updates = {name: copier.copy(value.node) for name, value in draft.updates.items()}
    return Draft(copier.graph, outputs, updates).finish()


def _buckets(requests: Sequence[Request], bucket_bytes: int) -> list[_Bucket]:
    def of(policy: IssuePolicy) -> list[Request]:
        return [each for each in requests if each.policy is policy]

    def on_demand(request: Request) -> _Key:
        return request.needed, request.node, 0

    def early(group: Sequence[Request]) -> _Bucket:
        key = max(each.ready for each in group), math.inf, max(each.node for each in group)
        return _Bucket(min(key, *map(on_demand, group)), group)

    by_readiness = sorted(of(IssuePolicy.BUCKETED), key=lambda each: each.ready)
    buckets = [early([each]) for each in of(IssuePolicy.EARLY)]
    starts = sorted(bucket.key for bucket in buckets)
    buckets += map(early, _grouped(by_readiness, bucket_bytes))
    buckets += (_Bucket(on_demand(each), [each]) for each in of(IssuePolicy.ON_DEMAND))
    for each in of(IssuePolicy.TRAILING):
        own = next(
            x.key
            for x in reversed(buckets)
            if x.policy is IssuePolicy.EARLY and x.requests[0].node < each.node
        )
        following = [(*x[:2], x[2] - 0.5) for x in starts if x > own][:1]
        buckets.append(_Bucket(min([on_demand(each), *following]), [each]))
    groups = list(_grouped(of(IssuePolicy.PREFETCHED), bucket_bytes))
    for before, group in zip([*groups[:1], *groups], groups, strict=False):
        buckets.append(_Bucket((before[0].needed, -1, group[0].node), group))
    return sorted(buckets, key=lambda bucket: bucket.key)


def _grouped(requests: Sequence[Request], bucket_bytes: int) -> Iterator[list[Request]]:
    """Yield runs that fill a bucket, in which none is needed before another is ready."""
    group, nbytes, needed = list[Request](), 0, math.inf
    for each in requests:
        if group and (nbytes + each.nbytes > bucket_bytes or each.ready >= needed):
            yield group
            group, nbytes, needed = [], 0, math.inf
        group.append(each)
        nbytes, needed = nbytes + each.nbytes, min(needed, each.needed)
    yield from [group] if group else []


def _deadlines(buckets: Sequence[_Bucket]) -> list[int | None]:
    """Give each overlapped collective until the next of its kind is issued."""
    deadlines: list[int | None] = [None] * len(buckets)
    for policy in _OVERLAPPED:
        numbers = (number for number, each in enumerate(buckets) if each.policy is policy)
        for number, following in itertools.pairwise(numbers):
            deadlines[number] = following
    return deadlines


class _Copier:
    """Copies nodes into a new graph, each after whatever it needs."""

    def __init__(self, dag: Dag) -> None:
        self._dag, self.graph, self._count = dag, Builder(), 0
        self._copies: dict[int, Value] = {}
        self.token: list[Value] = []

    def copy(self, wanted: int) -> Value:
        dag, copies = self._dag, self._copies
        for node in dag.back_to(copies, [wanted]):
            if node not in copies:
                op, type_, site, _ = dag[node]
                assert not isinstance(op, Collective), "a collective is read before its turn"
                operands = [copies[x] for x in dag.operands(node)]
                is_received = isinstance(op, GetTupleElement) and isinstance(
                    dag[dag.operands(node)[0]].op, Collective
                )
                with self.graph.building(site):
                    copies[node] = (
                        operands[0] if is_received else self.graph.apply_typed(op, operands, type_)
                    )
        return copies[wanted]

    def add_collective(self, requests: Sequence[Request], deadline: int | None) -> None:
        dag, nodes = self._dag, [each.node for each in requests]
        operands = [self.copy(x) for node in nodes for x in dag.operands(node)]
        parts = [op for node in nodes if isinstance(op := dag[node].op, Collective)]
        routes, shapes, labels = zip(
            *((*x.routes, *x.shapes, *x.labels) for x in parts), strict=True
        )
        op = Collective(routes, shapes, labels, self._count, deadline)
        with self.graph.building(dag[nodes[0]].site):
            results = self.graph.apply(op, *operands, *self.token)
            *received, token = elements(results)
        self._copies.update(zip(nodes, received, strict=True))
        self.token, self._count = [token], self._count + 1
