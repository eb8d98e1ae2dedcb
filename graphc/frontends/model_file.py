"""The model file. docs/model-file.md describes the format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphc.errors import Error, unknown
from graphc.frontends.declarations import Declaration, build, check_keys, declarations_in
from graphc.frontends.document import Section, read_document
from graphc.ir.types import as_integer
from graphc.model.graph import Graph
from graphc.ops.value import Value
from graphc.optim import Optimizer, rules

FORMAT = 1
_SECTIONS = ("graphc", "seed", "inputs", "params", "nodes", "outputs", "train")


def load(path: str | os.PathLike[str]) -> Graph:
    """The graph of a model file."""
    path = Path(path)
    model = read_document(path)
    if not isinstance(model, Section) or "graphc" not in model:
        raise Error(f"{path}: this is not a model file, which begins with `graphc: {FORMAT}`")
    with _at(model, "graphc") as version:
        if as_integer(version, "the format") != FORMAT:
            raise Error(f"the file has format {version!r}, and this graphc reads format {FORMAT}")
    _check_known(model, _SECTIONS)
    with _at(model, "seed", 0) as seed:
        graph = Graph(seed)
    inputs = _all_of_op("input", _section(model, "inputs"))
    params = _all_of_op("param", _section(model, "params"))
    nodes = _section(model, "nodes")
    build(graph, [*inputs, *params, *declarations_in(nodes, nodes.place)])
    with _at(model, "outputs", []) as names:
        graph.outputs = _named_values(graph, names)
    graph.train_options = _train_options(graph, _section(model, "train"), path.parent)
    return graph


@contextmanager
def _at(section: Section, key: str, default: Any = None) -> Iterator[Any]:
    """Yield a key's value, and put its line in front of any error."""
    try:
        yield default if section.get(key) is None else section[key]
    except Error as error:
        raise Error(f"{section.places.get(key, section.place)}: {key}: {error}") from None


def _section(parent: Section, key: str) -> Section:
    with _at(parent, key, Section(parent.place)) as section:
        if not isinstance(section, Section):
            raise Error(f"expected keys and values, not {section!r}")
        return section


def _check_known(section: Section, keys: Iterable[str]) -> None:
    for key, place in section.places.items():
        if key not in keys:
            raise Error(f"{place}: {unknown('key', key, keys)}")


def _all_of_op(op: str, section: Section) -> list[Declaration]:
    return [
        Declaration(name, place, op, [], dict(_section(section, name)))
        for name, place in section.places.items()
    ]


def _as_list(items: Any) -> list[Any]:
    return items if isinstance(items, list) else [items]


def _named_values(graph: Graph, names: Any) -> dict[str, Value]:
    return {str(name): graph[str(name)] for name in _as_list(names)}


def _train_options(graph: Graph, train: Section, folder: Path) -> dict[str, Any]:
    def path(name: Any) -> Path:
        if not isinstance(name, str):
            raise Error(f"expected the name of a file, not {name!r}")
        return folder / name

    readers: dict[str, Any] = {
        "data": path,
        "holdout": lambda given: given if isinstance(given, int | float) else path(given),
        "minimize": lambda name: graph[str(name)],
        "report": lambda names: _named_values(graph, names),
        "optimizer": lambda spec: _optimizer(graph, spec),
        "batch": lambda count: as_integer(count, "it"),
        "epochs": lambda count: as_integer(count, "it"),
    }
    _check_known(train, readers)
    options = {}
    for key in train:
        with _at(train, key) as given:
            options[key] = readers[key](given)
    return options


def _optimizer(graph: Graph, spec: Any) -> Optimizer:
    options = dict(spec) if isinstance(spec, Section) else {"op": spec}
    name = str(options.pop("op", None)).lower()
    if name not in rules.BY_NAME:
        raise unknown("optimizer", name, rules.BY_NAME)
    check_keys(rules.BY_NAME[name], options)
    if isinstance(options.get("lr"), str):
        options["lr"] = graph[options["lr"]]
    return rules.BY_NAME[name](**options)
