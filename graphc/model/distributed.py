"""An SPMD program, which spans the ranks of a job.

Each rank plans for itself alone, as one of so many contexts, whatever their number.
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

from graphc.artifact import Schedule
from graphc.errors import Error
from graphc.ir import dims
from graphc.ir.dag import Computation
from graphc.ir.sharding import Split
from graphc.ir.site import user_line
from graphc.model.call import LoadedPlan, LoadedRankPlan
from graphc.model.dynamic import DynamicSizes
from graphc.model.graph import Graph
from graphc.model.plans import for_several_contexts
from graphc.model.replicas import Replicas
from graphc.model.rows import batch_axes, input_sharding, output_sharding
from graphc.model.runner import Runner, Shardings
from graphc.model.signature import Inputs, Signature
from graphc.passes.specialize import BATCH, Repetition, Setting
from graphc.pipeline import make_plan
from graphc.runtime import registry
from graphc.runtime.array import Array
from graphc.runtime.ranks import links
from graphc.runtime.ranks.group import ProcessGroup
from graphc.runtime.targets import targets_of
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan
from graphc.schedule.spmd_plan import SpmdPlan

_UNKNOWN = -1  # the checksum of inputs that are not on the host
_numbers = itertools.count(1)


class CallSizes(NamedTuple):
    """The sizes of a call, with the whole batch, and each rank's rows of it."""

    sizes: tuple[tuple[str, int], ...]
    rows: tuple[int, ...]


class DistributedRunner(Runner):
    """Runs this rank's steps of an SPMD program. Its making, calls and tuning are collective."""

    def __init__(
        self,
        group: ProcessGroup,
        graph: Graph,
        signature: Signature,
        setting: Setting,
        on: Any,
        dynamic: DynamicSizes | None,
    ) -> None:
        context = registry.own_context(graph.store.home if on is None else on)
        _check_alike(
            group.share(
                "compiles a program", _listing(graph, signature.computation, setting, dynamic)
            )
        )
        super().__init__(
            signature, for_several_contexts(setting, graph, signature, {}), [context], graph.store
        )
        self._group, self._graph = group, graph
        self._outputs = [graph.values[node] for node in signature.computation.outputs]
        self._inputs = {name: graph.inputs[name] for name in signature.names}
        # Each rank's rows must end where the next one's begin, so those axes have no padding.
        shapes = (x.shape for x in (*self._inputs.values(), *self._outputs))
        split = (dims.names_in(shape[axis]) for shape in shapes for axis in batch_axes(shape))
        self._asked = self._dynamic = dynamic and dynamic.without({BATCH}.union(*split))
        self._common = [x for x in signature.names if not batch_axes(graph.inputs[x].shape)]
        self._own_sizes = functools.lru_cache(lambda shapes: signature.sizes_of(dict(shapes)))
        self._make = functools.partial(make_plan, signature.computation)
        self._name = f"program {next(_numbers)}"
        self._link = links.connect(group, context, may_share_a_gpu=on is not None)
        self._targets = self._shared_targets()
        with graph.store.lock:
            self._replicas = graph.store.replicas or Replicas(graph.store, group)
            graph.store.replicas = self._replicas
            self._replicas.is_fully_sharded |= bool(setting.fully_sharded)
            # Unused params too. What will be split need never be whole on the other ranks.
            names = graph.store.param_names
            whole = (x for x in names if graph.stored_axes.get(x) is None)
            self._replicas.adopt(x for x in whole if x not in setting.fully_sharded)

    @property
    def targets(self) -> list[Target]:
        return self._targets

    @property
    def _is_alone(self) -> bool:
        return False

    def run(self, inputs: Inputs, repetition: Repetition | None = None) -> list[Array]:
        if repetition:  # of no steps, which needs no other rank
            return super().run(inputs, repetition)
        with self._store.lock:
            sizes = self._meet(inputs)
            if not self._dynamic:
                loaded = self._loaded.lookup(sizes, lambda: self._load(self._exact(sizes)))
                return loaded.run(inputs, self.memory)
            key, setting, true = self._padded_calls.lookup(
                sizes, lambda: self._padded(self._exact(sizes))
            )
            loaded = self._loaded.lookup((key, sizes.rows), lambda: self._load(setting))
            return loaded.run(inputs, self.memory, true)

    def _step_setting(self, inputs: Inputs, repetition: Repetition) -> Setting:
        return self._exact(self._meet(inputs, repetition))

    def _steps_at_once(self, schedule: Schedule) -> int:
        (counts,) = self._group.meet("unrolls a loop", super()._steps_at_once(schedule))
        return min(counts)

    def _exact(self, call: CallSizes) -> Setting:
        return self._with_rows(dict(call.sizes), call.rows)

    def _setting_for(self, sizes: Mapping[str, int], given: Shardings) -> Setting:
        return self._with_rows(sizes, Split.evenly(0, sizes.get(BATCH, 0), self._group.size).sizes)

    def _with_rows(self, sizes: Mapping[str, int], rows: Sequence[int]) -> Setting:
        """Return the setting in which each rank has so many rows of the batch."""
        return replace(
            self._setting,
            sizes=sizes,
            is_sharded=True,
            axes=self._graph.stored_axes,
            given={name: input_sharding(x, sizes, rows) for name, x in self._inputs.items()},
            delivered=[output_sharding(x, sizes, rows) for x in self._outputs],
        )

    def _meet(self, inputs: Inputs, repetition: Repetition | None = None) -> CallSizes:
        """Agree with the other ranks on a call, or on each step of a loop."""
        self._check_open()
        stacks = repetition.stacked if repetition else ()
        shapes = [(name, x.shape[1:] if name in stacks else x.shape) for name, x in inputs.items()]
        sizes = self._own_sizes(tuple(shapes))
        details = "".join([f", {name}={size}" for name, size in sizes.items() if name != BATCH])
        if repetition:
            details += f", over {' and '.join(sorted(stacks)) or 'no inputs'}"
        purpose = f"calls {self._name} (steps={repetition.steps if repetition else 1}{details})"
        common = [inputs[name] for name in self._common]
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
        return CallSizes(tuple(whole.items()), tuple(rows))

    def _schedule_to_load(self, setting: Setting) -> Schedule:
        if setting.repetition:
            return super()._schedule_to_load(setting)
        self._note_sizes({x: size for x, size in setting.sizes.items() if x != BATCH})
        return self._schedule(replace(setting, rank=self._group.rank), self._targets, self._make)

    def _load(
        self, setting: Setting, schedule: Schedule | None = None, is_loop: bool = False
    ) -> LoadedPlan:
        if setting.repetition:
            return super()._load(setting)
        plan = schedule or self._schedule_to_load(setting)
        own = replace(setting, rank=self._group.rank)
        replan = functools.partial(self._make, own, self._targets)
        loaded = LoadedRankPlan(plan, self.contexts[0], self._store, replan, self._link, is_loop)
        routes = [step.routes for step in plan.exchanges]
        (digests,) = self._group.meet("plans a call", zlib.crc32(b"%a" % routes))
        if len(set(digests)) > 1:
            raise Error("the ranks made different plans: do all have one version of graphc?")
        return loaded

    def _autotune(self, plan: Plan) -> None:
        assert isinstance(plan, SpmdPlan)
        super()._autotune(plan.of_rank(self._group.rank))
        self._targets = self._shared_targets()

    def _shared_targets(self) -> list[Target]:
        """Return every rank's target. Its autotuning results come too: their files are local."""
        (own,) = targets_of(self.contexts, self._link.reserved_multiprocessors)
        name = f"rank {self._group.rank} ({own.name})"
        return self._group.share("describes its context", replace(own, name=name))


def _checksum(inputs: Sequence[Array | np.ndarray]) -> int:
    checksum = 0
    for data in inputs:
        if isinstance(data, Array):
            return _UNKNOWN
        checksum = zlib.crc32(data.tobytes(), checksum)
    return checksum


def _listing(
    graph: Graph, computation: Computation, setting: Setting, dynamic: DynamicSizes | None
) -> list[tuple[str, str]]:
    """Return all that the ranks must have in common, line by line, with each line's source."""
    sites = (str(computation.dag[node].site) for node in computation.live_nodes())
    lines = list(itertools.zip_longest(str(computation).splitlines(), sites, fillvalue="compile"))
    options = f"training={setting.training}, precision={setting.precision}"
    options += ", batch_invariant=True" * setting.is_batch_invariant
    options += ", fully sharded" * bool(setting.fully_sharded)
    options += f", dynamic {dynamic}" if dynamic else ""
    params = (f"param {x}: {graph.variables[x].type}" for x in sorted(graph.store.param_names))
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
