"""Declaring a graph's inputs, its params and its other state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.initializers import as_initializer, is_initializer
from graphc.ir import dtypes
from graphc.ir.host import as_host_array
from graphc.ir.site import Site, user_line
from graphc.ir.state import Role, StateSpec, check_storable, stable_key
from graphc.ir.types import ShapeLike, TensorType, as_shape
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Input, State
from graphc.ops.operation import operation
from graphc.ops.vocabulary import method


@operation
def input(graph: Builder, name: str, shape: ShapeLike, dtype: Any = "float32") -> Value:
    """An array that each call supplies. A string in `shape` names a size that may vary."""
    value = graph.apply(Input(name, as_shape(shape), dtypes.as_dtype(dtype))).named(name)
    graph.inputs[name] = value
    return value


@operation
def param(
    graph: Builder,
    name: str,
    value: Any = None,
    *,
    shape: ShapeLike | None = None,
    init: Any = None,
    dtype: Any = None,
    trainable: bool = True,
    persistent: bool = True,
) -> Value:
    """An array that lives between calls, from a `value`, or from a `shape` and an `init`."""
    graph.check_name(name)
    if Role.of(name) is not Role.PARAM:
        raise Error(f"names that begin with {Role.of(name).value!r} are reserved")
    if value is not None and init is not None:
        raise Error("give a value or an init, not both")
    if value is None and shape is None:
        raise Error("give a value, or a shape and an init")
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if value is not None:
        init = as_host_array(value, dtype)
        dtype, shape = init.dtype, init.shape if shape is None else shape
    type_ = TensorType(as_shape(shape), dtypes.FLOAT32 if dtype is None else dtype)
    declared = graph.state(name, type_, "zeros" if init is None else init, trainable)
    graph.variables[name] = replace(graph.variables[name], persistent=bool(persistent))
    return declared.named(name)


def selected_params(graph: Builder, selection: Any) -> list[str]:
    """Return the names of params, given as values, names or patterns such as "*.bias".

    None selects them all. A name or a pattern that fits no param is an error.
    """
    names = {name: x for name, x in graph.states.items() if Role.of(name) is Role.PARAM}
    if selection is None:
        return list(names)
    is_single = isinstance(selection, Value | str) or not isinstance(selection, Iterable)
    found: list[str] = []
    for each in [selection] if is_single else selection:
        if isinstance(each, str) and (each in names or each in graph):
            each = names[each] if each in names else graph[each]
        if isinstance(each, str):
            if not (matches := [name for name in names if fnmatchcase(name, each)]):
                raise unknown("param", each, names)
            found += matches
        elif isinstance(each, Value) and isinstance(op := each.op, State) and each.graph is graph:
            found.append(op.key)
        else:
            raise Error(f"{each!r} is not a param of this graph")
    return list(dict.fromkeys(found))


@method
def state(
    graph: Builder, name: str, type_: TensorType, init: Any, trainable: bool = False
) -> Value:
    """Return the state called `name`, declared now if it is new."""
    if name not in graph.states and name not in graph.quantized:
        check_storable(name)
        if not all(isinstance(size, int) for size in type_.shape):
            raise Error(f"{name!r} would be {type_}, but a param's sizes must be numbers")
        initial = _initial_value(init, type_, stable_key(graph.seed, name))
        trainable = bool(trainable) and type_.dtype in dtypes.FLOATS
        graph.variables[name] = StateSpec(type_, initial, trainable)
        around = graph.site or Site("param", user_line())
        with graph.building(Site("param", around.place, name, around.context)):
            graph.states[name] = graph.apply(State(name, type_.shape, type_.dtype))
    found = graph.states[name] if name in graph.states else graph.quantized[name]
    if found.type != type_:
        raise Error(f"{name!r} is already {found.type}, and cannot be {type_}")
    return found


def _initial_value(init: Any, type_: TensorType, key: int) -> Callable[[], np.ndarray]:
    """Return a function that gives the first value, and check now whatever needs no drawing."""

    def fitted(data: Any) -> np.ndarray:
        array = as_host_array(data, type_.dtype)
        if array.ndim and array.shape != type_.shape:
            raise Error(f"the initial value has shape {array.shape}, not {type_.shape}")
        return np.broadcast_to(array, type_.extents)

    if is_initializer(init):
        draw = as_initializer(init)
        return lambda: fitted(draw(np.random.default_rng(key), type_.extents))
    fixed = fitted(np.array(as_host_array(init, type_.dtype)))
    return lambda: fixed
