"""The columns, categories and scales that training learns, which are saved with the weights."""

from __future__ import annotations

import itertools
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.model.checkpoint import ENCODING
from graphc.model.graph import Graph
from graphc.training.data.ragged import RaggedRows, Rows
from graphc.training.data.sparse import SparseRows

_NUMBERS_AT_ONCE = 1 << 22


@dataclass
class Encoding:
    columns: dict[str, list[str]] = field(default_factory=dict)  # of each input
    categories: dict[str, list[str]] = field(default_factory=dict)  # of each column that has them
    means: dict[str, list[float]] = field(default_factory=dict)  # of each standardized input
    deviations: dict[str, list[float]] = field(default_factory=dict)
    pad: dict[str, float] = field(default_factory=dict)  # as in the layout
    lengths: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph) -> Encoding:
        try:
            encoding = Encoding(**json.loads(graph.store.notes.get(ENCODING, "{}")))
            *lists, pad, lengths = (each.values() for each in vars(encoding).values())
            items = [*map(itertools.chain.from_iterable, lists), pad, lengths]
            kinds: Any = str, str, float, float, (int, float), str
            for some, kind in zip(items, kinds, strict=True):
                if not all(isinstance(item, kind) for item in some):
                    raise TypeError
        except (ValueError, TypeError, AttributeError):
            raise Error("the weights' notes on how to read their data are damaged") from None
        return encoding

    def keep_with(self, graph: Graph) -> None:
        if used := {key: entries for key, entries in asdict(self).items() if entries}:
            graph.store.notes[ENCODING] = json.dumps(used, sort_keys=True)

    def classes_of(self, name: str) -> list[str]:
        """Return the class names of an input that is one categorical column, or else []."""
        columns = self.columns.get(name, [])
        return self.categories.get(columns[0], []) if len(columns) == 1 else []

    def measure(self, name: str, data: Rows, rows: np.ndarray, skips: np.ndarray) -> None:
        """Record each feature's mean and deviation over `rows`. It `skips` categorical features."""
        if isinstance(data, RaggedRows):  # a feature has one scale at all times
            rows, data = data.indices_of(rows), data.elements
        if isinstance(data, SparseRows):
            mean, deviation = np.zeros(skips.size), np.ones(skips.size)
            # A column of numbers is the same feature in every row.
            mean[data.indices[0]], deviation[data.indices[0]] = _moments(data.values, rows)
        else:
            mean, deviation = _moments(data, rows)
        self.means[name] = np.where(skips, 0.0, mean).tolist()
        self.deviations[name] = np.where(skips, 1.0, deviation).tolist()

    def standardized(self, name: str, data: Any, dtype: np.dtype, has_time: bool = False) -> Any:
        """Return `Rows` of the same kind, scaled. With `has_time`, the scales may be a step's."""
        if isinstance(data, RaggedRows):
            return data.with_elements(self.standardized(name, data.elements, dtype))
        mean, deviation = np.array(self.means[name]), np.array(self.deviations.get(name, []))
        if has_time and isinstance(data, np.ndarray) and mean.size == np.prod(data.shape[2:]):
            steps = data.reshape(-1, mean.size)
            return self.standardized(name, steps, dtype).reshape(data.shape)
        if not mean.size == deviation.size == np.prod(data.shape[1:]):
            raise Error(f"input {name!r} was standardized with {mean.size} numbers in a row")
        if isinstance(data, SparseRows):
            return data.standardized(mean, deviation)
        result, flat = np.empty((len(data), mean.size), dtype), data.reshape(len(data), mean.size)
        for part in np.array_split(np.arange(len(data)), data.size // _NUMBERS_AT_ONCE + 1):
            result[part] = (flat[part] - mean) / deviation
        return result.reshape(data.shape)


def _moments(data: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and standard deviation over `rows`, flattened."""
    parts = np.array_split(np.sort(rows), data.size // _NUMBERS_AT_ONCE + 1)
    mean = sum(data[part].sum(0, np.float64) for part in parts) / len(rows)
    deviation = np.sqrt(sum(np.square(data[part] - mean).sum(0) for part in parts) / len(rows))
    # A constant feature's deviation is rounding error, which must not be magnified.
    return np.ravel(mean), np.ravel(np.where(deviation <= 1e-12 * np.abs(mean), 1.0, deviation))
