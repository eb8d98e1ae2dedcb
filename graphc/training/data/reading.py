"""Reading data for a graph's inputs. docs/data.md describes what is accepted."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.frontends.layout import TableLayout, inputs_of
from graphc.ir.arguments import typed
from graphc.model.graph import Graph
from graphc.training.data.encoding import Encoding
from graphc.training.data.images import Images
from graphc.training.data.loaded import LoadedArray
from graphc.training.data.ragged import RaggedRows, Rows
from graphc.training.data.sequences import Sequences, joined
from graphc.training.data.sources import Sources

if TYPE_CHECKING:
    from graphc.training.data.features import Features


@typed
def load_data(graph: Graph, data: Any, inputs: Sequence[str] | None = None) -> dict[str, Any]:
    """Read `data` into an array for each of `inputs`, encoded as the graph's training data was.

    By default `inputs` are those that its outputs need, or if it declares none, all.
    """
    if inputs is None:
        inputs = inputs_of(graph, (graph.outputs or graph.inputs).values())
    if strays := [name for name in inputs if name not in graph.inputs]:
        raise unknown("input", strays[0], graph.inputs)
    reader = DataReader(graph, learns=False)
    return reader.arrays(reader.read(data, inputs))


class DataReader:
    """Reads a graph's data in one encoding. If it `learns`, it adds new categories and scales."""

    def __init__(self, graph: Graph, layout: Any = None, *, learns: bool) -> None:
        self._inputs, self._learns = graph.inputs, learns
        self._layout = TableLayout.of(layout or graph.train_options.get("layout", {}), graph)
        self.encoding = Encoding.of(graph)
        self.encoding.pad |= self._layout.pad
        self.encoding.lengths |= self._layout.lengths
        self._sequences = Sequences(self._inputs, self.encoding)

    def read(
        self, data: Any, names: Sequence[str], is_training: bool = False
    ) -> dict[str, LoadedArray]:
        measures = {x: of for x, of in self.encoding.lengths.items() if of in self._inputs}
        given = list(dict.fromkeys(measures.get(name, name) for name in names))
        self._sequences.check(loaded := self._read(data, given, is_training))
        for name in measures.keys() & set(names):
            loaded[name] = self._sequences.measured(name, loaded[measures[name]])
        return {name: loaded[name] for name in names}

    def _read(self, data: Any, names: Sequence[str], is_training: bool) -> dict[str, LoadedArray]:
        sources = Sources(self._inputs, names, self._layout.columns, is_training)
        sources.gather(data)
        loaded = {name: self._in_array(*item, name) for name, item in sources.arrays.items()}
        for only, images in sources.folders:
            loaded |= self._in_folder(images, sources.inputs_for_images(only, loaded), is_training)
        for only, (source, table) in sorted(sources.tables, key=lambda each: each[0] is None):
            if lacking := [name for name in names if name not in loaded and only in (name, None)]:
                loaded |= self._features.of_table(table, source, lacking)
                if any(each.files for each in loaded.values()):
                    order = "the images in the order of their paths, whatever names they hold"
                    warnings.warn(f"the rows of {source} go with {order}", stacklevel=1)
            elif only in loaded:
                raise Error(f"both {loaded[only].source} and {source} give input {only!r}")
            elif only is None and len(sources.tables) > 1:
                raise Error(f"every input has its data without {source}, and tables are not joined")
            elif only is None and loaded.keys() == self._inputs.keys():
                problem = "every input has its data without it. Name only the files to use"
                warnings.warn(f"{source} is passed over: {problem}", stacklevel=1)
        if lacking := [name for name in names if name not in loaded]:
            raise sources.missing(lacking[0])
        return {name: loaded[name].fitted_to(self._inputs[name]) for name in names}

    def arrays(self, loaded: Mapping[str, LoadedArray]) -> dict[str, np.ndarray]:
        """Return the `columns` as dense NumPy arrays."""
        return {name: np.asarray(each) for name, each in self.columns(loaded).items()}

    def columns(
        self, loaded: Mapping[str, LoadedArray], rows: np.ndarray | None = None
    ) -> dict[str, Rows]:
        """Return each input's data, standardized if asked. New scales come from `rows`, or all."""
        arrays, encoding = {name: each.data for name, each in loaded.items()}, self.encoding
        for name, each in loaded.items():
            if name in self._layout.standardize and name not in encoding.means:
                if not self._learns:
                    raise Error(f"input {name!r} is standardized, but the weights do not say how")
                if not each.data.shape or len(each.data) == 0:
                    raise Error(f"input {name!r} has no rows to standardize")
                if isinstance(each.elements, np.ndarray) and each.data.dtype.kind not in "biu":
                    each.refuse(~np.isfinite(each.elements), "cannot be standardized")
                chosen = np.arange(len(each.data)) if rows is None else rows
                encoding.measure(name, each.data, chosen, each.is_category)
            if name in encoding.means:
                dtype, has_time = self._inputs[name].dtype, self._sequences.has_time(name)
                arrays[name] = encoding.standardized(name, each.data, dtype, has_time)
            if isinstance(data := arrays[name], RaggedRows):
                arrays[name] = self._sequences.padded(name, data)
        return arrays

    @functools.cached_property
    def _features(self) -> Features:
        from graphc.training.data.features import Features  # Arrow is slow to import

        return Features(self._inputs, self._layout, self.encoding, self._learns)

    def _in_array(self, source: str, data: Any, name: str) -> LoadedArray:
        if (lengths := self._sequences.lengths_in(data, name)) is not None:
            data = joined(data, source)
        is_flat = isinstance(data, list | tuple | np.ndarray) and getattr(data, "ndim", 1) == 1
        if is_flat and len(data) and all(isinstance(each, str | bytes) for each in data):
            return self._features.of_names(data, source, name, lengths)
        return LoadedArray.in_array(data, source, lengths)

    def _in_folder(
        self, images: Images, names: tuple[str | None, str | None], is_training: bool
    ) -> dict[str, LoadedArray]:
        """Read a folder's images and classes, for the two inputs that `names` gives."""
        (image, label), source, loaded = names, str(images.folder), {}
        if label is not None and (classes := images.classes()):
            loaded[label] = self._features.of_folders(classes, source, label, is_training)
        if image is not None:
            pixels = LoadedArray.in_array(images.pixels(self._inputs[image]), source)
            loaded[image] = replace(pixels, files=list(map(str, images.paths)))
        return loaded
