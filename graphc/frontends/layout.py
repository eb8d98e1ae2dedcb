"""`train.data` of a model file: which columns feed which inputs, and how. See docs/data.md."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.frontends.declarations import as_list
from graphc.frontends.document import Section, shown
from graphc.ir import dtypes
from graphc.ir.host import as_host_array, as_numbers
from graphc.ir.site import user_line
from graphc.model.graph import Graph
from graphc.ops.core import Value


@dataclass(frozen=True)
class TableLayout:
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of each input
    categorical: Mapping[str, Sequence[str]] = field(default_factory=dict)  # empty: as found
    standardize: Sequence[str] = ()  # inputs
    decimal: str | None = None
    header: bool | None = None
    pad: Mapping[str, float] = field(default_factory=dict)  # each input's value for padding
    lengths: Mapping[str, str] = field(default_factory=dict)  # inputs, and the one each measures

    @staticmethod
    def of(given: Any, graph: Graph, also: Sequence[str] = ()) -> TableLayout:
        if isinstance(given, TableLayout):
            return given
        if not isinstance(given, Mapping):
            raise Error(f"a layout has keys and values, not {shown(given)}")
        section = given if isinstance(given, Section) else Section(user_line()).holding(given)
        readers: dict[str, Any] = {
            "columns": lambda columns: _columns(columns, graph),
            "categorical": _categorical,
            "standardize": lambda names: _standardized(names, graph),
            "decimal": lambda mark: _one_of(mark, ".", ","),
            "header": lambda flag: _one_of(flag, True, False),
            "pad": lambda values: _pad_values(values, graph),
            "lengths": lambda pairs: _lengths(pairs, graph),
        }
        section.check_known([*also, *readers])
        fields: dict[str, Any] = {}
        for key in (key for key in readers if section.get(key) is not None):
            with section.at(key) as value:
                fields[key] = readers[key](value)
        return TableLayout(**fields)


def inputs_of(graph: Graph, values: Iterable[Value]) -> list[str]:
    needed = set(graph.dag.needed_by(value.node for value in values))
    return [name for name, value in graph.inputs.items() if value.node in needed]


def _columns(given: Any, graph: Graph) -> dict[str, list[str]]:
    if not isinstance(given, Mapping):
        raise Error(f"expected the columns of each input, not {shown(given)}")
    return {checked_input(name, graph): _names(columns, least=1) for name, columns in given.items()}


def _categorical(given: Any) -> dict[str, list[str]]:
    if not isinstance(given, Mapping):
        return {column: [] for column in _names(given)}
    return {str(column): _names(names or []) for column, names in given.items()}


def _standardized(given: Any, graph: Graph) -> list[str]:
    """Return the inputs to standardize. `true` means the outputs' float inputs, so no targets."""
    floats = [name for name, value in graph.inputs.items() if value.dtype in dtypes.FLOATS]
    if given is True:
        if not graph.outputs:
            raise Error("list the inputs, since the model has no `outputs` to tell them by")
        return [name for name in inputs_of(graph, graph.outputs.values()) if name in floats]
    names = [checked_input(name, graph) for name in _names(given or [])]
    if whole := [name for name in names if name not in floats]:
        raise Error(f"the input {whole[0]!r} is {graph.inputs[whole[0]].dtype}, and not a float")
    return names


def _pad_values(given: Any, graph: Graph) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise Error(f"expected the value to pad each input with, not {shown(given)}")
    values = {}
    for name, value in given.items():
        dtype = graph.inputs[_sequence_input(name, graph)].dtype
        if np.ndim(value := as_numbers(value)):
            raise Error(f"{name!r} is padded with one number, not {shown(given[name])}")
        as_host_array(value, dtype)  # refuses what the input cannot hold
        values[name] = value.item()
    return values


def _lengths(given: Any, graph: Graph) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise Error(f"expected, for each input of lengths, the one it measures, not {shown(given)}")
    for name, measured in given.items():
        lengths = graph.inputs[checked_input(name, graph)]
        rows = graph.inputs[_sequence_input(str(measured), graph)].shape[:1]
        if lengths.shape not in (rows, (*rows, 1)):
            problem = f"is {lengths.type}, and not one number for each row of {measured!r}"
            raise Error(f"the input {name!r} {problem}")
    return {name: str(measured) for name, measured in given.items()}


def _sequence_input(name: str, graph: Graph) -> str:
    if (value := graph.inputs[checked_input(name, graph)]).ndim < 2:
        raise Error(f"the input {name!r} is {value.type}, so its rows are no sequences")
    return name


def checked_input(name: str, graph: Graph) -> str:
    if name not in graph.inputs:
        raise unknown("input", name, graph.inputs)
    return name


def _names(given: Any, least: int = 0) -> list[str]:
    """Return a list of distinct names. One that YAML took for a number is still a name."""
    items = as_list(given)
    if len(items) < least or not all(isinstance(item, str | int | float) for item in items):
        raise Error(f"expected names, not {shown(given)}")
    if twice := [name for name, count in Counter(map(str, items)).items() if count > 1]:
        raise Error(f"{twice[0]!r} is given twice")
    return list(map(str, items))


def _one_of(given: Any, *choices: Any) -> Any:
    if given not in choices:
        raise Error(f"expected {' or '.join(map(repr, choices)).lower()}, not {shown(given)}")
    return given
