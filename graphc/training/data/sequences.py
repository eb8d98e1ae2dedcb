"""Inputs whose rows are sequences: their lengths, and what they are padded with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ops.core import Value
from graphc.training.data.encoding import Encoding
from graphc.training.data.loaded import LoadedArray, declared
from graphc.training.data.ragged import RaggedRows, Rows
from graphc.training.data.uses import ignored_class, index_checks


@dataclass(frozen=True)
class Sequences:
    """The rules for a graph's sequences, with the `pad` and `lengths` of its encoding."""

    inputs: Mapping[str, Value]
    encoding: Encoding

    def has_time(self, name: str) -> bool:
        """Whether an input's second axis takes any length: it is named, or `pad` lists it."""
        shape = self.inputs[name].shape
        return len(shape) > 1 and (not isinstance(shape[1], int) or name in self.encoding.pad)

    def are_ragged(self, name: str, lengths: np.ndarray) -> bool:
        """Whether rows of these lengths are to be padded for an input."""
        if not (self.has_time(name) and len(lengths)):
            return False
        size = self.inputs[name].shape[1]
        return bool((lengths != (size if isinstance(size, int) else lengths[0])).any())

    def lengths_in(self, data: Any, name: str) -> np.ndarray | None:
        """Return the lengths of a list's or an array's rows, if they are to be padded."""
        is_list = isinstance(data, list | tuple) or str(getattr(data, "dtype", "")) == "object"
        if not self.has_time(name) or (axes := getattr(data, "ndim", int(is_list))) == 0:
            return None
        if axes > 1:
            lengths = np.full(len(data), data.shape[1])
        elif is_list and all(isinstance(x, list | tuple) or getattr(x, "ndim", 0) for x in data):
            lengths = np.array([len(row) for row in data], np.int64)
        else:
            return None
        return lengths if self.are_ragged(name, lengths) else None

    def check(self, loaded: Mapping[str, LoadedArray]) -> None:
        """Refuse rows that are too long, and inputs of one named length whose rows differ."""
        for name, each in loaded.items():
            if not isinstance(each.data, RaggedRows):
                continue
            sizes, lengths = self.inputs[name].shape[:2], each.data.lengths
            if isinstance(sizes[1], int):
                if lengths[row := lengths.argmax()] > sizes[1]:
                    problem = f"{_row(row)} has {lengths[row]} elements, which is too many for"
                    raise Error(f"{each.source}: {problem} {declared(self.inputs[name])}")
                continue
            for other in (x for x in loaded if self.inputs[x].shape[:2] == sizes):
                others = _lengths(loaded[other].data)
                if len(others) == len(lengths) and (others != lengths).any():
                    row = (others != lengths).argmax()
                    raise Error(
                        f"{each.source}: in {_row(row)}, the size {str(sizes[1])!r} is"
                        f" {lengths[row]} for {name!r}, but {others[row]} for {other!r}"
                    )

    def measured(self, name: str, sequences: LoadedArray) -> LoadedArray:
        """Return the data of the input `name`, which holds the lengths of these `sequences`."""
        source = f"the lengths of {sequences.source}"
        return LoadedArray.in_array(_lengths(sequences.data), source).fitted_to(self.inputs[name])

    def padded(self, name: str, data: RaggedRows) -> Rows:
        """Give the rows their padding: at once to a fixed length, and else batch by batch."""
        input_ = self.inputs[name]
        value = self.encoding.pad.get(name)
        checks: Any = index_checks(input_)

        def refusing(value: float) -> list[Value]:
            return [x for x, op in checks if value not in range(op.lowest, op.size)]

        if value is None:
            ignored = ignored_class(input_)
            value = 0 if ignored is None or refusing(ignored) else ignored
        for node in refusing(value):
            raise Error(f"{name!r} is padded with {value}, which node {node.site.label!r} refuses")
        data, size = replace(data, pad_value=value), input_.shape[1]
        return data.padded(np.arange(len(data)), size) if isinstance(size, int) else data


def joined(rows: Any, source: str) -> np.ndarray:
    """Return the elements of all the rows, end to end."""
    try:
        return np.concatenate([np.asarray(row) for row in rows if len(row)] or [np.zeros(0)])
    except (ValueError, TypeError) as error:
        raise Error(f"{source}: only the sequences' lengths may differ: {error}") from None


def _lengths(data: Rows) -> np.ndarray:
    return data.lengths if isinstance(data, RaggedRows) else np.full(len(data), data.shape[1])


def _row(index: Any) -> str:
    return f"row {index + 1} (counted from 1)"
