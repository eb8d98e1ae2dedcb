"""What all optimizers share: finding the params, their gradients and their settings."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, TypeAlias

from graphc.autodiff.reverse import gradients
from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.arguments import typed
from graphc.ir.site import Site, user_line
from graphc.ir.types import as_count
from graphc.ops.core import Builder, Value
from graphc.ops.params import selected_params
from graphc.ops.passing import where
from graphc.ops.promotion import as_value
from graphc.ops.reduce import wide_float
from graphc.optim.accumulation import GradientAccumulator
from graphc.optim.clipping import clip_grad_norm
from graphc.optim.ema import update_ema
from graphc.optim.gradients import Gradient
from graphc.optim.settings import checked_number
from graphc.optim.slots import Slots, name_of
from graphc.public import Public

Rate: TypeAlias = float | Value | Callable[[Value], Any]

_OF_ALL_GROUPS = "max_grad_norm param_groups accumulation_steps ema_decay master_weights".split()


@dataclass(eq=False)
class Optimizer(ABC, Public):
    """The base class of optimizers, which build the `updates` that `graphc.compile` takes.

    `lr` is a number, a scalar value such as an input, or a schedule: a function of the step.
    With `max_grad_norm`, the gradients are first clipped by their joint norm. With `lazy`, a table
    whose gradient comes from lookups alone changes only in the rows that were looked up.
    Each of `param_groups` gives its "params" other settings, or another "optimizer".
    One update takes the mean gradient of `accumulation_steps` calls. `ema_decay` keeps an average
    of the weights, for `ema_weights`. `master_weights` keeps 16-bit params in float32 too.
    """

    _public = "apply_gradients minimize"

    lr: Rate = 1e-3
    _: KW_ONLY
    max_grad_norm: float | None = None
    lazy: bool = False
    param_groups: Sequence[Mapping[str, Any]] = ()
    accumulation_steps: int = 1
    ema_decay: float | None = None
    master_weights: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.lr, Value) and self.lr.shape != ():
            raise Error(f"{user_line()}: lr must be a scalar, not {self.lr.type}")
        if not isinstance(self.lr, Value) and not callable(self.lr):
            self._check("lr")
        if self.max_grad_norm is not None:
            self._check("max_grad_norm")
        if self.ema_decay is not None:
            self._check("ema_decay", below=1)
        self.accumulation_steps = as_count(self.accumulation_steps, "accumulation_steps")
        if not isinstance(self.param_groups, list | tuple):
            raise Error(f"param_groups must be a list of mappings, not {self.param_groups!r}")
        self.param_groups = tuple(self.param_groups)
        for group in self.param_groups:
            self._rule_of(group)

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
            names, grouped = selected_params(graph, params), self._grouped(graph)
            trained = (x for x in names if graph.variables[x].trainable and grouped.get(x, self))
            if not (found := gradients(loss, [graph.states[name] for name in trained])):
                raise Error("the loss depends on no trainable param")
        return self._updates(found, graph.divisors.get(loss, 1))

    @typed
    def apply_gradients(self, gradients: Mapping[Value, Value]) -> dict[Value, Value]:
        """Return the updates of one step, given a mapping from params to their gradients."""
        return self._updates(gradients, 1)

    def _updates(self, gradients: Mapping[Value, Value], weight: Value | int) -> dict[Value, Value]:
        """Build one call's updates. Among accumulated gradients, these count as `weight`."""
        names = {param: name_of(param) for param in gradients}
        grouped = self._grouped(next(iter(names)).graph) if names else {}
        rules = {param: rule for param in names if (rule := grouped.get(names[param], self))}
        sites, found, accumulators = {}, [], {}
        for param, rule in rules.items():
            sites[param] = Site(f"{names[param]} update", user_line(), context=param.site.context)
            with param.graph.building(sites[param], [param, dense := gradients[param]]):
                if dense.shape != param.shape:
                    raise Error("the gradient's shape differs from the param's")
                is_lazy = rule.lazy or rule.rests_at_zero
                gradient = Gradient.by_rows(dense) if is_lazy else Gradient(dense)
                if (steps := self.accumulation_steps) > 1:
                    if gradient.rows is not None and not rule.rests_at_zero:
                        raise Error("accumulated gradients are dense, so `lazy` cannot be used")
                    accumulators[param] = GradientAccumulator(param, dense, weight, steps)
                    gradient = Gradient(accumulators[param].mean)
                found.append(gradient)
        clipped = [gradient.values for gradient in found]
        if self.max_grad_norm is not None and clipped:
            clipped = clip_grad_norm(clipped, self.max_grad_norm)
        updates: dict[Value, Value] = {}
        for param, gradient, values in zip(rules, found, clipped, strict=True):
            with param.graph.building(sites[param], [param, values]):
                own = self._updates_of(param, replace(gradient, values=values), rules[param])
                updates |= accumulators[param].when_due(own) if accumulators else own
        return updates

    def _updates_of(self, param: Value, gradient: Gradient, rule: Optimizer) -> dict[Value, Value]:
        """Return the updates of one param and its state, when `rule` takes a step."""
        slots, rows = Slots(param, gradient), gradient.read(param)
        has_master = self.master_weights and param.dtype in dtypes.HALVES
        wide = _refined(rows, slots["master"]) if has_master else wide_float(rows)
        lr = rule._rate(slots, wide)
        new = rule.step(wide, gradient.values.astype(wide.dtype), lr, slots)
        stored = gradient.write(param, new)
        if has_master:
            slots.update("master", new)
        if self.ema_decay is not None:
            master = slots.updates[slots.array("master")] if has_master else None
            weights = wide_float(stored) if master is None else _refined(stored, master)
            update_ema(slots, weights, self.ema_decay)
        return {param: stored, **slots.updates}

    def _rate(self, slots: Slots, like: Value) -> Any:
        if isinstance(self.lr, Value):
            return self.lr.astype(like.dtype)
        if not callable(self.lr):
            return self.lr
        rate = as_value(self.lr((slots.step() - 1).astype(like.dtype)), like, like.dtype)
        if rate.shape != ():
            raise Error(f"the schedule must give a scalar, not {rate.type}")
        return rate

    def _rule_of(self, group: Any) -> Optimizer | None:
        """Return the optimizer of a group's params, or None if they are not trained."""
        if not isinstance(group, Mapping) or group.get("params") is None:
            raise Error(f"each of param_groups must be a mapping with 'params', not {group!r}")
        settings = {key: x for key, x in group.items() if key != "params"}
        is_trained, rule = settings.pop("trainable", True), settings.pop("optimizer", self)
        if not isinstance(rule, Optimizer):
            raise Error(f"a group's optimizer must be one such as Adam(), not {rule!r}")
        for key in _OF_ALL_GROUPS:
            is_set = rule is not self and getattr(rule, key) != getattr(Optimizer, key)
            if is_set or key in settings:
                raise Error(f"{key} holds for all the params, so a group cannot have its own")
        known = [field.name for field in fields(rule) if field.name not in _OF_ALL_GROUPS]
        if strays := [key for key in settings if key not in known]:
            raise unknown("setting", strays[0], [*known, "optimizer", "trainable"])
        return replace(rule, param_groups=(), **settings) if is_trained else None

    def _grouped(self, graph: Builder) -> dict[str, Optimizer | None]:
        """Map the params that are in groups to the optimizer of the first."""
        groups = ((each["params"], self._rule_of(each)) for each in reversed(self.param_groups))
        return {name: rule for params, rule in groups for name in selected_params(graph, params)}

    def _check(self, *settings: str, below: float = math.inf) -> None:
        for name in settings:
            setattr(self, name, checked_number(name, getattr(self, name), below))


def _refined(param: Value, master: Value) -> Value:
    """Return the master weights where they round to the param, which else is new or was set."""
    return where(master.astype(param.dtype) == param, master, wide_float(param))
