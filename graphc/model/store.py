"""Where a graph's state lives, and `g.params`, the user's view of it."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.sharding import Split
from graphc.ir.state import FAULT_FLAG, Role, StateSpec
from graphc.ir.types import TensorType
from graphc.model.faults import FaultWatch
from graphc.model.replicas import Replicas
from graphc.model.transformed import TransformedParams
from graphc.runtime import forks, registry
from graphc.runtime.array import Array, Spread, accepted, array, buffers_for, duplicate, joined
from graphc.runtime.context import Buffer, Context
from graphc.runtime.interrupts import entry_point
from graphc.runtime.progress import shown_as
from graphc.runtime.worker import Future, Worker

_BINDINGS_KEPT = 16


@dataclass(frozen=True, eq=False)
class StateNeeds:
    """The state that a plan uses: each name, its placement, and whether it is updated."""

    items: Sequence[tuple[str, Spread, bool]]


class _Held(NamedTuple):
    """A piece of state. It is replaced in one assignment, which no interrupt can divide."""

    spread: Spread
    buffers: list[Buffer]
    lent: list[weakref.ref[Buffer]]  # the views of them that arrays have


class Store:
    """The buffers of each piece of state, made on first use and moved to where they are needed."""

    def __init__(self, variables: dict[str, StateSpec]) -> None:
        variables[FAULT_FLAG] = StateSpec(
            TensorType((), dtypes.INT32), lambda: np.zeros((), np.int32)
        )
        self.variables = variables
        self.lock = threading.RLock()
        self.home: Sequence[Context] | None = None  # where a program last used the state
        self.notes: dict[str, str] = {}  # saved with the state, such as how its data was encoded
        self.aliases: dict[str, str] = {}  # the further names of tied params, each with its first
        self.enqueuer = Worker("enqueueing")  # of the calls that take several launches
        self._refusal: str | None = None  # why the state is gone
        self._held: dict[str, _Held] = {}
        self._bound: dict[StateNeeds, list[Buffer]] = {}  # good until a buffer is replaced or lent
        self._drawn: dict[str, Future[np.ndarray]] = {}
        self.transformed = TransformedParams()
        self.faults = FaultWatch(self)
        self.replicas: Replicas | None = None  # once a program spans several ranks
        forks.guard(self)

    @property
    def contexts(self) -> set[Context]:
        """The contexts that hold any of the state."""
        return {context for held in self._held.values() for context in held.spread.contexts}

    @property
    def param_names(self) -> list[str]:
        return [name for name in self.variables if Role.of(name) is Role.PARAM]

    def settle(self) -> None:
        """Wait until a call that was interrupted is all enqueued."""
        if self.enqueuer.is_busy:
            self.enqueuer.mark().wait()

    def sync(self) -> None:
        """Wait for all the work on the contexts that hold any of the state."""
        self.settle()
        for context in self.contexts:
            context.sync()

    def bind(self, needs: StateNeeds) -> list[Buffer]:
        """Return the state's buffers for one call, in the order of `needs`."""
        if needs not in self._bound:
            buffers = self._bind_all(needs)
            if len(self._bound) == _BINDINGS_KEPT:
                self._bound.clear()
            self._bound[needs] = buffers
        return self._bound[needs]

    def draw_ahead(self, names: Iterable[str]) -> None:
        """Start to draw the initial values that are still missing, while a plan is made."""
        worker = Worker("drawing", most_pending=sys.maxsize)
        for name in names:
            if name not in self._held and name not in self._drawn:
                self._drawn[name] = worker.submit(self.variables[name].initial)

    def initialize(self, spreads: Mapping[str, Spread]) -> None:
        """Put state that has no value yet where it will be needed, while nvcc is waited for."""
        for name, spread in () if self.replicas else spreads.items():
            if name not in self._held:
                self._hold(name, self._initial(name), spread)

    @shown_as("setting up the params")
    def _bind_all(self, needs: StateNeeds) -> list[Buffer]:
        return [buffer for need in needs.items for buffer in self._bind(*need)]

    def _bind(self, name: str, spread: Spread, is_updated: bool) -> list[Buffer]:
        held = self._held.get(name) or self._hold(name, self._initial(name), spread)
        if (present := held.spread) != spread:
            if not (is_updated or present.split or spread.split) and {*spread.contexts} <= {
                *present.contexts
            }:
                return [
                    held.buffers[present.contexts.index(context)] for context in spread.contexts
                ]
            held = self._hold(name, self._lend(name), spread)
        # An `Array` never changes, so one that is still held keeps the old buffers.
        if is_updated and any(view() for view in held.lent):
            held = self._keep(name, spread, list(map(duplicate, held.buffers)))
        return held.buffers

    @entry_point
    def read(self, name: str) -> Array:
        with self.lock:
            if self.replicas and self.replicas.is_split(name):
                return array(self.replicas.whole(name), on="cpu")  # a GPU may be too small
            self.faults.check(wait=True)
            if name not in self._held:
                self._hold(name, self._initial(name), self._default_spread())
            return self._lend(name)

    @entry_point
    def write(self, name: str, value: Any) -> None:
        type_ = self.variables[name].type
        try:
            if isinstance(data := accepted(value, type_.dtype), Array):
                data.sync()
            if data.shape != type_.shape:
                raise Error(f"the new value has shape {data.shape}")
        except Error as error:
            raise Error(f"cannot set {name!r}, which is {type_}: {error}") from None
        with self.lock:
            self._check_open()
            self.transformed.forget([name])
            if self.replicas and self.replicas.takes_over(name, lambda: np.array(data)):
                return
            if name in self._held and self.home:
                spread = self._held[name].spread
            elif isinstance(data, Array):
                spread = data.spread
                self.home = self.home or spread.contexts
            else:
                spread = self._default_spread()
            self._hold(name, data, spread)

    @entry_point
    def take(self, name: str, data: Array, on: Context | None) -> None:
        """Set state to an array that nothing else holds, with no copy. Unused state goes `on`."""
        with self.lock:
            self._check_open()
            self.transformed.forget([name])
            if self.replicas and self.replicas.takes_over(name, data.numpy):
                return
            if name in self._held and self.home:
                spread = self._held[name].spread
            else:
                spread = self._default_spread() if self.home or on is None else Spread((on,))
            self._keep(name, spread, buffers_for(data, spread))
            for context in spread.contexts:
                context.sync()  # or uploads would pile up on the host

    @entry_point
    def export(self, names: Iterable[str], save: Callable[[Iterator[Any]], None]) -> None:
        """Hand `save` these names' values, in turn and all of one moment. Among ranks, rank 0's."""
        with self.lock:
            if self.replicas:
                self.replicas.export(names, save)
                return
            self.faults.check(wait=True)
            save(self._lend(x) if x in self._held else self._initial(x) for x in names)

    def reset(self, name: str) -> None:
        """Set a piece of state back to its initial value."""
        self.transformed.forget([name])
        if not (self.replicas and self.replicas.takes_over(name, lambda: self._initial(name))):
            self.drop(name)

    def drop(self, name: str) -> None:
        """Let go of what this process holds of a piece of state."""
        self.transformed.forget([name])
        self._bound.clear()
        self._held.pop(name, None)

    def has_value(self, name: str) -> bool:
        """Whether a piece of state has been set or used, and so may not be the initial one."""
        return name in self._held

    def remove(self, name: str) -> None:
        """Forget a piece of state, and the other names that it has."""
        self.drop(name)
        self._drawn.pop(name, None)
        del self.variables[name]
        self.aliases = {alias: x for alias, x in self.aliases.items() if x != name}

    def peek(self, name: str) -> np.ndarray:
        """Return what this process holds of a piece of state, which may be a rank's shard."""
        return self._lend(name).numpy() if name in self._held else self._initial(name)

    def put(self, name: str, data: np.ndarray, split: Split | None) -> None:
        """Set what `peek` returns. The data stays on the host until a program needs it."""
        self.transformed.forget([name])
        self._hold(name, data, Spread((registry.one_context("cpu"),), split))

    def close(self) -> None:
        with self.lock:
            self.settle()
            contexts = self.contexts
            self._empty("the graph is closed")
            for context in contexts:
                context.trim()

    def abandon(self) -> None:
        self.lock, self.enqueuer = threading.RLock(), Worker("enqueueing")
        self.faults = FaultWatch(self)
        self._empty(
            "this process was forked while another thread was using the graph, so its params are"
            " not whole: fork between calls, or start processes with multiprocessing's 'spawn'"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle each param's present value as its initial one: an initializer may be a lambda."""
        variables, present = dict[str, StateSpec](), dict[str, np.ndarray]()
        with self.lock:
            self._check_open()
            for name, variable in self.variables.items():
                role = Role.of(name)
                first = self.read(name).numpy() if role is Role.PARAM else variable.initial()
                variables[name] = replace(variable, initial=_picklable_initial(first))
                if role in (Role.OPTIMIZER, Role.RANDOM) and name in self._held:
                    present[name] = self.read(name).numpy()
        return Store, (variables,), (present, self.home, self.notes, self.aliases)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        present, self.home, self.notes, self.aliases = state
        for name, data in present.items():
            self.put(name, data, None)

    def _empty(self, refusal: str) -> None:
        self._refusal = refusal
        self.transformed.forget()
        for each in (self._bound, self._held, self._drawn):
            each.clear()

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise Error(self._refusal)

    def _initial(self, name: str) -> np.ndarray:
        self._check_open()
        drawn = self._drawn.pop(name, None)
        return self.variables[name].initial() if drawn is None else drawn.result()

    def _default_spread(self) -> Spread:
        return Spread((self.home[0] if self.home else registry.one_context("cpu"),))

    def _hold(self, name: str, data: Array | np.ndarray, spread: Spread) -> _Held:
        return self._keep(name, spread, buffers_for(data, spread, copy=True))

    def _keep(self, name: str, spread: Spread, buffers: list[Buffer]) -> _Held:
        for buffer in buffers:
            buffer.failures = self.faults.failed_updates
        self._bound.clear()
        self._held[name] = _Held(spread, buffers, [])
        return self._held[name]

    def _lend(self, name: str) -> Array:
        self.settle()
        self._bound.clear()
        (spread, buffers, lent), type_ = self._held[name], self.variables[name].type
        earlier = [view() for view in lent] or [None] * len(buffers)
        views = [view or x.view(0, x.nbytes) for view, x in zip(earlier, buffers, strict=True)]
        lent[:] = list(map(weakref.ref, views))
        pairs = zip(views, spread.shapes(type_.extents), strict=True)
        shards = [Array(x, shape, type_.dtype, x.context.record()) for x, shape in pairs]
        return joined(shards, spread.split)


def _picklable_initial(data: np.ndarray) -> Callable[[], np.ndarray]:
    """Return an initializer of `data`. A broadcast number, such as a zero, stays one number."""
    distinct = data[(..., *(slice(None if stride else 1) for stride in data.strides))]
    return functools.partial(np.broadcast_to, distinct, data.shape)


class Params(MutableMapping[str, Array]):
    """A graph's params by name. Assigning to one sets it for all the graph's programs."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __getitem__(self, name: str) -> Array:
        return self._store.read(self._known(name))

    def __setitem__(self, name: str, value: Any) -> None:
        self._store.write(self._known(name), value)

    def __delitem__(self, name: str) -> NoReturn:
        raise Error("a param cannot be removed from its graph")

    def __iter__(self) -> Iterator[str]:
        return iter([*self._store.param_names, *self._store.aliases])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        is_state = isinstance(name, str) and name in self._store.variables
        return Role.of(str(name)) is Role.PARAM if is_state else name in list(self._store.aliases)

    def update(self, other: Any = (), /, **named: Any) -> None:
        try:
            values = dict(other, **named)
        except (TypeError, ValueError):
            raise Error(f"expected arrays by their names, not {type(other).__name__}") from None
        super().update(values)

    def get(self, name: str, default: Any = None) -> Any:
        return self._store.read(self._known(name)) if name in self else default

    def __repr__(self) -> str:
        types: Mapping[str, StateSpec] = self._store.variables
        return f"Params({', '.join(f'{x}: {types[self._known(x)].type}' for x in self)})"

    def _known(self, name: str) -> str:
        if name not in self:
            raise unknown("param", name, self)
        return self._store.aliases.get(name, name)
