"""A program that spans the ranks of a job.

Every rank makes the same plan, in which each of them is one context, and runs its own part of it.
So the results have the bits that one process would get from as many contexts, if those had
the multiprocessors that the link leaves.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.ir.dag import Computation
from graphc.ir.sharding import Split
from graphc.ir.site import user_line
from graphc.ir.types import TensorType
from graphc.model.call import Call, RankCall
from graphc.model.graph import Graph
from graphc.model.replicas import Replicas
from graphc.model.rows import batch_axes, input_sharding, output_sharding
from graphc.model.signature import Signature
from graphc.passes.specialize import BATCH, Setting
from graphc.runtime import autotune as tuning
from graphc.runtime import registry
from graphc.runtime.array import Array
from graphc.runtime.ranks import links
from graphc.runtime.ranks.group import ProcessGroup
from graphc.schedule import ranks
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan

_UNKNOWN = -1  # the checksum of inputs that are not on the host
_numbers = itertools.count(1)


class Share(NamedTuple):
    """The sizes of a call, with the whole batch, and each rank's rows of it."""

    sizes: tuple[tuple[str, int], ...]
    rows: tuple[int, ...]


class DistributedProgram:
    """Making one is collective, and so are its methods, but for `setting`."""

    def __init__(
        self,
        group: ProcessGroup,
        graph: Graph,
        computation: Computation,
        signature: Signature,
        setting: Setting,
        on: Any,
    ) -> None:
        self._group, self._graph, self._setting = group, graph, setting
        self._outputs = [graph.values[node] for node in computation.outputs]
        self._inputs = {name: graph.inputs[name] for name in signature.names}
        self._common = [x for x in signature.names if not batch_axes(graph.inputs[x].shape)]
        self._own_sizes = functools.lru_cache(lambda shapes: signature.sizes_of(dict(shapes)))
        self.context = registry.own_context(graph.store.home if on is None else on)
        _check_alike(group.share("compiles a program", _listing(graph, computation, setting)))
        self._name = f"program {next(_numbers)}"
        self._link = links.connect(group, self.context, may_share_a_gpu=on is not None)
        self.targets = self._shared_targets()
        with graph.store.lock:
            self._replicas = graph.store.replicas or Replicas(graph.store, group)
            graph.store.replicas = self._replicas
            # Unused params too. What will be split need never be whole on the other ranks.
            self._replicas.adopt(x for x in graph.params if graph.stored_axes.get(x) is None)

    def setting(self, sizes: Mapping[str, int], rows: Sequence[int] | None = None) -> Setting:
        """By default the ranks have even shares."""
        rows = rows or Split.evenly(0, sizes.get(BATCH, 0), self._group.size).sizes
        return replace(
            self._setting,
            sizes=sizes,
            is_sharded=True,
            axes=self._graph.stored_axes,
            given={name: input_sharding(x, sizes, rows) for name, x in self._inputs.items()},
            delivered=[output_sharding(x, sizes, rows) for x in self._outputs],
        )

    def meet(self, steps: Sequence[Mapping[str, Array | np.ndarray]]) -> Share:
        """Before these calls, whose inputs have the same shapes."""
        sizes = self._own_sizes(tuple([(name, x.shape) for name, x in steps[0].items()]))
        details = "".join([f", {name}={size}" for name, size in sizes.items() if name != BATCH])
        purpose = f"calls {self._name} (steps={len(steps)}{details})"
        common = [step[name] for step in steps for name in self._common]
        rows, news, checksums = self._group.meet(
            purpose, sizes.get(BATCH, 0), self._replicas.has_news, _checksum(common)
        )
        if len({*checksums} - {_UNKNOWN}) > 1:
            raise Error(
                f"{user_line()}: an input that has no size named {BATCH!r} must be the same on"
                f" every rank, but the ranks differ in {' or '.join(map(repr, self._common))}"
            )
        if any(news):
            self._replicas.reconcile(purpose)
        whole = sizes | {BATCH: sum(rows)} if BATCH in sizes else sizes
        return Share(tuple(whole.items()), tuple(rows))

    def load(self, plan: Plan, outputs: Sequence[TensorType]) -> Call:
        """This rank's part of the plan."""
        call = RankCall(plan, self.context, outputs, self._graph.store, self._link)
        (digests,) = self._group.meet("plans a call", zlib.crc32(b"%a" % ranks.messages(plan)))
        if len(set(digests)) > 1:
            raise Error("the ranks made different plans: do all have one version of graphc?")
        return call

    def tune(self, plan: Plan) -> None:
        tuning.tune(ranks.rank_plan(plan, self._group.rank), [self.context])
        self.targets = self._shared_targets()

    def _shared_targets(self) -> list[Target]:
        """Tuning's winners come along, since another machine cannot read their files."""
        own = self.context.target_without(self._link.reserved_multiprocessors)
        name = f"rank {self._group.rank} ({own.name})"
        winners = None if own.winners is None else dict(own.winners)
        return self._group.share("describes its context", replace(own, name=name, winners=winners))


def _checksum(inputs: Sequence[Array | np.ndarray]) -> int:
    checksum = 0
    for data in inputs:
        if isinstance(data, Array):
            return _UNKNOWN
        checksum = zlib.crc32(data.tobytes(), checksum)
    return checksum


def _listing(graph: Graph, computation: Computation, setting: Setting) -> list[tuple[str, str]]:
    """All that the ranks must have in common, line by line, with where each line comes from."""
    sites = (str(computation.dag[node].site) for node in computation.live_nodes())
    lines = list(itertools.zip_longest(str(computation).splitlines(), sites, fillvalue="compile"))
    options = f"training={setting.training}, precision={setting.precision}"
    params = (f"param {x}: {graph.variables[x].type}" for x in sorted(graph.params))
    layouts = f"sharded: {sorted(graph.stored_axes.items())}"
    return [*lines, *((text, "compile") for text in (options, *params, layouts))]


def _check_alike(listings: Sequence[Sequence[tuple[str, str]]]) -> None:
    for rank, listing in enumerate(listings):
        for (expected, here), (found, there) in zip(listings[0], listing, strict=False):
            if found != expected:
                raise Error(
                    f"{user_line()}: the program of rank {rank} differs from that of rank 0:"
                    f"\n  rank 0: {expected}, from {here}\n  rank {rank}: {found}, from {there}"
                )
