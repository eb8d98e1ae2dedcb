"""Pickling the op graph: as a flat list, with users' own ops by name."""

from __future__ import annotations

import copyreg
import importlib
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from graphc.errors import Error
from graphc.ir.dag import Dag
from graphc.ir.op import Op
from graphc.ir.site import Site
from graphc.ops.custom import Definition
from graphc.ops.vocabulary import VOCABULARY


@dataclass(frozen=True)
class _Named:
    """A stand-in that unpickles as a custom op's definition, whose functions may be lambdas."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _imported, (self.module, self.name)


def _found(module: str, name: str) -> Definition | None:
    function = getattr(sys.modules.get(module), name, None) or VOCABULARY.get(name)
    return getattr(function, "definition", None)


def _imported(module: str, name: str) -> Definition:
    with suppress(ImportError):
        importlib.import_module(module)
    if (definition := _found(module, name)) is None:
        raise Error(f"the graph uses the op {name!r} of {module}: define it before unpickling")
    return definition


def _portable(op: Any) -> Op:
    if isinstance(definition := getattr(op, "definition", None), Definition):
        place = definition.function.__module__, definition.name
        if _found(*place) is definition:
            return replace(op, definition=_Named(*place))
    return op


def _rebuilt(nodes: list[tuple[Op, list[int], Site]]) -> Dag:
    dag = Dag()
    for node in nodes:
        dag.add(*node)
    return dag


def _reduced(dag: Dag) -> tuple[Any, ...]:
    return _rebuilt, ([(_portable(dag[x].op), dag.operands(x), dag[x].site) for x in dag],)


copyreg.pickle(Dag, _reduced)
