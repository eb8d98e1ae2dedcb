"""`compile`, and the `Program` that it returns."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphc.card import Card
from graphc.errors import Error, unknown
from graphc.ir import dims
from graphc.ir.dag import Computation
from graphc.ir.dtypes import DType
from graphc.ir.site import Site, user_line
from graphc.model.graph import Graph
from graphc.model.signature import Signature
from graphc.ops.creation import State
from graphc.ops.promotion import as_value
from graphc.ops.value import Value
from graphc.runtime.array import Array
from graphc.runtime.context import VECTOR_ALIGNMENT, Buffer, Closing, Executable
from graphc.runtime.registry import one_context
from graphc.schedule.plan import Plan
from graphc.schedule.planner import make_plan

PLANS_KEPT = 32
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Loaded:
    plan: Plan
    executable: Executable
    constants: Buffer
    outputs: list[tuple[tuple[int, ...], DType, int]]  # shape, dtype and bytes


class Program(Closing):
    """A compiled function of a graph's inputs and params. Call it with the inputs by name."""

    def __init__(
        self, graph: Graph, outputs: Any, updates: Mapping[str, Value], on: Any, training: bool
    ) -> None:
        self.graph = graph
        self._store = graph.store
        self._context = one_context(graph.store.home if on is None else on)
        self._training = training
        self._outputs = list(_leaves(outputs))
        self._rebuild = _rebuilder(outputs)
        self._computation = Computation(
            graph.dag,
            tuple(value.node for value in self._outputs),
            {name: value.node for name, value in updates.items()},
        )
        self._signature = Signature(graph, self._computation)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._loaded: OrderedDict[Hashable, _Loaded] = OrderedDict()
        self._scratch: Buffer | None = None  # one for all plans, since calls run one after another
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
    def contexts(self) -> list[Any]:
        return [self._context]

    def __call__(self, mapping: Mapping[str, Any] | None = None, /, **inputs: Any) -> Any:
        """Enqueue one run. The results are `Array`s, in the structure of the outputs."""
        if mapping is not None:
            if not isinstance(mapping, Mapping):
                raise Error(
                    f"{user_line()}: pass the inputs by name: {', '.join(self.input_names)}"
                )
            inputs = {**mapping, **inputs}
        accepted = self._signature.accept(inputs, self._context)
        shapes = tuple([(name, data.shape) for name, data in accepted.items()])
        with self._store.lock:
            loaded = _cached(self._loaded, shapes, lambda: self._load(dict(shapes)))
            return self._rebuild(iter(self._run(loaded, accepted)))

    def plan(self, /, **sizes: int) -> Plan:
        """The kernels and memory for these named sizes. Nothing is compiled or allocated."""
        return self.plan_for(self._context.card, sizes)

    def plan_for(self, card: Card, sizes: Mapping[str, int]) -> Plan:
        sizes = self._signature.checked_sizes(sizes)
        arguments = self._computation, sizes, self._training, self._context.name, card
        with self._store.lock:
            return _cached(self._plans, (card, *sizes.values()), lambda: make_plan(*arguments))

    def close(self) -> None:
        """Free the kernels and the scratch memory. Results and params stay valid."""
        with self._store.lock:
            self._is_closed = True
            self._loaded.clear()
            self._scratch = None
            self._context.close()

    def _load(self, shapes: Mapping[str, tuple[int, ...]]) -> _Loaded:
        if self._is_closed:
            raise Error(f"{user_line()}: the program is closed")
        sizes = self._signature.sizes_of(shapes)
        plan = self.plan(**sizes)
        self._store.faults.learn(plan.faults)
        outputs = []
        for value in self._outputs:
            shape = tuple(dims.evaluate(size, sizes) for size in value.shape)
            outputs.append((shape, value.dtype, math.prod(shape) * value.dtype.itemsize))
        return _Loaded(
            plan, self._context.load(plan), self._context.upload(plan.constants), outputs
        )

    def _run(self, loaded: _Loaded, accepted: Mapping[str, Array | np.ndarray]) -> list[Array]:
        plan, context, faults = loaded.plan, self._context, self._store.faults
        # Unguarded updates may not start until the earlier calls are known to be sound.
        faults.check(wait=bool(plan.updated) and not plan.faults)
        flags = [context.allocate(4), faults.signal(context)] if plan.faults else []
        regions = [self._on_device(accepted[name]) for name in plan.inputs]
        regions += self._store.bind(plan.states, plan.updated, context)
        results = [context.allocate(nbytes) for _, _, nbytes in loaded.outputs]
        if self._scratch is None or self._scratch.nbytes < plan.scratch_bytes:
            self._scratch = None  # released first, so that both need not fit
            self._scratch = context.allocate(plan.scratch_bytes)
        event = loaded.executable.run([*regions, *results, *flags, loaded.constants, self._scratch])
        check = faults.follow(flags[0], event) if flags else None
        return [
            Array(buffer, shape, dtype, event, check)
            for buffer, (shape, dtype, _) in zip(results, loaded.outputs, strict=True)
        ]

    def _on_device(self, data: Array | np.ndarray) -> Buffer:
        if not isinstance(data, Array):
            return self._context.upload(data)
        is_aligned = data.buffer.address % VECTOR_ALIGNMENT == 0
        return data.buffer if is_aligned else self._context.duplicate(data.buffer)


def compile(
    outputs: Any,
    *,
    updates: Mapping[Any, Any] | None = None,
    on: Any = None,
    training: bool | None = None,
) -> Program:
    """A program that computes `outputs` and gives each param in `updates` its new value.

    `outputs` is a value, or a tuple, list or dict of them. Outputs and updates all read the old
    params. `training` switches on dropout, and defaults to whether there are updates.
    """
    site = Site("compile", user_line())
    if not isinstance(updates := {} if updates is None else updates, Mapping):
        raise site.error("updates must map params to their new values")
    if strays := [leaf for leaf in _leaves(outputs) if not isinstance(leaf, Value)]:
        raise site.error(f"an output must be a value of a graph, not {type(strays[0]).__name__}")
    values = [x for x in (*_leaves(outputs), *updates, *updates.values()) if isinstance(x, Value)]
    if not values or not isinstance(graph := values[0].graph, Graph):
        raise site.error("there is nothing to compute")
    if any(value.graph is not graph for value in values):
        raise site.error("the values belong to different graphs")
    with graph.building(site):
        checked = dict(_checked_update(graph, param, new) for param, new in updates.items())
    return Program(graph, outputs, checked, on, bool(updates if training is None else training))


def _checked_update(graph: Graph, param: Any, new: Any) -> tuple[str, Value]:
    if isinstance(param, str):
        if param not in graph.states:
            raise unknown("param", param, graph.params)
        param = graph.states[param]
    if not isinstance(param, Value) or not isinstance(op := param.op, State):
        raise Error(f"only params can be updated, not {param!r}")
    new = new if isinstance(new, Value) else as_value(new, param, param.dtype)
    if new.type != param.type:
        raise Error(f"{op.key!r} is {param.type}, but its update is {new.type}")
    return op.key, new


def _cached(cache: OrderedDict[Hashable, _T], key: Hashable, make: Callable[[], _T]) -> _T:
    if key in cache:
        cache.move_to_end(key)
    else:
        cache[key] = make()
        if len(cache) > PLANS_KEPT:
            cache.popitem(last=False)
    return cache[key]


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(branch)
    elif tree is not None:
        yield tree


def _rebuilder(tree: Any) -> Callable[[Iterator[Array]], Any]:
    """A function that puts leaves back into the structure of `tree`."""
    if isinstance(tree, Mapping):
        named = {key: _rebuilder(branch) for key, branch in tree.items()}
        return lambda leaves: {key: rebuild(leaves) for key, rebuild in named.items()}
    if isinstance(tree, list | tuple):
        branches, kind = list(map(_rebuilder, tree)), getattr(tree, "_make", type(tree))
        return lambda leaves: kind([rebuild(leaves) for rebuild in branches])
    return (lambda leaves: None) if tree is None else next
