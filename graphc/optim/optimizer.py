"""What all optimizers share: finding the params, their gradients and their state."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from graphc.autodiff.reverse import gradients
from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.arguments import typed
from graphc.ir.site import Site, user_line
from graphc.ir.state import Role
from graphc.ir.types import TensorType
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.reduce import wide_float
from graphc.optim.clipping import clip_grad_norm
from graphc.optim.gradients import Gradient
from graphc.public import Public


class Slots:
    """One param's optimizer state. It is keyed by param and slot, whichever optimizer asks."""

    def __init__(self, param: Value, name: str, gradient: Gradient) -> None:
        self._gradient = gradient
        self.updates: dict[Value, Value] = {}
        self._graph, self._prefix = param.graph, f"{Role.OPTIMIZER.value}{name}/"
        self._type = TensorType(param.shape, dtypes.widened(param.dtype))

    def __getitem__(self, slot: str) -> Value:
        """Return a slot's value before this step: an array like the param, which starts at zero."""
        return self._gradient.read(self._state(slot))

    def update(self, slot: str, new: Value) -> Value:
        self.updates[self._state(slot)] = self._gradient.write(self._state(slot), new)
        return new

    def step(self) -> Value:
        """Count this step, and return its number, from 1."""
        count = self._graph.state(self._prefix + "step", TensorType((), dtypes.INT64), 0)
        self.updates[count] = count + 1
        return self.updates[count]

    def _state(self, slot: str) -> Value:
        return self._graph.state(self._prefix + slot, self._type, 0)


class Optimizer(ABC, Public):
    """The base class of optimizers, which build the `updates` that `graphc.compile` takes.

    `lr` is a number, or a scalar value such as an input, so a schedule costs no recompile.
    With `max_grad_norm`, the gradients are first clipped by their joint norm. With `lazy`, a table
    whose gradient comes from lookups alone changes only in the rows that were looked up.
    """

    _public = "apply_gradients minimize"

    def __init__(
        self, lr: float | Value, max_grad_norm: float | None = None, lazy: bool = False
    ) -> None:
        self.lazy = bool(lazy)
        if isinstance(lr, Value) and lr.shape != ():
            raise Error(f"{user_line()}: lr must be a scalar, not {lr.type}")
        self.lr = lr if isinstance(lr, Value) else checked_number("lr", lr)
        self.max_grad_norm = (
            None if max_grad_norm is None else checked_number("max_grad_norm", max_grad_norm)
        )

    @property
    def rests_at_zero(self) -> bool:
        """Whether a gradient of zero changes nothing, so that a row-sparse update is exact."""
        return False

    @abstractmethod
    def step(self, param: Value, gradient: Value, lr: Any, slots: Slots) -> Value:
        """Return the param's new value after one step. 16-bit params arrive as float32."""

    @typed
    def minimize(
        self, loss: Value, params: Iterable[Value | str] | None = None
    ) -> dict[Value, Value]:
        """Return the updates of one step down `loss`, for the trainable params it depends on."""
        site = Site("minimize", user_line())
        if not isinstance(loss, Value):
            raise site.error(f"the loss must be a value of a graph, not {type(loss).__name__}")
        graph = loss.graph
        with graph.building(site, [loss]):
            if params is None:
                params = [x for name, x in graph.states.items() if graph.variables[name].trainable]
            params = [params] if isinstance(params, Value | str) else params
            chosen = [graph[param] if isinstance(param, str) else param for param in params]
            found = gradients(loss, [x for x in chosen if graph.variables[_name_of(x)].trainable])
            if not found:
                raise Error("the loss depends on no trainable param")
        return self.apply_gradients(found)

    @typed
    def apply_gradients(self, gradients: Mapping[Value, Value]) -> dict[Value, Value]:
        """Return the updates of one step, given a mapping from params to their gradients."""
        sites, found = {}, []
        for param, dense in gradients.items():
            name = _name_of(param)
            sites[param] = Site(f"{name} update", user_line(), context=param.site.context)
            with param.graph.building(sites[param], [param, dense]):
                if dense.shape != param.shape:
                    raise Error("the gradient's shape differs from the param's")
                is_lazy = self.lazy or self.rests_at_zero
                found.append(Gradient.by_rows(dense) if is_lazy else Gradient(dense))
        clipped = [gradient.values for gradient in found]
        if self.max_grad_norm is not None and clipped:
            clipped = clip_grad_norm(clipped, self.max_grad_norm)
        updates: dict[Value, Value] = {}
        for param, gradient, values in zip(gradients, found, clipped, strict=True):
            with param.graph.building(sites[param], [param, values]):
                wide = wide_float(gradient.read(param))
                slots = Slots(param, _name_of(param), gradient)
                lr = self.lr.astype(wide.dtype) if isinstance(self.lr, Value) else self.lr
                new = self.step(wide, values.astype(wide.dtype), lr, slots)
                updates |= {param: gradient.write(param, new), **slots.updates}
        return updates


def checked_number(name: str, number: Any, below: float = math.inf) -> float:
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise Error(f"{name} must be a number, at least 0{limit}, not {number!r}")
    return float(number)


def _name_of(param: Any) -> str:
    if not isinstance(param, Value) or not isinstance(op := param.op, State):
        raise Error(f"{param!r} is not a param")
    return op.key
