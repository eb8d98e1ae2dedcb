"""safetensors files, read and written a chunk at a time, with a CRC-32 for each tensor.

The safetensors library needs all tensors in memory to write a file, keeps every page that it has
read resident, and refuses a whole file for one type that it does not know.
"""

from __future__ import annotations

import functools
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.types import TensorType

CHUNK_BYTES = 4 << 20
METADATA = "__metadata__"

_CHECKSUMS = "checksums"  # the note that has them
_LENGTH_BYTES = 8  # the file begins with the length of its header, which is JSON
_LONGEST_HEADER = 100_000_000  # as in the library
_DTYPES: dict[str, DType] = {
    "BOOL": dtypes.BOOL,
    "BF16": dtypes.BFLOAT16,
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose elements are read on demand, as flat chunks."""

    shape: tuple[int, ...]
    dtype: DType | str  # the file's name for it, if NumPy has no such type
    chunks: Callable[[], Iterable[np.ndarray]]

    def read_into(self, flat: np.ndarray) -> None:
        start = 0
        for chunk in self.chunks():
            flat[start : start + chunk.size] = chunk
            start += chunk.size


def write(
    file: IO[bytes],
    types: Mapping[str, TensorType],
    contents: Iterable[Iterable[np.ndarray]],
    notes: Mapping[str, str],
) -> None:
    """Write a safetensors file. `contents` has the chunks of each of the `types`, in order."""
    checksums = dict.fromkeys(types, 0)
    file.seek(len(_header(types, notes, checksums)))  # checksums have a fixed width
    for name, chunks in zip(types, contents, strict=True):
        for chunk in chunks:
            data = np.ascontiguousarray(chunk).view(np.uint8).data
            checksums[name] = zlib.crc32(data, checksums[name])
            file.write(data)
    file.seek(0)
    file.write(_header(types, notes, checksums))


def _header(
    types: Mapping[str, TensorType], notes: Mapping[str, str], checksums: Mapping[str, int]
) -> bytes:
    entries, start = {}, 0
    for name, type_ in types.items():
        offsets = [start, start := start + type_.nbytes]
        entries[name] = {
            "dtype": CODES[type_.dtype],
            "shape": type_.extents,
            "data_offsets": offsets,
        }
    sums = {
        "tensors": {x: f"{CODES[types[x].dtype]} {crc:08x}" for x, crc in checksums.items()},
        "notes": {key: _note_checksum(note) for key, note in notes.items()},
    }
    header = json.dumps({METADATA: {**notes, _CHECKSUMS: json.dumps(sums)}, **entries}).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def _note_checksum(note: str) -> str:
    return f"{zlib.crc32(note.encode(errors='surrogatepass')):08x}"


class TensorFile:
    """The `tensors` and `notes` of an open file. Reading a tensor to its end verifies it."""

    def __init__(self, file: IO[bytes], shown_as: object) -> None:
        self._file, self._shown_as = file, shown_as
        try:
            entries, self._start = _read_header(file)
            self.notes = _checked_notes(entries.pop(METADATA, None) or {})
            _check_layout(entries, file.seek(0, os.SEEK_END) - self._start)
        except OSError as error:
            raise self._unreadable(error) from None
        except Error as error:
            raise Error(f"{shown_as} is not a whole safetensors file: {error}") from None
        self._entries, self._checksums = entries, self._take_checksums()
        self.tensors = {
            name: StoredTensor(
                tuple(entry["shape"]),
                _DTYPES.get(entry["dtype"], entry["dtype"]),
                functools.partial(self._chunks, name),
            )
            for name, entry in entries.items()
        }

    def _take_checksums(self) -> dict[str, list[str]]:
        """Return each tensor's type and checksum, and verify the checksums of the notes."""
        try:
            sums = json.loads(self.notes.pop(_CHECKSUMS, "{}"))
            for key, checksum in sums.get("notes", {}).items():
                if key in self.notes and _note_checksum(self.notes[key]) != checksum:
                    raise self._damaged(f"the note {key!r}")
            return {name: each.split() for name, each in sums.get("tensors", {}).items()}
        except (ValueError, AttributeError):
            return {}  # another tool's note of that name

    def _chunks(self, name: str) -> Iterator[np.ndarray]:
        code, (begin, end) = self._entries[name]["dtype"], self._entries[name]["data_offsets"]
        checksum = 0
        for offset in range(begin, end, CHUNK_BYTES):
            data = self._read(self._start + offset, min(CHUNK_BYTES, end - offset))
            checksum = zlib.crc32(data, checksum)
            yield np.frombuffer(data, _DTYPES[code])
        # A tool that converts a tensor to another type may well carry the notes over.
        saved = self._checksums.get(name, [])
        if saved[:1] == [code] and saved[1:] != [f"{checksum:08x}"]:
            raise self._damaged(f"the tensor {name!r}")

    def _read(self, offset: int, nbytes: int) -> bytes:
        try:
            data = os.pread(self._file.fileno(), nbytes, offset)
        except OSError as error:
            raise self._unreadable(error) from None
        if len(data) < nbytes:
            raise Error(f"{self._shown_as} was cut short while it was being read")
        return data

    def _unreadable(self, error: OSError) -> Error:
        return Error(f"cannot read {self._shown_as}: {error.strerror or error}")

    def _damaged(self, part: str) -> Error:
        return Error(
            f"{self._shown_as} is damaged: {part} does not match its checksum. If it was edited"
            f" on purpose, remove {_CHECKSUMS!r} from the file's metadata"
        )


def _read_header(file: IO[bytes]) -> tuple[dict[str, Any], int]:
    """Return the header's entries, and where the data starts."""
    head = file.read(_LENGTH_BYTES + 1)
    if head.startswith((b"PK\3\4", b"\x80")) and not head.endswith(b"{"):
        raise Error("it looks like a zip archive or a pickle, and pickles are never loaded")
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if len(head) > _LENGTH_BYTES and length > _LONGEST_HEADER:
        raise Error("it does not begin with the length of a header")
    if file.seek(0, os.SEEK_END) < _LENGTH_BYTES + length:
        raise Error("it ends within its header")
    file.seek(_LENGTH_BYTES)
    try:
        entries = json.loads(file.read(length))
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise Error("its header is not a JSON object")
    return entries, _LENGTH_BYTES + length


def _checked_notes(notes: Any) -> dict[str, str]:
    if not isinstance(notes, dict) or not all(isinstance(x, str) for x in notes.values()):
        raise Error("its metadata is not all text")
    return notes


def _check_layout(entries: Mapping[str, Any], nbytes: int) -> None:
    """Check that the tensors fill the `nbytes` after the header, with no gap or overlap."""
    spans = sorted((*_span(name, entry), name) for name, entry in entries.items())
    reached = 0
    for begin, end, name in spans:
        if begin != reached:
            raise Error(f"the tensor {name!r} does not begin where the one before it ends")
        if (reached := end) > nbytes:
            raise Error(f"it ends within the tensor {name!r}")
    if reached < nbytes:
        raise Error("it goes on after its last tensor")


def _span(name: str, entry: Any) -> tuple[int, int]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if all(
            type(size) is int and size >= 0 for size in (*shape, end - begin)
        ):
            if code not in _DTYPES or math.prod(shape) * _DTYPES[code].itemsize == end - begin:
                return begin, end
    raise Error(f"its header has no consistent type, shape and offsets for {name!r}")
