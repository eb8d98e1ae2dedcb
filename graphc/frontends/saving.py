"""`save_model`: any graph as a model file of primitive ops, with its weights beside it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import yaml

from graphc.errors import Error
from graphc.files import as_path, replacing
from graphc.frontends.document import parse_document
from graphc.frontends.model_file import FORMAT
from graphc.frontends.stored import spelled
from graphc.ir.arguments import typed
from graphc.ir.types import TensorType
from graphc.model import checkpoint, export, tensor_file, weights
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.runtime.progress import shown_as

_SECTIONS = {"input": "inputs", "param": "params"}  # by op; all other ops are `nodes`
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_ENDLESS_LINE = 1 << 30


class _Quoting(yaml.SafeDumper):
    """Quotes all but plain names. PyYAML would leave `1e3` bare, which we read as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = (
            None
            if _PLAIN.fullmatch(data) and data.lower() not in ("true", "false", "null")
            else '"'
        )
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Quoting.add_representer(str, _Quoting.represent_str)


@shown_as("saving")
@typed
def save_model(
    graph: Graph, path: str | os.PathLike[str], *, outputs: Mapping[str, Value] | None = None
) -> None:
    """Write a graph as a model file that `load` and the command line open, with its weights.

    `outputs` are by default the graph's. Beside `NAME.yaml` are `NAME.safetensors`, and for any
    fixed arrays `NAME.constants.safetensors`.

    >>> import tempfile
    >>> x = graphc.Graph().input("x", ("n",))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     graphc.save_model(x.graph, f"{folder}/model.yaml", outputs={"total": x.sum()})
    ...     float(graphc.load(f"{folder}/model.yaml").outputs["total"].eval(x=[1, 2]))
    3.0
    """
    path, arrays = as_path(path, "a model is saved to a path"), dict[str, np.ndarray]()
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise Error(f"cannot write {path}: the name of a model file must end in .yaml")
    outputs = graph.outputs if outputs is None else outputs
    sections = spelled(_sections(graph, outputs), arrays)
    files = {"weights": path.with_suffix(".safetensors")}
    files |= {"constants": path.with_suffix(".constants.safetensors")} if arrays else {}
    head = {"graphc": FORMAT, "seed": graph.seed} | {key: x.name for key, x in files.items()}
    text = _text(head | sections | {"tied": graph.store.aliases, "outputs": list(outputs)})
    parse_document(text, path)  # so that no file is replaced by one beyond the format's limits
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8")
        checkpoint.save(graph.store, files["weights"])
        if arrays:
            _write_arrays(files["constants"], arrays)


def _sections(graph: Graph, outputs: Mapping[str, Value]) -> dict[str, dict[str, Any]]:
    for name, value in outputs.items():
        if not isinstance(value, Value) or value.graph is not graph:
            raise Error(f"the output {name!r} is not a value of this graph")
        if graph.names.get(name, graph.states.get(name, value)) is not value:
            raise Error(f"the output {name!r} has the name of another value")
    declared = export.to_networkx(graph, None, outputs)
    if "<<" in declared:
        raise Error("a model file cannot have a node named '<<', which is YAML's merge key")
    kept = {*outputs, *graph.names, *graph.store.param_names} if outputs else set(declared)
    for name in reversed(list(nx.topological_sort(declared))):
        kept.update(declared.predecessors(name) if name in kept else ())
    sections: dict[str, dict[str, Any]] = {"inputs": {}, "params": {}, "nodes": {}}
    for name in filter(kept.__contains__, declared):
        node = dict(declared.nodes[name])
        edges = declared.in_edges(name, data=True)
        if operands := {edge["slot"]: source for source, _, edge in edges if edge}:
            node = {"op": node["op"], "in": [operands[slot] for slot in sorted(operands)]} | node
        if node.get("persistent") is False and (first := graph.variables[name].initial()).any():
            node["value"] = first  # no checkpoint has it
        section = _SECTIONS.get(node["op"], "nodes")
        sections[section][name] = {k: x for k, x in node.items() if k != "op" or section == "nodes"}
    return sections


def _text(model: Mapping[str, Any]) -> str:
    """Return YAML with a line for each node."""

    def line(item: Any) -> str:
        options: Any = {"default_flow_style": True, "sort_keys": False, "width": _ENDLESS_LINE}
        return yaml.dump([item], Dumper=_Quoting, allow_unicode=True, **options).strip()[1:-1]

    lines = []
    for key, item in model.items():
        if not isinstance(item, Mapping):
            lines.append(f"{key}: {line(item)}")
        elif item:
            lines += [f"{key}:", *(f"  {line(name)}: {line(x)}" for name, x in item.items())]
    return "\n".join(lines) + "\n"


def _write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    widest_first = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # so all are aligned
    types = {name: TensorType(arrays[name].shape, arrays[name].dtype) for name in widest_first}
    with replacing(path) as scratch, scratch.open("wb") as file:
        tensor_file.write(file, types, (weights.chunks_of(arrays[name]) for name in types), {})
