"""The model file. docs/model-file.md describes the format."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphc.errors import Error, unknown
from graphc.frontends.blocks import BlockDefinition, Expander
from graphc.frontends.building import LooseEnds, build
from graphc.frontends.declarations import Declaration, as_list, declarations_in
from graphc.frontends.document import Section, read_document, shown
from graphc.frontends.layout import TableLayout, checked_input
from graphc.frontends.optimizers import optimizer_of
from graphc.frontends.stored import read_arrays, resolve
from graphc.ir.arguments import typed
from graphc.ir.op import Op
from graphc.ir.site import warn
from graphc.ir.types import as_integer
from graphc.model.graph import Graph
from graphc.ops.core import Value
from graphc.ops.params import selected_params
from graphc.optim.settings import checked_number
from graphc.runtime.progress import shown_as
from graphc.trees import leaves

FORMAT = 1
MOST_PRIMITIVES = 200_000
_SECTIONS = """graphc seed args inputs params blocks nodes outputs train weights constants
    tied""".split()


class _BoundedGraph(Graph):
    """A graph that limits its primitive ops while loading: one `unstack` can add any number."""

    is_loading = True

    def apply(self, op: Op, *operands: Value) -> Value:
        if self.is_loading and len(self.values) >= MOST_PRIMITIVES:
            raise Error(f"the model has more than {MOST_PRIMITIVES:,} primitive ops")
        return super().apply(op, *operands)


@shown_as("reading the model")
@typed
def load(
    path: str | os.PathLike[str],
    args: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, int | str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """Load a graph from a model file, in YAML or JSON, or from an ONNX file.

    `args` replace a model file's own. For ONNX, `sizes` gives named sizes a number or another
    name, and `constants` fixes inputs.

    >>> g = graphc.load("examples/mnist.yaml")
    >>> graphc.compile(g.outputs, on="cpu")(image=np.zeros((5, 784)))["logits"].shape
    (5, 10)
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(
            f"load takes the path of a model file or an ONNX file, not {type(path).__name__}"
        )
    if is_onnx(path) and args:
        raise Error(f"{path}: an ONNX file has no `args`")
    if is_onnx(path):
        if importlib.util.find_spec("onnx") is None:
            remedy = "`pip install '.[onnx]'`, run in graphc's folder"
            raise Error(f"{path}: reading ONNX needs {remedy}")
        from graphc.frontends.onnx.declarations import load_onnx  # onnx is optional

        return load_onnx(path, sizes or {}, constants or {})
    if sizes or constants:
        raise Error(f"{path}: only an ONNX file takes sizes or constants; a model file has `args`")
    with suppress(MemoryError):  # the error comes later, when what was read has been let go
        return _read_model_file(Path(path), args or {})
    raise Error(f"{path}: there is not enough memory to load it")


def is_onnx(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def _read_model_file(path: Path, args: Mapping[str, Any]) -> Graph:
    model = read_document(path)
    if not isinstance(model, Section) or "graphc" not in model:
        raise Error(f"{path}: this is not a model file, which begins with `graphc: {FORMAT}`")
    with model.at("graphc") as version:
        if as_integer(version, "the format") != FORMAT:
            raise Error(f"the file has format {version!r}, and this graphc reads format {FORMAT}")
    model.check_known(_SECTIONS)
    expander = _expander(model, args)
    with model.at("seed", 0) as seed:
        graph = _BoundedGraph(expander.filled(seed, expander.arguments))
    with model.at("constants") as name:
        arrays = {} if name is None else read_arrays(_beside(path.parent, name))
    for key in ("inputs", "params", "nodes"):
        resolve(model.section(key), arrays)
    inputs = _all_of_op("input", model.section("inputs"))
    params = _all_of_op("param", model.section("params"))
    nodes = model.section("nodes")
    declared = [*inputs, *params, *declarations_in(nodes, nodes.place)]
    loose_ends = build(graph, expander.expanded(declared))
    graph.is_loading = False
    with model.at("outputs", []) as names:
        graph.outputs = _named_values(graph, names)
    graph.train_options = _train_options(graph, model.section("train"), expander, path.parent)
    _warn_of_unused(graph, expander.blocks, loose_ends)
    _tie(graph, model.section("tied"))
    with model.at("weights") as name:
        if name is not None:
            graph.restore(_beside(path.parent, name))
    return graph


def _beside(folder: Path, name: Any) -> Path:
    if not isinstance(name, str) or "\0" in name:
        raise Error(f"expected the name of a file, not {shown(name)}")
    return folder / os.path.expanduser(name)


def _tie(graph: Graph, tied: Section) -> None:
    for alias in tied:
        with tied.at(alias) as name:
            if name not in graph.store.param_names:
                raise unknown("param", name, graph.store.param_names)
            if alias in graph.store.variables:
                raise Error("a param of this name exists already")
            graph.states[name].named(alias)
            graph.store.aliases[alias] = name


def _warn_of_unused(
    graph: Graph, blocks: Mapping[str, BlockDefinition], loose_ends: LooseEnds
) -> None:
    """Warn of unused nodes in blocks: sorting the keys changes the last node, the default `out`."""
    if not loose_ends:
        return
    wanted = leaves([graph.outputs, graph.train_options])
    used = {value.node for value in wanted if isinstance(value, Value)}
    used.update(operand for node in graph.dag for operand in graph.dag.operands(node))
    for name, block in blocks.items():
        for node in block.body.nodes:
            results = loose_ends.get((name, node.name))
            if results and used.isdisjoint(value.node for value in results):
                warn(
                    f"{node.place}: nothing uses the node {node.name!r} of the block {name!r},"
                    f" whose result is {', '.join(map(repr, block.body.outputs))}. If that is not"
                    f" meant, say `out: {node.name}`: by default the result is the last node, which"
                    " changes when a tool sorts the keys. Otherwise remove the node"
                )


def _expander(model: Section, given: Mapping[str, Any]) -> Expander:
    blocks, defaults = model.section("blocks"), model.section("args")
    expander = Expander({name: BlockDefinition.of(blocks.section(name)) for name in blocks})
    for name in given:
        if name not in defaults:
            raise Error(f"{defaults.place}: {unknown('argument', name, defaults)}")
    for name in defaults:
        with defaults.at(name) as default:
            expander.arguments[name] = expander.filled(given.get(name, default), expander.arguments)
    return expander


def _all_of_op(op: str, section: Section) -> list[Declaration]:
    return [
        Declaration(name, place, op, [], dict(section.section(name)))
        for name, place in section.places.items()
    ]


def _named_values(graph: Graph, names: Any) -> dict[str, Value]:
    return {str(name): graph[str(name)] for name in as_list(names)}


def _train_options(
    graph: Graph, train: Section, expander: Expander, folder: Path
) -> dict[str, Any]:
    path = functools.partial(_beside, folder)

    def files(given: Any) -> Any:
        if isinstance(given, Section):
            return {checked_input(name, graph): path(each) for name, each in given.items()}
        return list(map(path, given)) if isinstance(given, list) else path(given)

    def value_name(name: Any) -> str:
        (checked,) = _named_values(graph, str(name))
        return checked

    readers: dict[str, Any] = {
        "data": lambda given: given if isinstance(given, Section) else files(given),
        "holdout": lambda given: given if isinstance(given, int | float) else files(given),
        "minimize": lambda name: graph[str(name)],
        "report": lambda names: _named_values(graph, names),
        "optimizer": lambda spec: optimizer_of(graph, spec),
        "batch": lambda count: as_integer(count, "it"),
        "epochs": lambda count: as_integer(count, "it"),
        "monitor": value_name,
        "mode": str,
        "patience": lambda count: as_integer(count, "it"),
        "min_delta": lambda number: checked_number("it", number),
        "save_params": lambda names: selected_params(graph, names),
    }
    train.check_known(readers)
    options = {}
    for key in (key for key in train if train[key] is not None):
        with train.at(key) as given:
            options[key] = readers[key](expander.filled(given, expander.arguments))
    if isinstance(data := options.get("data"), Section):
        options["layout"] = TableLayout.of(options.pop("data"), graph, also=["file"])
        with data.at("file") as given:
            options |= {} if given is None else {"data": files(given)}
    return options
