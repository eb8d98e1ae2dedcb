"""CSV and TSV, as columns of text whose cells know their rows. Arrow's reader does the parsing."""

from __future__ import annotations

import codecs
import csv
import fnmatch
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from graphc.errors import Error
from graphc.training.data.headers import (
    COMMENT,
    Header,
    find_header,
    folded,
    namesakes,
    the_namesake,
)

_BLOCK_BYTES = 64 << 20  # no row may be longer
_TOTALS = ("total", "totals", "grand total", "sum", "average")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Column:
    source: str
    name: str
    cells: Any  # an Arrow array of text
    rows: np.ndarray

    @staticmethod
    def of_array(source: str, name: str, texts: Sequence[str | bytes]) -> Column:
        cells = pa.array([x if isinstance(x, str) else x.decode(errors="replace") for x in texts])
        return Column(source, name, pc.utf8_trim_whitespace(cells), np.arange(len(texts)))

    def place(self, index: int) -> str:
        return f"{self.source}: row {self.rows[index]}, column {self.name!r}"

    def quoted(self, index: int) -> str:
        return repr(self.cells[index].as_py()[:60])

    def error(self, index: int, problem: str) -> Error:
        return Error(f"{self.place(index)}: {self.quoted(index)} {problem}")


@dataclass(frozen=True)
class Table:
    source: str
    header: Header
    cells: Sequence[Any]
    rows: np.ndarray

    @functools.cached_property
    def _numbers(self) -> dict[str, list[int]]:
        numbers: dict[str, list[int]] = {}
        for number, name in enumerate(self.header.names):
            numbers.setdefault(folded(name), []).append(number)
        return numbers

    def matching(self, pattern: str) -> list[str]:
        """The names that a name, or a pattern with `*`, stands for."""
        names = self.header.names
        if found := namesakes(pattern, (names[n] for n in self._numbers.get(folded(pattern), []))):
            return found
        pattern = folded(pattern).replace("[", "[[]").replace("?", "[?]")
        candidates = filter(None, names) if "*" in pattern else ()
        return [name for name in candidates if fnmatch.fnmatchcase(folded(name), pattern)]

    def column(self, name: str) -> Column:
        names = self.header.names
        try:
            own = the_namesake("column", name, self.matching(name) or names)
        except Error as error:
            raise Error(f"{self.source}: {error}") from None
        cells = pc.utf8_trim_whitespace(self.cells[names.index(own)])
        return Column(self.source, own, cells, self.rows)


def read_table(
    content: bytes, source: str, expected: Iterable[str], has_header: bool | None
) -> Table:
    try:
        content = _as_utf8(content)
        header = find_header(content, expected, has_header)
        cells, rows = _body(content[header.start :], header)
        _refuse_totals(cells[0], rows)
    except (Error, pa.ArrowException, csv.Error) as error:
        raise Error(f"{source}: {error}") from None
    return Table(source, header, cells, rows)


def _as_utf8(content: bytes) -> bytes:
    """Text without a byte-order mark that is not UTF-8 is taken to be from a Western Windows."""
    codec = next((x for mark, x in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(codec)
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise Error("this is neither text, nor an .npz, .npy, IDX or safetensors file")
    return text.rstrip("\x1a").encode()


def _body(content: bytes, header: Header) -> tuple[list[Any], np.ndarray]:
    """The columns, and the number of each row. Blank rows are left out."""
    width, others = len(header.names), dict[int, str]()

    def set_aside(row: Any) -> str:
        others[row.number - 1 + header.first_row] = row.text
        return "skip"

    keys = list(map(str, range(max(header.cells, width))))
    columns = pyarrow.csv.read_csv(
        pa.py_buffer(content + b"\n"),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    ).columns
    rows = np.setdiff1d(np.arange(len(columns[0]) + len(others)) + header.first_row, list(others))
    if len(rows) and columns[-1][-1].as_py().endswith("\n"):  # the one that was added above
        raise Error(f"row {rows[-1]} opens a quotation that is never closed")
    for extra in columns[width:]:
        if len(filled := np.flatnonzero(~_is_blank(extra))):
            raise Error(f"row {rows[filled[0]]} has more cells than the {width} of the header")
    columns, rows = _with_uneven_rows(columns[:width], rows, others, header)
    blank = np.arange(len(rows))
    for column in columns:
        blank = blank[_is_blank(column.take(blank))] if len(blank) else blank
    if len(blank) == len(rows):
        raise Error("there are no rows below the header")
    kept = np.delete(np.arange(len(rows)), blank)
    if f'{header.delimiter} "'.encode() in content:  # Arrow takes such quotes for text
        columns = [pc.replace_substring_regex(x, r'^\s+"(.*)"\s*$', r"\1") for x in columns]
    is_run = kept[-1] - kept[0] + 1 == len(kept)
    return [x.slice(kept[0], len(kept)) if is_run else x.take(kept) for x in columns], rows[kept]


def _with_uneven_rows(
    columns: list[Any], rows: np.ndarray, texts: dict[int, str], header: Header
) -> tuple[list[Any], np.ndarray]:
    """A row may have empty cells to spare. In any other uneven row, the cells may have slipped."""
    width, added = len(columns), {}
    for number, text in texts.items():
        cells = next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True), [])
        if (text.startswith(COMMENT) and "\n" not in text) or not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise Error(f"row {number} has {len(cells)} cells, and not {width}: {text[:60]!r}")
        added[number] = cells[:width]
    if not added:
        return columns, rows
    order = np.argsort(rows := np.concatenate([rows, list(added)]))
    more = map(pa.array, zip(*added.values(), strict=True))
    joined = (pa.chunked_array([*a.chunks, b]) for a, b in zip(columns, more, strict=True))
    return [column.take(order) for column in joined], rows[order]


def _refuse_totals(first: Any, rows: np.ndarray) -> None:
    last = first[-1].as_py()
    if folded(last).rstrip(":") in _TOTALS and pc.index(first, last).as_py() == len(rows) - 1:
        raise Error(f"row {rows[-1]} begins with {last!r}, and so is no example: remove it")


def _is_blank(cells: Any) -> np.ndarray:
    return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() == 0)
