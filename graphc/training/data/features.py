"""Turning a table's columns into the arrays of a model's inputs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphc.errors import Error
from graphc.frontends.layout import TableLayout
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ops.core import Value
from graphc.training.data import cells, typed
from graphc.training.data.delimited import read_delimited
from graphc.training.data.encoding import Encoding
from graphc.training.data.formats import TableFile
from graphc.training.data.loaded import LoadedArray, declared
from graphc.training.data.names import folded, listed, namesakes
from graphc.training.data.ragged import RaggedRows, Rows
from graphc.training.data.sequences import Sequences
from graphc.training.data.sparse import SparseRows
from graphc.training.data.table import Column, Table


@dataclass
class Features:
    inputs: Mapping[str, Value]
    layout: TableLayout
    encoding: Encoding  # which grows by what is learned
    learns: bool
    _has_read_a_table: bool = False

    def of_table(
        self, file: TableFile, source: str, names: Sequence[str]
    ) -> dict[str, LoadedArray]:
        layout = self.layout
        if not self._has_read_a_table:
            self._has_read_a_table = True
            self._warn_of_overruled_keys()
        table = self._parsed(file, source)
        if not self.encoding.columns:  # later files need not have all of them
            for name in layout.categorical:
                table.column(name)
        columns = {name: self._shaped(name, self._columns(table, name, names)) for name in names}
        for name in names:
            self._settle(name, columns[name])
        numeric = [x for name in names for x in self._paired(name, columns[name]) if not x[1]]
        mark = cells.decimal_mark([x for x, _ in numeric], table.delimiter, layout.decimal)
        return {name: self._loaded(name, columns[name], mark) for name in names}

    def of_names(
        self, texts: Any, source: str, name: str, lengths: np.ndarray | None = None
    ) -> LoadedArray:
        """Encode class names for the input `name`: an array, or sequences of these `lengths`."""
        if len(self.encoding.columns.get(name, [name])) != 1:
            raise Error(f"{source}: {declared(self.inputs[name])} takes numbers, and not names")
        column = Column.of_array(source, name, texts)
        if lengths is not None:
            column = column.in_lists(lengths, np.arange(len(lengths)))
        self._settle(name, [column])
        return self._loaded(name, [column], ".")

    def of_folders(
        self, texts: Sequence[str], source: str, name: str, is_training: bool
    ) -> LoadedArray:
        """Encode each image's folder name as its class. Only in training do digits name one too."""
        is_listed = folded(name) in map(folded, self.layout.categorical)
        if name not in self.encoding.columns and not is_listed:
            classes = sorted(set(Column.of_array(source, name, texts).cells.to_pylist()))
            are_digits = all(each.isdecimal() for each in classes)
            if is_training or not are_digits:
                self.encoding.columns[name] = [name]
                self.encoding.categories[name] = sorted(classes, key=int) if are_digits else classes
        return self.of_names(texts, source, name)

    def _parsed(self, file: TableFile, source: str) -> Table:
        if file.format == "parquet":
            return typed.read_parquet(file.content, source)
        if file.format == "json lines":
            return typed.read_json_lines(file.content, source)
        asked = (column for name in self.inputs for column in self._asked(name))
        expected = [*self.layout.categorical, *asked]
        return read_delimited(file.content, source, expected, self.layout.header)

    def _warn_of_overruled_keys(self) -> None:
        """Warn if the encoding saved with the weights overrules `columns` or `categorical`."""
        saved, conflicts = self.encoding, []
        for name, asked in self.layout.columns.items():
            known = Table("", own := saved.columns.get(name, []), (), np.arange(0))
            if own and [x for each in asked for x in known.matching(each) or [each]] != own:
                conflicts.append(f"`columns` has {listed(asked)} for {name!r}, not {listed(own)}")
        used = [column for each in saved.columns.values() for column in each]
        for name, asked in self.layout.categorical.items():
            for column in namesakes(name, used)[:1]:
                if not (own := saved.categories.get(column, [])):
                    conflicts.append(f"`categorical` has {name!r}, which was a column of numbers")
                elif asked and list(asked) != own:
                    conflicts.append(
                        f"`categorical` has {listed(asked)} for {name!r}, not {listed(own)}"
                    )
        if conflicts:
            warnings.warn(
                f"the columns that were saved with the weights are used, though"
                f" {'; '.join(conflicts)}. Make the model file agree with them and rename the"
                " data's columns, or train anew without these weights",
                stacklevel=1,
            )

    def _asked(self, name: str) -> Sequence[str]:
        return self.encoding.columns.get(name) or self.layout.columns.get(name) or [name]

    def _columns(self, table: Table, name: str, needed: Sequence[str]) -> list[Column]:
        """Return an input's columns: those listed for it, else its namesake, else all unclaimed."""

        def named_for(name: str) -> list[str]:
            return [column for pattern in self._asked(name) for column in table.matching(pattern)]

        if name in self.encoding.columns:
            return list(map(table.column, self.encoding.columns[name]))
        if name in self.layout.columns or named_for(name):
            asked = self._asked(name)
            return [table.column(x) for each in asked for x in table.matching(each) or [each]]
        unnamed = [each for each in needed if not named_for(each)]
        if len(unnamed) > 1:
            raise Error(
                f"{table.source}: no columns are named for the inputs {listed(unnamed)}:"
                " say which are theirs under `train.data.columns`."
                f" The file has {listed(table.names)}"
            )
        taken = {"", *(column for each in self.inputs for column in named_for(each))}
        rest = [each for each in table.names if each not in taken]
        return list(map(table.column, rest or [name]))

    def _shaped(self, name: str, columns: Sequence[Column]) -> Sequence[Column]:
        """Leave columns of lists as they are if each list is a sequence, and else flatten them."""
        sequences, (first, *others) = Sequences(self.inputs, self.encoding), columns
        has_features = self.inputs[name].ndim > 2 and not isinstance(
            self.inputs[name].shape[1], int
        )
        if first.lengths is None or not (has_features or sequences.are_ragged(name, first.lengths)):
            return [column.rectangular() for column in columns]
        for other in others:
            if other.lengths is None:
                raise Error(
                    f"{first.source}: column {first.name!r} has lists, but {other.name!r} not"
                )
            if (differ := other.lengths != first.lengths).any():
                row = int(differ.argmax())
                raise Error(
                    f"{first.source}: row {row + 1} has a list of {first.lengths[row]} in column"
                    f" {first.name!r}, but one of {other.lengths[row]} in {other.name!r}"
                )
        return columns

    def _settle(self, name: str, columns: Sequence[Column]) -> None:
        """Decide, once for all files, which of an input's columns are categories."""
        if name in self.encoding.columns:
            return
        asked = {folded(column): names for column, names in self.layout.categorical.items()}
        for column in columns:
            given = asked.get(folded(column.name))
            if given is None and cells.has_numbers(column):
                continue
            found = given or self.encoding.categories.get(column.name)
            if not found and not self.learns:
                problem = "is not a number, and the weights do not tell this column's categories"
                raise column.error(0, f"{problem}: list them under `train.data.categorical`")
            self.encoding.categories[column.name] = list(found or cells.categories_in(column))
        self.encoding.columns[name] = [column.name for column in columns]

    def _paired(self, name: str, columns: Sequence[Column]) -> list[tuple[Column, list[str]]]:
        """Pair each column with its categories, filed under its name in the training data."""
        settled = zip(columns, self.encoding.columns[name], strict=True)
        return [(column, self.encoding.categories.get(key, [])) for column, key in settled]

    def _loaded(self, name: str, columns: Sequence[Column], mark: str) -> LoadedArray:
        input_, pairs = self.inputs[name], self._paired(name, columns)
        is_whole, widths = input_.dtype not in dtypes.FLOATS, _widths(input_, pairs)
        held_in = dtypes.FLOAT64 if name in self.layout.standardize else input_.dtype
        parts = [
            cells.codes_in(column, categories)
            if categories
            else _within_range(cells.numbers_in(column, mark, is_whole), column, held_in)
            for column, categories in pairs
        ]
        # One number for each cell. In the input a category's cell may take several.
        counts = [column.width for column in columns]
        compact = np.concatenate([x.reshape(-1, n) for x, n in zip(parts, counts, strict=True)], 1)
        owners, spans = np.repeat(range(len(pairs)), counts), np.repeat(widths, counts)
        cell_of = np.repeat(range(len(spans)), spans)  # each feature's

        def describe(offset: int) -> str:
            row, feature = divmod(offset, len(cell_of))
            cell = cell_of[feature]
            column, categories = pairs[owners[cell]]
            index = row * column.width + int(cell - owners.searchsorted(owners[cell]))
            class_ = f", class {compact[row, cell]} of {listed(categories)}," if categories else ""
            return f"{column.place(index)}: {column.quoted(index)}{class_}"

        data: np.ndarray | SparseRows = compact
        if max(widths) > 1:
            widest = columns[widths.index(max(widths))]
            about = f"{widest.source}: column {widest.name!r} has {max(widths)} categories"
            data = SparseRows.one_hot(compact, spans, input_.dtype, about)
        is_category = np.array([bool(categories) for _, categories in pairs])[owners[cell_of]]
        lengths = columns[0].lengths
        rows: Rows = data if lengths is None else RaggedRows.of(data, lengths)
        return LoadedArray(rows, columns[0].source, describe, is_category)


def _within_range(numbers: np.ndarray, column: Column, dtype: DType) -> np.ndarray:
    if dtype in dtypes.FLOATS:
        limit = np.float64(ml_dtypes.finfo(dtype).max)
        if (is_beyond := np.abs(numbers) > limit).any():
            raise column.error(int(is_beyond.argmax()), f"is too large for {dtype}")
    return numbers


def _widths(input_: Value, pairs: Sequence[tuple[Column, list[str]]]) -> list[int]:
    """Return how many of the input's numbers a cell of each column takes.

    A category is its number for an integer input. For a float one it is one-hot, though one of
    two may be a single 0 or 1, if the input is that much narrower.
    """

    def total(widths: Sequence[int]) -> int:
        return sum(width * column.width for width, column in zip(widths, columns, strict=True))

    columns = [column for column, _ in pairs]
    counts = [len(categories) if input_.dtype in dtypes.FLOATS else 0 for _, categories in pairs]
    one_hot = [max(count, 1) for count in counts]
    unit, sizes = "a row", input_.shape[1:]
    if columns[0].lengths is not None:
        unit, sizes = "an element", sizes[1:]
    if not isinstance(wanted := math.prod(sizes), int):
        return one_hot
    for widths in (one_hot, [1 if count == 2 else count for count in one_hot]):
        if total(widths) == wanted:
            return widths
    categories = "".join(f"; {x.name!r} has the categories {listed(y)}" for x, y in pairs if y)
    raise Error(
        f"{columns[0].source}: {declared(input_)} takes {wanted} numbers {unit}, but the columns"
        f" {listed([column.name for column in columns])} give {total(one_hot)}{categories}"
    )
