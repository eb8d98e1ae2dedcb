"""A table's columns, as the arrays of a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphc.errors import Error
from graphc.frontends.layout import Layout
from graphc.ir import dtypes
from graphc.ops.value import Value
from graphc.training.data import cells
from graphc.training.data.encoding import Encoding
from graphc.training.data.found import Found, declared
from graphc.training.data.headers import folded, listed
from graphc.training.data.table import Column, Table, read_table


@dataclass(frozen=True)
class Features:
    inputs: Mapping[str, Value]
    layout: Layout
    encoding: Encoding  # which grows by what is learned
    learns: bool

    def of_text(self, content: bytes, source: str, names: Sequence[str]) -> dict[str, Found]:
        layout = self.layout
        expected = [*layout.categorical, *(x for name in self.inputs for x in self._asked(name))]
        table = read_table(content, source, expected, layout.header)
        if not self.encoding.columns:  # later files need not have all of them
            for name in layout.categorical:
                table.column(name)
        columns = {name: self._columns(table, name, names) for name in names}
        for name in names:
            self._settle(name, columns[name])
        numeric = [x for name in names for x in self._paired(name, columns[name]) if not x[1]]
        mark = cells.decimal_mark([x for x, _ in numeric], table.header.delimiter, layout.decimal)
        return {name: self._found(name, columns[name], mark) for name in names}

    def of_names(self, texts: Sequence[str | bytes], source: str, name: str) -> Found:
        """An array of class names."""
        if len(self.encoding.columns.get(name, [name])) != 1:
            raise Error(f"{source}: {declared(self.inputs[name])} takes numbers, and not names")
        self._settle(name, columns := [Column.of_array(source, name, texts)])
        return self._found(name, columns, ".")

    def _asked(self, name: str) -> Sequence[str]:
        return self.encoding.columns.get(name) or self.layout.columns.get(name) or [name]

    def _columns(self, table: Table, name: str, needed: Sequence[str]) -> list[Column]:
        """Those that were named for an input; else its namesake; else those that no other takes."""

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
                f" The file has {listed(table.header.names)}"
            )
        taken = {"", *(column for each in self.inputs for column in named_for(each))}
        rest = [each for each in table.header.names if each not in taken]
        return list(map(table.column, rest or [name]))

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
        """Each with its categories, which are filed under its name in the training data."""
        settled = zip(columns, self.encoding.columns[name], strict=True)
        return [(column, self.encoding.categories.get(key, [])) for column, key in settled]

    def _found(self, name: str, columns: Sequence[Column], mark: str) -> Found:
        input_, pairs = self.inputs[name], self._paired(name, columns)
        is_whole, widths = input_.dtype not in dtypes.FLOATS, _widths(input_, pairs)
        parts = []
        for (column, categories), width in zip(pairs, widths, strict=True):
            if not categories:
                parts.append(cells.numbers_in(column, mark, is_whole)[:, None])
            else:
                codes = cells.codes_in(column, categories)[:, None]
                parts.append(codes if width == 1 else codes == np.arange(width))
        data, owners = np.concatenate(parts, axis=1), np.repeat(range(len(pairs)), widths)

        def describe(offset: int) -> str:
            row, feature = divmod(offset, len(owners))
            column, categories = pairs[owners[feature]]
            class_ = f", class {data[row, feature]} of {listed(categories)}," if categories else ""
            return f"{column.place(row)}: {column.quoted(row)}{class_}"

        is_category = np.array([bool(categories) for _, categories in pairs])[owners]
        found = Found(data, columns[0].source, describe, is_category)
        found.refuse_overflow(dtypes.FLOAT64 if name in self.layout.standardize else input_.dtype)
        return found


def _widths(input_: Value, pairs: Sequence[tuple[Column, list[str]]]) -> list[int]:
    """A category is its number for an integer input. For a float one it is one-hot, though one of
    two may be a single 0 or 1, if the input is that much narrower."""
    counts = [len(categories) if input_.dtype in dtypes.FLOATS else 0 for _, categories in pairs]
    one_hot = [max(count, 1) for count in counts]
    if not all(isinstance(size, int) for size in input_.shape[1:]):
        return one_hot
    wanted = math.prod(input_.type.extents[1:])
    for widths in (one_hot, [1 if count == 2 else count for count in one_hot]):
        if sum(widths) == wanted:
            return widths
    columns = [column for column, _ in pairs]
    categories = "".join(f"; {x.name!r} has the categories {listed(y)}" for x, y in pairs if y)
    raise Error(
        f"{columns[0].source}: {declared(input_)} takes {wanted} numbers a row, but the columns"
        f" {listed([column.name for column in columns])} give {sum(one_hot)}{categories}"
    )
