"""Running a program in one process: finding the plan for a call's inputs, and loading it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphc.artifact import Artifact, Schedule, Use
from graphc.errors import Error
from graphc.ir.dtypes import DType
from graphc.ir.sharding import REPLICATED, Sharding
from graphc.ir.site import user_line, warn
from graphc.ir.types import as_count
from graphc.model.call import CallMemory, LoadedPlan
from graphc.model.dynamic import DynamicSizes, TrueSizes
from graphc.model.plan_cache import StoredPlan
from graphc.model.plans import LruCache, PlanCache, key_of
from graphc.model.signature import Inputs, Signature
from graphc.model.store import Store
from graphc.passes.specialize import Repetition, Setting
from graphc.pipeline import make_plan
from graphc.runtime import autotune
from graphc.runtime.array import Array
from graphc.runtime.context import Context
from graphc.runtime.progress import shown_as
from graphc.runtime.stacking import stacked
from graphc.runtime.targets import targets_of
from graphc.runtime.worker import Worker
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan
from graphc.schedule.spmd_plan import SpmdPlan
from graphc.schedule.unrolling import unrolled

Shardings = tuple[tuple[str, Sharding], ...]  # of the inputs that are spread already
_Planner = Callable[[Setting, Sequence[Target]], Plan]
_PLAIN = Array, np.ndarray
_SHAPES_KEPT = 4096
_PLANS_BEFORE_WARNING = 5
_MOST_UNROLLED, _MOST_UNROLLED_STEPS, _MOST_UNROLLED_BYTES = 32, 2048, 64 << 20


class _PaddedCall(NamedTuple):
    key: Hashable  # of the setting
    setting: Setting
    true: TrueSizes


class _LastCall(NamedTuple):
    types: list[tuple[str, tuple[int, ...], DType]]  # of the inputs, by name
    loaded: LoadedPlan
    true: TrueSizes | None


class Runner:
    """Plans, loads and runs a program on the contexts of one process."""

    _repeats_calls = True  # or else each goes through `run`

    def __init__(
        self,
        signature: Signature,
        setting: Setting,
        contexts: Sequence[Context],
        store: Store,
        dynamic: DynamicSizes | None = None,
    ) -> None:
        self.contexts, self._store = tuple(contexts), store
        self._signature, self._setting = signature, setting
        self._plans, self._loaded = PlanCache(), LruCache[LoadedPlan]()
        self._asked = self._dynamic = dynamic  # `cover` adds to what was asked for
        self._padded_calls = LruCache[_PaddedCall](_SHAPES_KEPT)
        self._loop_lengths = LruCache[int]()  # the steps in a call of `_run_unrolled`
        self._planned_ahead: dict[Hashable, Schedule] = {}  # by the key of the setting
        self._predictions = LruCache[float]()
        self._exact_sizes: list[Mapping[str, int]] = []  # of the first few plans
        self._last: _LastCall | None = None
        self.memory = CallMemory()
        self._refusal: str | None = None  # why it is closed

    @property
    def targets(self) -> list[Target]:
        return targets_of(self.contexts)

    @property
    def _is_alone(self) -> bool:
        return len(self.contexts) == 1

    def run_again(self, given: Mapping[str, Any]) -> list[Array] | None:
        """Enqueue a call whose inputs are just like the last one's, and so need no other checks."""
        with self._store.lock:
            if self._last is None:
                return None
            types, loaded, true = self._last
            if len(given) != len(types):
                return None
            for name, shape, dtype in types:
                data: Any = given.get(name)
                if type(data) not in _PLAIN or data.shape != shape or data.dtype != dtype:
                    return None
            return loaded.run(given, self.memory, true)

    def run(self, inputs: Inputs, repetition: Repetition | None = None) -> list[Array]:
        """Enqueue one call, which with a `repetition` is a whole loop."""
        shapes = tuple([(name, data.shape) for name, data in inputs.items()])
        with self._store.lock:
            self._last, true = None, None
            if self._dynamic:
                key, setting, true = self._padded_calls.lookup(
                    (shapes, repetition),
                    lambda: self._padded(self._exact_setting(inputs, repetition)),
                )
                loaded = self._loaded.lookup(key, lambda: self._load(setting))
            else:
                key = shapes, self._given(inputs, repetition), repetition
                loaded = self._loaded.lookup(
                    key, lambda: self._load(self._exact_setting(inputs, repetition))
                )
            if self._repeats_calls and len(self.contexts) == 1 and repetition is None:
                types = [(name, data.shape, data.dtype) for name, data in inputs.items()]
                self._last = _LastCall(types, loaded, true)
            return loaded.run(inputs, self.memory, true)

    def loop(self, inputs: Inputs, repetition: Repetition) -> list[Array]:
        """Enqueue a loop, as one call if it can be. Returns the results, stacked."""
        if self._is_alone or repetition.steps == 0:
            return self.run(inputs, repetition)
        with self._store.lock:
            return stacked(self._run_unrolled(inputs, repetition), repetition.steps, True)

    def prepare(self) -> None:
        """Plan and compile for a first call that has no named sizes. No device is touched."""
        with self._store.lock:
            schedule = self._schedule_to_load(self._setting_of({}, (), None))
            self.contexts[0].compile_all(schedule.functions_of(schedule.steps))

    def plan_ahead(self, sizes: Mapping[str, int], repetition: Repetition | None) -> None:
        """Plan for the first call, and start nvcc on the idle processors without waiting for it."""
        with self._store.lock:
            is_first = not (self._loaded or self._planned_ahead)
            if is_first and self._is_alone and self.contexts[0].runs_cuda:
                setting = self._serving(self._setting_of(sizes, (), repetition))
                self._planned_ahead = {key_of(setting): self._schedule_to_load(setting)}

    def cover(self, largest: Mapping[str, int], steps: int | None) -> None:
        """Serve all sizes up to the `largest`, and all loops up to so many `steps`, by one plan."""
        dynamic = self._asked
        if largest or steps:
            computation = self._signature.computation
            dynamic = (dynamic or DynamicSizes({})).covering(largest, steps, computation)
        with self._store.lock:
            if dynamic != self._dynamic:
                self._dynamic, self._last = dynamic, None
                self._padded_calls.clear()

    def plan(
        self,
        sizes: Mapping[str, int],
        targets: Sequence[Target] | None = None,
        repetition: Repetition | None = None,
    ) -> Plan:
        """Return the plan for these named sizes, by default on the runner's own targets."""
        setting = self._serving(self._setting_of(sizes, (), repetition))
        return self._plan(setting, targets or self._targets_of(setting))

    def plan_of(self, inputs: Inputs, repetition: Repetition | None = None) -> Plan:
        """Return the plan that `run` uses for these arguments."""
        setting = self._serving(self._exact_setting(inputs, repetition))
        return self._plan(setting, self._targets_of(setting))

    def true_sizes(self, inputs: Inputs, repetition: Repetition | None) -> TrueSizes | None:
        """Return what a call needs beside `plan_of` these arguments, if that is padded."""
        return self._padded(self._exact_setting(inputs, repetition)).true if self._dynamic else None

    def predicted_seconds(self, sizes: Mapping[str, int]) -> float:
        """Return the `predicted_seconds` of a plan, without making it if the cache knows them."""
        setting = self._setting_of(sizes, (), None)
        setting = self._asked.applied_to(setting) if self._asked else setting
        stored = functools.partial(self._stored, setting, self.targets, self._plan)
        with self._store.lock:
            return self._predictions.lookup(key_of(setting), lambda: stored().predicted_seconds())

    def exported(
        self, sizes: Mapping[str, int], repetition: Repetition | None, targets: Sequence[Target]
    ) -> tuple[Setting, list[Artifact]]:
        """Return an artifact for each target. Of a dynamic size, `sizes` may give the bound."""
        self._check_open()
        bounds = self._asked.bounds if self._asked else {}
        own = {name: most for name, most in bounds.items() if most is not None}
        setting = self._setting_of({**own, **sizes}, (), repetition)
        if self._asked:
            self._asked.applied_to(setting)  # which refuses a size over its bound
            given = (each for each in setting.sizes.items() if each[0] in bounds)
            most = {name: as_count(size, f"the bound of {name!r}") for name, size in given}
            steps = repetition.steps if repetition else None
            setting = DynamicSizes(most, steps).applied_to(setting)
        return setting, [self._stored(setting, [x], self._plan).artifact() for x in targets]

    @shown_as("tuning")
    def tune(self, sizes: Mapping[str, int]) -> None:
        with self._store.lock:
            self._autotune(self.plan(sizes))
            self._plans.clear()
            self._loaded.clear()
            self._last = None

    def close(self, reason: str = "the program is closed") -> None:
        with self._store.lock:
            self._refusal = reason
            self._planned_ahead.clear()
            self._loaded.clear()
            self._last = None
            self.memory.clear()
            for context in self.contexts:
                context.trim()

    def _run_unrolled(self, inputs: Inputs, repetition: Repetition) -> Iterator[list[Array]]:
        """Yield the results of calls that each make several steps, by the plan of one."""
        setting, true = self._step_setting(inputs, repetition), None
        if self._dynamic:
            _, setting, true = self._padded(setting)
            true = true.with_steps(repetition.stacked)
        schedule = functools.cache(lambda: self._schedule_to_load(setting))
        key, start = (key_of(setting), repetition.stacked), 0
        most = self._loop_lengths.lookup(key, lambda: self._steps_at_once(schedule()))

        def load(count: int) -> LoadedPlan:
            return self._load(setting, unrolled(schedule(), count, repetition.stacked), True)

        while left := repetition.steps - start:
            count = next(n for n in (most, 4, 1) if n <= min(left, most))
            loaded = self._loaded.lookup((key, count), functools.partial(load, count))
            steps = slices(inputs, repetition, slice(start, start + count))
            yield loaded.run(steps, self.memory, true)
            start += count

    def _step_setting(self, inputs: Inputs, repetition: Repetition) -> Setting:
        """Return the exact setting of one of a loop's steps."""
        return self._exact_setting(slices(inputs, repetition, 0), None)

    def _steps_at_once(self, schedule: Schedule) -> int:
        nbytes = max(schedule.nbytes(use=Use.INPUT) + schedule.nbytes(use=Use.OUTPUT), 1)
        limits = _MOST_UNROLLED_STEPS // len(schedule.steps), _MOST_UNROLLED_BYTES // nbytes
        return max(min(_MOST_UNROLLED, *limits), 1)

    @shown_as("compiling")
    def _load(
        self, setting: Setting, schedule: Schedule | None = None, is_loop: bool = False
    ) -> LoadedPlan:
        schedule = schedule or self._planned_ahead.pop(key_of(setting), None)
        schedule, targets = schedule or self._schedule_to_load(setting), self._targets_of(setting)
        replan = functools.partial(make_plan, self._signature.computation, setting, targets)
        is_joint = is_loop or setting.is_sharded  # in parts, these are bound by the host
        contexts = self.contexts[: len(targets)]
        return LoadedPlan(schedule, contexts, self._store, replan, is_joint=is_joint)

    @shown_as("compiling")
    def _schedule_to_load(self, setting: Setting) -> Schedule:
        self._check_open()
        self._note_sizes(setting.sizes)
        self._draw_ahead(targets := self._targets_of(setting))
        schedule = self._schedule(setting, targets, self._plan_and_start_compiling)
        return schedule.joined if isinstance(schedule, SpmdPlan) else schedule

    def _draw_ahead(self, targets: Sequence[Target]) -> None:
        """Start on the initial values, unless they are so large that the plan will be refused."""
        store, names = self._store, self._signature.state_names
        nbytes = sum(store.variables[name].type.nbytes for name in names)
        if self.contexts[0].runs_cuda and nbytes <= sum(x.memory_limit or 0 for x in targets):
            store.draw_ahead(names)

    def _plan_and_start_compiling(self, setting: Setting, targets: Sequence[Target]) -> Plan:
        """Write the kernels that take longest first, so that nvcc has them while the rest are."""
        plan = self._plan(setting, targets)

        def start() -> None:
            for code in sorted(plan.codes, key=lambda x: (-x.expansion, -x.argument_count)):
                self.contexts[0].compile_ahead(code.rendered())

        if self.contexts[0].runs_cuda and len({target.card.arch for target in targets}) == 1:
            Worker("rendering").shielded(start)
        return plan

    def _note_sizes(self, sizes: Mapping[str, int]) -> None:
        """Warn once, if exact plans keep being made."""
        seen = self._exact_sizes
        if len(seen) < _PLANS_BEFORE_WARNING and sizes not in seen:
            seen.append(sizes)
            varying = [name for name in sizes if len({each[name] for each in seen}) > 1]
            if len(seen) == _PLANS_BEFORE_WARNING:
                warn(
                    f"{user_line()}: this program is being compiled for the {len(seen)}th time, as"
                    f" each new value of {' or '.join(map(repr, varying))} needs a plan of its own."
                    f" With compile(..., dynamic={varying}) they share plans"
                )

    def _serving(self, exact: Setting) -> Setting:
        """Return the setting of the plan that serves these exact sizes."""
        if self._dynamic is None:
            return exact
        padded = self._dynamic.applied_to(exact)
        self._signature.check_fit(exact.sizes)
        return padded

    def _padded(self, exact: Setting) -> _PaddedCall:
        padded = self._serving(exact)
        return _PaddedCall(key_of(padded), padded, self._signature.true_sizes(exact, padded))

    def _schedule(self, setting: Setting, targets: Sequence[Target], make: _Planner) -> Schedule:
        """Return the artifact, from the cache if it is there. `cpu` needs the plan itself."""
        if all(context.runs_cuda for context in self.contexts[: len(targets)]):
            return self._stored(setting, targets, make).artifact()
        return make(setting, targets)

    def _stored(self, setting: Setting, targets: Sequence[Target], make: _Planner) -> StoredPlan:
        computation = self._signature.computation
        return StoredPlan(computation, setting, targets, lambda: make(setting, targets))

    @shown_as("planning")
    def _plan(self, setting: Setting, targets: Sequence[Target]) -> Plan:
        with self._store.lock:
            return self._plans.plan(self._signature.computation, setting, targets)

    def _targets_of(self, setting: Setting) -> list[Target]:
        return targets_of(self.contexts[:1]) if setting.repetition else self.targets

    def _exact_setting(self, inputs: Inputs, repetition: Repetition | None) -> Setting:
        self._check_open()
        given = self._given(inputs, repetition)
        stacks = repetition.stacked if repetition else ()
        shapes = {name: x.shape[1:] if name in stacks else x.shape for name, x in inputs.items()}
        return self._setting_of(self._signature.sizes_of(shapes), given, repetition)

    def _setting_of(
        self, sizes: Mapping[str, int], given: Shardings, repetition: Repetition | None
    ) -> Setting:
        sizes = self._signature.checked_sizes(sizes)
        if repetition:
            return self._setting.alone(sizes, repetition)
        return self._setting_for(sizes, given)

    def _autotune(self, plan: Plan) -> None:
        autotune.tune(plan, self.contexts)

    def _setting_for(self, sizes: Mapping[str, int], given: Shardings) -> Setting:
        is_sharded = self._setting.is_sharded or bool(given)
        return replace(self._setting, sizes=sizes, given=dict(given), is_sharded=is_sharded)

    def _given(self, inputs: Inputs, repetition: Repetition | None) -> Shardings:
        """Return how inputs are spread over the contexts. They stay so, unless pins move them."""
        if len(self.contexts) == 1 or repetition or self._dynamic:
            return ()
        return tuple(
            (name, data.spread.split or REPLICATED)
            for name, data in inputs.items()
            if isinstance(data, Array)
            and data.spread.contexts == self.contexts
            and not self._setting.pins
            and (data.spread.split or not self._setting.is_sharded)
        )

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise Error(f"{user_line()}: {self._refusal}")


def slices(inputs: Inputs, repetition: Repetition, steps: int | slice) -> Inputs:
    """Return the inputs of one of a loop's steps, or of several."""
    return {name: x[steps] if name in repetition.stacked else x for name, x in inputs.items()}
