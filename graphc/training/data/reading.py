"""Reading data for a graph's inputs. docs/data.md describes what is accepted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.frontends.layout import Layout, inputs_of
from graphc.model.graph import Graph
from graphc.training.data.encoding import Encoding
from graphc.training.data.found import Found
from graphc.training.data.sources import Sources

if TYPE_CHECKING:
    from graphc.training.data.features import Features


def load_data(graph: Graph, data: Any, inputs: Sequence[str] | None = None) -> dict[str, Any]:
    """Arrays for `inputs`, read as the graph's training data was.

    By default they are those that its outputs need, or if it declares none, all.
    """
    if inputs is None:
        inputs = inputs_of(graph, (graph.outputs or graph.inputs).values())
    if strays := [name for name in inputs if name not in graph.inputs]:
        raise unknown("input", strays[0], graph.inputs)
    reader = Reader(graph, learns=False)
    return reader.arrays(reader.read(data, inputs))


class Reader:
    """Reads all its data alike. It `learns` categories and scales that the graph has no note of."""

    def __init__(self, graph: Graph, layout: Any = None, *, learns: bool) -> None:
        self._inputs, self._learns = graph.inputs, learns
        self._layout = Layout.of(layout or graph.train_options.get("layout", {}), graph)
        self.encoding = Encoding.of(graph)

    def read(self, data: Any, names: Sequence[str], is_training: bool = False) -> dict[str, Found]:
        sources = Sources(self._inputs, names, self._layout.columns, is_training)
        sources.gather(data)
        found = {name: self._in_array(*item, name) for name, item in sources.arrays.items()}
        for only, (source, text) in sorted(sources.tables, key=lambda table: table[0] is None):
            if lacking := [name for name in names if name not in found and only in (name, None)]:
                found |= self._features.of_text(text, source, lacking)
            elif only is None and len(sources.tables) > 1:
                raise Error(f"every input has its data without {source}, and tables are not joined")
        if lacking := [name for name in names if name not in found]:
            raise sources.missing(lacking[0])
        return {name: found[name].fitted_to(self._inputs[name]) for name in names}

    def arrays(
        self, found: Mapping[str, Found], rows: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Standardized, if that was asked for. New scales are measured on `rows`, or on all."""
        arrays, encoding = {name: each.data for name, each in found.items()}, self.encoding
        for name, each in found.items():
            if name in self._layout.standardize and name not in encoding.means:
                if not self._learns:
                    raise Error(f"input {name!r} is standardized, but the weights do not say how")
                if each.data.ndim == 0 or len(each.data) == 0:
                    raise Error(f"input {name!r} has no rows to standardize")
                each.refuse(~np.isfinite(each.data), "cannot be standardized")
                chosen = np.arange(len(each.data)) if rows is None else rows
                encoding.measure(name, each.data, chosen, each.is_category)
            if name in encoding.means:
                arrays[name] = encoding.standardized(name, each.data, self._inputs[name].dtype)
        return arrays

    @property
    def _features(self) -> Features:
        from graphc.training.data.features import Features  # Arrow is slow to import

        return Features(self._inputs, self._layout, self.encoding, self._learns)

    def _in_array(self, source: str, data: Any, name: str) -> Found:
        is_flat = isinstance(data, list | tuple | np.ndarray) and getattr(data, "ndim", 1) == 1
        if is_flat and len(data) and all(isinstance(each, str | bytes) for each in data):
            return self._features.of_names(data, source, name)
        return Found.in_array(data, source)
