"""A table's named columns, whose cells know their rows."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphc.errors import Error
from graphc.training.data.names import folded, namesakes, the_namesake

_TO_PAD = ": pad them to one length, or give the input's second axis a name"


@dataclass(frozen=True)
class Column:
    source: str
    name: str
    cells: Any  # an Arrow array of text or of numbers
    rows: np.ndarray
    width: int = 1  # cells to a row: a column of lists is flattened
    # Until it is `rectangular`, such a column has a row for each element, and each list's length.
    lengths: np.ndarray | None = None

    @staticmethod
    def of_array(source: str, name: str, texts: Sequence[str | bytes]) -> Column:
        encoded = (x.encode(errors="replace") if isinstance(x, str) else x for x in texts)
        cells = pa.array([each.decode(errors="replace") for each in encoded], pa.string())
        return Column(source, name, pc.utf8_trim_whitespace(cells), np.arange(len(texts)))

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.cells.type) or pa.types.is_large_string(self.cells.type)

    def as_text(self) -> Column:
        """Return the column as trimmed text, in which a null is an empty cell."""
        cells = self.cells if self.is_text else pc.cast(self.cells, pa.large_string())
        return replace(self, cells=pc.utf8_trim_whitespace(pc.fill_null(cells, "")))

    def in_lists(self, lengths: np.ndarray, rows: np.ndarray) -> Column:
        """Return the column with its cells as the elements of lists, which stand in these rows."""
        return replace(self, rows=np.repeat(rows, lengths), lengths=lengths)

    def rectangular(self) -> Column:
        """Return a column of lists with each list as one row of cells."""
        if self.lengths is None:
            return self
        rows = np.arange(len(self.lengths)) + 1  # only typed tables have lists
        length = _common_length(replace(self, rows=rows, width=1), self.lengths, _TO_PAD)
        return replace(self, rows=rows, width=self.width * length, lengths=None)

    def place(self, index: int) -> str:
        return f"{self.source}: row {self.rows[index // self.width]}, column {self.name!r}"

    def quoted(self, index: int) -> str:
        cell = self.cells[index].as_py()
        return repr(cell[:60] if self.is_text else cell)

    def error(self, index: int, problem: str) -> Error:
        return Error(f"{self.place(index)}: {self.quoted(index)} {problem}")


@dataclass(frozen=True)
class Table:
    source: str
    names: Sequence[str]  # empty for a column that is to be passed over
    cells: Sequence[Any]  # an Arrow array for each, of any type
    rows: np.ndarray
    delimiter: str = ""

    @functools.cached_property
    def _numbers(self) -> dict[str, list[int]]:
        numbers: dict[str, list[int]] = {}
        for number, name in enumerate(self.names):
            numbers.setdefault(folded(name), []).append(number)
        return numbers

    def matching(self, pattern: str) -> list[str]:
        """Return the column names that a name, or a pattern with `*`, stands for."""
        names = self.names
        if found := namesakes(pattern, (names[n] for n in self._numbers.get(folded(pattern), []))):
            return found
        pattern = folded(pattern).replace("[", "[[]").replace("?", "[?]")
        candidates = filter(None, names) if "*" in pattern else ()
        return [name for name in candidates if fnmatch.fnmatchcase(folded(name), pattern)]

    def column(self, name: str) -> Column:
        try:
            own = the_namesake("column", name, self.matching(name) or self.names)
        except Error as error:
            raise Error(f"{self.source}: {error}") from None
        column = Column(self.source, own, self.cells[self.names.index(own)], self.rows)
        try:
            return _plain(column)
        except pa.ArrowException:
            problem = f"has the type {column.cells.type}, which is neither numbers nor text"
            raise Error(f"{self.source}: column {own!r} {problem}") from None


def _plain(column: Column) -> Column:
    """Convert a column's cells to numbers or text. Dates and the like become text, as in CSV."""
    while True:
        cells, type_ = column.cells, column.cells.type
        if isinstance(type_, pa.BaseExtensionType):
            column = replace(column, cells=pc.cast(cells, type_.storage_type))
        elif pa.types.is_dictionary(type_):
            column = replace(column, cells=pc.cast(cells, type_.value_type))
        elif isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            column = _flattened(column)
        elif pa.types.is_integer(type_) or pa.types.is_floating(type_) or type_ == pa.bool_():
            return column
        else:
            return column.as_text()


def _flattened(column: Column) -> Column:
    lengths = np.asarray(pc.fill_null(pc.list_value_length(column.cells), -1), np.int64)
    if (lengths < 0).any():
        raise Error(f"{column.place(int(lengths.argmin()))}: the value is missing")
    elements = replace(column, cells=pc.list_flatten(column.cells))
    if column.lengths is None:
        return elements.in_lists(lengths, column.rows)
    length = _common_length(column, lengths, ": pad them to one length") if len(lengths) else 1
    return replace(elements, width=column.width * length)


def _common_length(column: Column, lengths: np.ndarray, advice: str) -> int:
    if not lengths.all():
        raise Error(f"{column.place(int(lengths.argmin()))}: the value is missing")
    if (is_other := lengths != lengths[0]).any():
        index = int(is_other.argmax())
        problem = f"a list of {lengths[index]}, but row {column.rows[0]} has one of {lengths[0]}"
        raise Error(f"{column.place(index)}: {problem}{advice}")
    return int(lengths[0])
