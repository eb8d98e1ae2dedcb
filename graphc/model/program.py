"""`Program`: a computation's plans, and the calls that run them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from graphc import trees
from graphc.card import Card, Speed
from graphc.errors import Error
from graphc.ir import dims
from graphc.ir.dag import Computation
from graphc.ir.sharding import REPLICATED, Sharding
from graphc.ir.site import user_line, warn
from graphc.ir.types import TensorType, as_integer
from graphc.model.call import Call, Scratch
from graphc.model.debug import watched
from graphc.model.distributed import DistributedProgram
from graphc.model.graph import Graph
from graphc.model.signature import Signature
from graphc.ops.collective import Shard
from graphc.ops.value import Value
from graphc.passes.specialize import BATCH, Repetition, Setting
from graphc.pipeline import make_plan
from graphc.public import Public
from graphc.runtime import autotune as tuning
from graphc.runtime import registry
from graphc.runtime.array import Array
from graphc.runtime.context import Closing, Context
from graphc.runtime.interrupts import entry_point
from graphc.runtime.ranks import group
from graphc.runtime.stacking import stacked
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan

PLANS_KEPT = 32
_T = TypeVar("_T")


class Program(Closing, Public):
    """A compiled function of a graph's inputs and params. Call it with the inputs by name."""

    _public = "close contexts graph input_names loop loop_plan plan tune"

    def __init__(
        self,
        graph: Graph,
        outputs: Any,
        updates: Mapping[str, Value],
        on: Any,
        setting: Setting,
        debug: bool = False,
    ) -> None:
        self.graph, self._debug = graph, debug
        self._store = graph.store
        self._outputs = list(trees.leaves(outputs))
        self._rebuild = trees.rebuilder(outputs)
        self._computation = Computation(
            graph.dag,
            tuple(value.node for value in self._outputs),
            {name: value.node for name, value in updates.items()},
        )
        self._signature = Signature(graph, self._computation)
        self._team: DistributedProgram | None = None
        if setting.splits_batch and isinstance(ranks := group.current(), group.ProcessGroup):
            if debug:
                raise Error(f"{user_line()}: debug works in one process, on any of its contexts")
            self._team = DistributedProgram(
                ranks, graph, self._computation, self._signature, setting, on
            )
            contexts, pins = [self._team.context], dict[str, int]()
        else:
            on = graph.store.home if on is None else on
            contexts, pins = registry.bind(on, graph.context_names)
        self._contexts = tuple(contexts)
        bound = [*contexts, *({name: contexts[number]} for name, number in pins.items())]
        self._arguments = graph, trees.like(outputs, self._outputs), updates, bound, setting, debug
        self._setting = (
            self._spread_out(setting, pins)
            if len(contexts) > 1 or self._team
            else replace(setting, splits_batch=False)
        )
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._calls: OrderedDict[Hashable, Call] = OrderedDict()
        self._scratch = Scratch()
        self._is_closed = False
        graph.programs.add(self)

    @property
    def input_names(self) -> list[str]:
        """The inputs that a call must pass."""
        return self._signature.names

    @property
    def size_names(self) -> list[str]:
        """The named sizes that `plan` must be given."""
        return list(self._signature.size_names)

    @property
    def contexts(self) -> list[Context]:
        return list(self._contexts)

    @entry_point
    def __call__(self, mapping: Mapping[str, Any] | None = None, /, **inputs: Any) -> Any:
        """Enqueue one run. The results are `Array`s, in the structure of the outputs."""
        return self._rebuild(iter(self._run(self._accept(mapping, inputs))))

    @entry_point
    def loop(self, mapping: Mapping[str, Any] | None = None, /, **inputs: Any) -> Any:
        """One run for each index of the inputs' extra first axis. The results come stacked.

        An input without that axis is the same in every step.
        """
        accepted = self._accept(mapping, inputs, unneeded=True)  # they too can count the steps
        repetition = self._signature.repetition_of({name: x.shape for name, x in accepted.items()})
        is_one_call = len(self._contexts) == 1 and not self._team and not self._debug
        if is_one_call or repetition.steps == 0:
            return self._rebuild(iter(self._run(accepted, repetition)))
        # Transfers between contexts cannot be part of a kernel or of a replayed graph.
        steps = [
            {name: x[step] if name in repetition.stacked else x for name, x in accepted.items()}
            for step in range(repetition.steps)
        ]
        with self._store.lock:
            results = self._run_as(self._team, steps) if self._team else list(map(self._run, steps))
        return self._rebuild(map(stacked, zip(*results, strict=True)))

    def plan(self, /, **sizes: int) -> Plan:
        """The kernels and memory for these named sizes. Nothing is compiled or allocated.

        Among ranks it is the plan of them all, and `batch` counts all their rows.
        """
        return self._plan(self._targets, sizes)

    def plan_of(
        self, mapping: Any, inputs: Mapping[str, Any]
    ) -> tuple[Plan, dict[str, Array | np.ndarray]]:
        """The plan that a call runs, or `loop` if an input has an axis more; and its inputs."""
        if self._team:
            raise Error(f"{user_line()}: a program that spans processes cannot run in one")
        accepted, repetition = self._accept(mapping, inputs, unneeded=True), None
        shapes = {name: x.shape for name, x in accepted.items()}
        if len(self._contexts) == 1 and self._signature.steps_in(shapes):
            repetition = self._signature.repetition_of(shapes)
        given = self._shardings(accepted) if len(self._contexts) > 1 else ()
        return self._plan_and_sizes(shapes, given, repetition)[0], accepted

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The named sizes that inputs of these shapes give."""
        return self._signature.sizes_of(shapes)

    def loop_plan(self, steps: int, /, **sizes: int) -> Plan:
        """The plan of `loop` on one context, if every input has a slice for each step."""
        repetition = Repetition(
            as_integer(steps, "the number of steps"), frozenset(self.input_names)
        )
        return self._plan([self._contexts[0].target], sizes, repetition=repetition)

    def plan_for(self, card: Card, sizes: Mapping[str, int]) -> Plan:
        """The plan if every context were such a card, with no limit to its memory."""
        names, speed = (target.name for target in self._targets), Speed.of_gpu(card)
        return self._plan([Target(name, card, speed, name, None) for name in names], sizes)

    def tune(self, /, **sizes: int) -> None:
        """Time other tiles for the matrix products. All later plans use the winners.

        No result changes by a bit.
        """
        with self._store.lock:
            if self._team:
                self._team.tune(self.plan(**sizes))
            else:
                tuning.tune(self.plan(**sizes), self._contexts)
            self._plans.clear()
            self._calls.clear()

    def close(self) -> None:
        """Free the kernels and the scratch memory. Results and params stay valid."""
        with self._store.lock:
            self._is_closed = True
            self._calls.clear()
            self._scratch.clear()
            for context in self._contexts:
                context.trim()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a copy of the graph, and makes its own plans."""
        return Program, self._arguments

    @property
    def _targets(self) -> list[Target]:
        return self._team.targets if self._team else [each.target for each in self._contexts]

    def _accept(
        self, mapping: Any, inputs: Mapping[str, Any], unneeded: bool = False
    ) -> dict[str, Array | np.ndarray]:
        if mapping is not None and not isinstance(mapping, Mapping):
            raise Error(f"{user_line()}: pass the inputs by name: {', '.join(self.input_names)}")
        return self._signature.accept(
            inputs if mapping is None else {**mapping, **inputs}, unneeded
        )

    def _run(
        self, inputs: Mapping[str, Array | np.ndarray], repetition: Repetition | None = None
    ) -> list[Array]:
        if self._team and not repetition:
            return self._run_as(self._team, [inputs])[0]
        shapes = tuple([(name, data.shape) for name, data in inputs.items()])
        given = self._shardings(inputs) if len(self._contexts) > 1 and not repetition else ()
        with self._store.lock:
            key = shapes, given, repetition
            call = _cached(self._calls, key, lambda: self._load(dict(shapes), given, repetition))
            if not self._debug or repetition:
                return call.run(inputs, self._scratch)
            plan, sizes = self._plan_and_sizes(dict(shapes), given, None)
            run = functools.partial(call.run, inputs, self._scratch)
            setting = replace(self._setting, sizes=sizes)
            return watched(run, plan, self._computation, setting, inputs, self._store)

    def _run_as(
        self, team: DistributedProgram, steps: Sequence[Mapping[str, Array | np.ndarray]]
    ) -> list[list[Array]]:
        def load() -> Call:
            sizes = dict(share.sizes)
            plan = make_plan(self._computation, team.setting(sizes, share.rows), team.targets)
            return team.load(plan, self._output_types(sizes))

        with self._store.lock:
            self._check_open()
            share = team.meet(steps)
            call = _cached(self._calls, share, load)
            return [call.run(inputs, self._scratch) for inputs in steps]

    def _spread_out(self, setting: Setting, pins: Mapping[str, int]) -> Setting:
        """Several contexts are used by sharding if anything asks for it, and else by placement."""
        graph, live = self.graph, self._computation.live_nodes()
        has_hints = any(isinstance(graph.dag[node].op, Shard) for node in live)
        if setting.splits_batch and not has_hints and BATCH not in self.size_names:
            problem = f"no size is named {BATCH!r}, so every context will do all the work"
            warn(f"{user_line()}: {problem}")
        shapes = {name: value.shape for name, value in graph.inputs.items() if setting.splits_batch}
        axes = {name: shape.index(BATCH) for name, shape in shapes.items() if BATCH in shape}
        setting = replace(setting, axes={**axes, **graph.stored_axes})
        if has_hints or setting.splits_batch:
            return replace(setting, is_sharded=True)
        return replace(setting, pins=pins)

    def _shardings(
        self, inputs: Mapping[str, Array | np.ndarray]
    ) -> tuple[tuple[str, Sharding], ...]:
        """Inputs that are spread over the contexts stay so, unless pins call them elsewhere."""
        return tuple(
            (name, data.spread.split or REPLICATED)
            for name, data in inputs.items()
            if isinstance(data, Array)
            and data.spread.contexts == self._contexts
            and not self._setting.pins
            and (data.spread.split or not self._setting.is_sharded)
        )

    def _plan(
        self,
        targets: Sequence[Target],
        sizes: Mapping[str, int],
        given: tuple[tuple[str, Sharding], ...] = (),
        repetition: Repetition | None = None,
    ) -> Plan:
        sizes, setting = self._signature.checked_sizes(sizes), self._setting
        is_sharded = setting.is_sharded or bool(given)
        setting = replace(setting, sizes=sizes, given=dict(given), is_sharded=is_sharded)
        if repetition:
            setting = Setting(sizes, setting.training, setting.precision, repetition=repetition)
        elif self._team:
            setting = self._team.setting(sizes)
        with self._store.lock:
            # Winners change only in `tune`, which clears the plans.
            hardware = (replace(target, winners=None) for target in targets)
            key = *hardware, *sizes.values(), given, repetition
            return _cached(self._plans, key, lambda: make_plan(self._computation, setting, targets))

    def _load(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        given: tuple[tuple[str, Sharding], ...],
        repetition: Repetition | None,
    ) -> Call:
        plan, sizes = self._plan_and_sizes(shapes, given, repetition)
        types = self._output_types(sizes, (repetition.steps,) if repetition else ())
        return Call(plan, self._contexts[: len(plan.targets)], types, self._store)

    def _plan_and_sizes(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        given: tuple[tuple[str, Sharding], ...],
        repetition: Repetition | None,
    ) -> tuple[Plan, dict[str, int]]:
        self._check_open()
        targets = self._targets
        if repetition:
            targets = targets[:1]
            shapes = {
                name: x[1:] if name in repetition.stacked else x for name, x in shapes.items()
            }
        sizes = self._signature.sizes_of(shapes)
        return self._plan(targets, sizes, given, repetition), sizes

    def _output_types(
        self, sizes: Mapping[str, int], leading: tuple[int, ...] = ()
    ) -> list[TensorType]:
        return [
            TensorType((*leading, *(dims.evaluate(x, sizes) for x in value.shape)), value.dtype)
            for value in self._outputs
        ]

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error(f"{user_line()}: the program is closed")


def _cached(cache: OrderedDict[Hashable, _T], key: Hashable, make: Callable[[], _T]) -> _T:
    if key in cache:
        cache.move_to_end(key)
    else:
        cache[key] = make()
        if len(cache) > PLANS_KEPT:
            cache.popitem(last=False)
    return cache[key]
