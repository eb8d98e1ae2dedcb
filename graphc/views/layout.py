"""Where the boxes and arrows go. Graphviz decides, and is told only sizes, never a model's text."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx as nx

from graphc.errors import Error
from graphc.views.diagram import Arrow, Box, Diagram, Frame, Item, flow_of

_POINTS_AN_INCH = 72
_lock = threading.Lock()  # Graphviz keeps its state in globals


class Point(NamedTuple):
    x: float
    y: float


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class DiagramLayout:
    size: Point
    places: dict[Item, Rectangle]  # a frame comes before what it holds
    curves: dict[Arrow, list[Point]]  # cubic Bézier segments, and then the arrow's tip


def lay_out(diagram: Diagram, sizes: Mapping[Item, Point]) -> DiagramLayout:
    """Position a diagram's items and arrows with Graphviz. A frame's size is that of its title."""
    try:
        import pygraphviz  # large, and optional
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "pygraphviz":
            raise Error("drawing needs Graphviz: run `pip install 'pygraphviz>=2'`") from None
        raise Error(f"drawing needs pygraphviz, which fails to import: {error}") from None
    with _lock:
        graph = pygraphviz.AGraph(strict=False, directed=True, nodesep=0.22, ranksep=0.3)
        graph.graph_attr.update(newrank=True)
        graph.node_attr.update(shape="box", fixedsize=True, label="")
        graph.edge_attr.update(arrowsize=0.6)
        names = {item: f"cluster{number}" for number, item in enumerate(sizes)}
        made = _add(graph, diagram.items, names, sizes)
        spine = _spine(diagram)
        for key, (source, target, is_carried) in enumerate(diagram.arrows):
            pull = {"constraint": not is_carried, "weight": 50 if (source, target) in spine else 1}
            graph.add_edge(names[source], names[target], str(key), **pull)
        graph.layout("dot")
        *_, width, height = _numbers(graph.graph_attr["bb"] or "0,0")

        def point(text: str) -> Point:
            x, y = _numbers(text)
            return Point(x, height - y)

        def place(item: Item) -> Rectangle:
            if isinstance(item, Box):
                middle, size = point(made[item].attr["pos"]), sizes[item]
                return Rectangle(middle.x - size.x / 2, middle.y - size.y / 2, *size)
            left, bottom, right, top = _numbers(made[item].graph_attr["bb"])
            return Rectangle(left, height - top, right - left, top - bottom)

        curves = {}
        for key, arrow in enumerate(diagram.arrows):
            edge = graph.get_edge(names[arrow.source], names[arrow.target], str(key))
            tip, *points = edge.attr["pos"].removeprefix("e,").split()
            curves[arrow] = list(map(point, (*points, tip)))
        return DiagramLayout(Point(width, height), {item: place(item) for item in made}, curves)


def _spine(diagram: Diagram) -> set[tuple[Box, Box]]:
    """Return the arrows of the longest path, to be kept straight. Folding may have made cycles."""
    flow = flow_of(diagram)
    order = {box: number for number, box in enumerate(nx.dfs_postorder_nodes(flow))}
    flow.remove_edges_from([(a, b) for a, b in flow.edges if order[a] <= order[b]])
    return set(itertools.pairwise(nx.dag_longest_path(flow)))


def _add(
    graph: Any, items: Sequence[Item], names: Mapping[Item, str], sizes: Mapping[Item, Point]
) -> dict[Item, Any]:
    made: dict[Item, Any] = {}
    for item in items:
        name, (width, height) = names[item], sizes[item]
        if isinstance(item, Frame):
            room = f'<td fixedsize="true" width="{width:.0f}" height="{height:.0f}"></td>'
            title = f'<<table border="0" cellspacing="0"><tr>{room}</tr></table>>'
            made[item] = graph.add_subgraph(name=name, label=title, labeljust="l", margin=12)
            made |= _add(made[item], item.items, names, sizes)
        else:
            graph.add_node(name, width=width / _POINTS_AN_INCH, height=height / _POINTS_AN_INCH)
            made[item] = graph.get_node(name)
    return made


def _numbers(text: str) -> list[float]:
    return list(map(float, text.split(",")))
