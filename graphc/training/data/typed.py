"""Parquet and JSON Lines, whose columns have names and types. Arrow reads both."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from graphc.errors import Error
from graphc.training.data.delimited import BLOCK_BYTES, as_utf8
from graphc.training.data.table import Table

_PANDAS_INDEX = "__index_level_"


def read_parquet(content: bytes, source: str) -> Table:
    return _table(lambda: pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read(), source)


def read_json_lines(content: bytes, source: str) -> Table:
    def read() -> Any:
        text, options = as_utf8(content), pyarrow.json.ReadOptions(False, BLOCK_BYTES)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(text), options)
        except pa.ArrowInvalid as error:
            raise Error(_first_bad_line(text) or error) from None
        # Arrow takes text for a time if it can, and would spell it otherwise.
        if times := [(x.name, pa.string()) for x in table.schema if pa.types.is_timestamp(x.type)]:
            as_text = pyarrow.json.ParseOptions(pa.schema(times))
            again = pyarrow.json.read_json(pa.BufferReader(text), options, as_text)
            return again.select(table.column_names)
        return table

    return _table(read, source)


def _first_bad_line(text: bytes) -> str | None:
    """Describe the first line that is no JSON object, since Arrow's errors give no position."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON value: write a number, or null")

    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip() and not isinstance(json.loads(line, parse_constant=refuse), dict):
                raise ValueError("it is no object")
        except (ValueError, RecursionError) as error:
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            return f"line {number}: {problem}. JSON Lines has one object on each line"
    return None


def _table(read: Callable[[], Any], source: str) -> Table:
    try:
        table = read()
        table.validate(full=True)
        while any(pa.types.is_struct(field.type) for field in table.schema):
            table = table.flatten()  # to columns such as `size.width`
        names = ["" if name.startswith(_PANDAS_INDEX) else name for name in table.column_names]
    except (Error, pa.ArrowException, OSError, UnicodeError) as error:
        raise Error(f"cannot read {source}: {error}") from None
    if table.num_rows == 0:
        raise Error(f"{source} has no rows")
    return Table(source, names, table.columns, np.arange(table.num_rows) + 1)
