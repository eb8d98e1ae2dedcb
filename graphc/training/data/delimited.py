"""CSV and its kin, as columns of text. Arrow's reader does the parsing."""

from __future__ import annotations

import codecs
import csv
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from graphc.errors import Error
from graphc.training.data.headers import COMMENT, CsvHeader, find_header, with_tabs_for_spaces
from graphc.training.data.names import folded
from graphc.training.data.table import Table

BLOCK_BYTES = 64 << 20  # no row may be longer

_TOTALS = ("total", "totals", "grand total", "sum", "average")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_delimited(
    content: bytes, source: str, expected: Iterable[str], has_header: bool | None
) -> Table:
    try:
        content = with_tabs_for_spaces(as_utf8(content))
        header = find_header(content, expected, has_header)
        cells, rows, empty = _body(content[header.start :].rstrip(b"\r\n "), header)
        _refuse_totals(cells[0], rows)
    except (Error, pa.ArrowException, csv.Error) as error:
        raise Error(f"{source}: {error}") from None
    if header.doubt:
        warnings.warn(f"{source}: {header.doubt}", stacklevel=1)
    if empty:
        which = f"{len(empty)} empty rows, from row {empty[0]} on, are"
        warnings.warn(
            f"{source}: {which if empty[1:] else f'the empty row {empty[0]} is'} passed over, so"
            " results do not line up with the file's rows. Delete empty rows, or fill them in",
            stacklevel=1,
        )
    return Table(source, header.names, cells, rows, header.delimiter)


def as_utf8(content: bytes) -> bytes:
    """Re-encode text as UTF-8. Without a byte-order mark, what is not UTF-8 is read as cp1252."""
    codec = next((x for mark, x in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(codec)
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise Error("this is neither text, nor a Parquet, .npz, .npy, IDX or safetensors file")
    return text.rstrip("\x1a").encode()


def _body(content: bytes, header: CsvHeader) -> tuple[list[Any], np.ndarray, list[int]]:
    """Parse the rows below the header. Return columns, row numbers, and empty rows' numbers."""
    width, others = len(header.names), dict[int, str]()

    def set_aside(row: Any) -> str:
        others[row.number - 1 + header.first_row] = row.text
        return "skip"

    keys = list(map(str, range(max(header.cells, width))))
    columns = pyarrow.csv.read_csv(
        pa.py_buffer(content + b"\n"),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=BLOCK_BYTES),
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
    columns = [x.slice(kept[0], len(kept)) if is_run else x.take(kept) for x in columns]
    return columns, rows[kept], rows[blank].tolist()


def _with_uneven_rows(
    columns: list[Any], rows: np.ndarray, texts: dict[int, str], header: CsvHeader
) -> tuple[list[Any], np.ndarray]:
    """Add the rows with spare empty cells. Refuse other uneven rows, whose cells may have slid."""
    width, added = len(columns), {}
    for number, text in texts.items():
        cells = next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True), [])
        if text.startswith(COMMENT) and "\n" not in text:
            continue
        if not "".join(cells).strip():
            cells = [""] * width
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
