"""A module's params and buffers, as a graph's params and back."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from graphc.errors import Error
from graphc.frontends.torch.tensors import from_numpy, to_numpy
from graphc.model.graph import Graph
from graphc.ops.core import Value


def check_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(module).__name__}")


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of the `state_dict` themselves, so that ties show."""
    state = module.state_dict(keep_vars=True)
    return {name: x for name, x in state.items() if isinstance(x, torch.Tensor)}


def _declare_state(graph: Graph, module: torch.nn.Module) -> dict[int, str]:
    """Make a param of each tensor of the `state_dict`. Return their names, by the tensors' `id`."""
    names: dict[int, str] = {}
    for name, tensor in _state_of(module).items():
        if (first := names.setdefault(id(tensor), name)) != name:
            graph.store.aliases[name] = first
            graph.states[first].named(name)
            continue
        try:
            graph.param(name, to_numpy(tensor), trainable=tensor.requires_grad)
        except Error as error:
            raise Error(f"cannot take {name!r}: {error}") from None
    return names


class ModuleState:
    """The graph's values for the tensors that a module's exported programs read and change."""

    def __init__(
        self, graph: Graph, module: torch.nn.Module, programs: Iterable[ExportedProgram]
    ) -> None:
        self._graph, self._module, self._names = graph, module, _declare_state(graph, module)
        self._mutated = {spec.target for x in programs for spec in x.graph_signature.output_specs}

    def value_of(self, spec: InputSpec, program: ExportedProgram) -> Value:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            return self._graph.constant(to_numpy(program.constants[spec.target]))
        if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER):
            raise Error(
                f"graphc cannot take {spec.target or spec.arg.name!r}, which is not a tensor"
            )
        tensor = self._tensor(spec.target)
        if id(tensor) in self._names or spec.target in self._mutated:
            return self.param(spec.target)
        return self._graph.constant(to_numpy(tensor))

    def param(self, target: str) -> Value:
        """A buffer outside the `state_dict` is a param only if it changes, and is never saved."""
        if id(tensor := self._tensor(target)) not in self._names:
            self._graph.param(target, to_numpy(tensor), trainable=False, persistent=False)
            self._names[id(tensor)] = target
        return self._graph.states[self._names[id(tensor)]]

    def _tensor(self, target: str) -> torch.Tensor:
        return functools.reduce(getattr, target.split("."), self._module)


def copy_back(graph: Graph, module: torch.nn.Module) -> None:
    if not isinstance(graph, Graph):
        raise Error(f"expected a graph, not {type(graph).__name__}")
    check_module(module)
    state = _state_of(module)
    problems = [f"{name!r} is not in the graph" for name in state if name not in graph.params]
    state |= {name: x for name, x in module.named_buffers() if name in graph.params}
    values = {name: graph.params[name] for name in state if name in graph.params}
    problems += [
        f"{name!r} is {x.shape} in the graph, but {tuple(state[name].shape)} in the module"
        for name, x in values.items()
        if x.shape != state[name].shape
    ]
    if problems:
        raise Error("\n  ".join(["the graph does not fit this module:", *problems]))
    with torch.no_grad():
        for name, value in values.items():
            state[name].copy_(from_numpy(value.numpy()))
