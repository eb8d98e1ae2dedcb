"""A graph's state as a safetensors file. Params keep their names, so other tools can read it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from graphc.errors import Error
from graphc.files import replacing
from graphc.ir.state import Role
from graphc.ir.types import TensorType
from graphc.model.store import Store

FORMAT = 1
ENCODING = "encoding"  # the note that belongs to the weights, and so is restored with them

_Path = str | os.PathLike[str]
_NOTES = "__metadata__"
_LENGTH_BYTES = 8  # the file begins with the length of its header, which is JSON
_PYTORCH_COUNTER = ".num_batches_tracked"  # beside each batch norm; no result depends on it
_PROBLEMS_SHOWN = 12


def save(
    store: Store,
    path: _Path,
    notes: Mapping[str, str] | None = None,
    check: Callable[[Mapping[str, np.ndarray]], None] | None = None,
) -> None:
    """`check` sees the tensors first, and may raise to leave the file as it is."""

    def write(tensors: dict[str, np.ndarray]) -> None:
        if check is not None:
            check(tensors)
        content = memoryview(safetensors.numpy.save(tensors))
        end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        # The library would shuffle the notes, and equal runs are to give equal files.
        own = {_NOTES: {"graphc": str(FORMAT), **store.notes, **(notes or {})}}
        header = json.dumps(own | json.loads(bytes(content[_LENGTH_BYTES:end]))).encode()
        header += b" " * (-len(header) % _LENGTH_BYTES)
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines([len(header).to_bytes(_LENGTH_BYTES, "little"), header, content[end:]])

    if _NOTES in store.variables:
        raise Error(f"cannot write {path}: safetensors has no room for a param named {_NOTES}")
    store.export(_saved_names(store), write)


def restore(store: Store, path: _Path, strict: bool) -> list[str]:
    """Nothing changes unless all is well. Returns the names that did not match."""
    tensors, notes = read(path)
    problems = dict(_mismatches(store, tensors))
    if problems and strict:
        lines = [f"{name!r} {problem}" for name, problem in problems.items()]
        if len(lines) > _PROBLEMS_SHOWN + 1:
            lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN} more"]
        raise Error("\n  ".join([f"{path} does not fit this graph:", *lines]))
    with store.lock:
        store.faults.check(wait=True)
        for name in _saved_names(store):
            if name in tensors and name not in problems:
                store.write(name, tensors[name])
            elif strict:
                store.reset(name)  # momentum from before would not belong to these weights
        if not problems:
            store.notes = {key: note for key, note in notes.items() if key == ENCODING}
    return list(problems)


def read(path: _Path, shown_as: object = None) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the notes that were saved with them."""
    with _opened(path, shown_as or path) as file:
        return {name: file.get_tensor(name) for name in list(file.keys())}, file.metadata() or {}


def read_notes(path: _Path) -> dict[str, str]:
    with _opened(path, path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: _Path, shown: object) -> Iterator[Any]:
    if not os.path.isfile(path):
        raise Error(f"cannot read {shown}: there is no such file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            if (found := (file.metadata() or {}).get("graphc", str(FORMAT))) != str(FORMAT):
                raise Error(f"{shown} has format {found}, and this graphc reads format {FORMAT}")
            yield file
    except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise Error(f"{shown} is not a whole safetensors file: {_damage(path) or error}") from None


def _damage(path: _Path) -> str | None:
    """Where a file was cut short, if it was."""
    with (
        suppress(OSError, ValueError, TypeError, LookupError, AttributeError),
        open(path, "rb") as file,
    ):
        head = file.read(_LENGTH_BYTES + 1)
        if head.startswith((b"PK\3\4", b"\x80")) and not head.endswith(b"{"):
            return "it looks like a zip archive or a pickle, and pickles are never loaded"
        if len(head) > _LENGTH_BYTES and not head.endswith(b"{"):
            return None
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        if (present := os.path.getsize(path) - _LENGTH_BYTES - length) < 0:
            return "it ends within its header"
        entries = json.loads(b"{" + file.read(length - 1))
        ends = (
            (entry["data_offsets"][1], name) for name, entry in entries.items() if name != _NOTES
        )
        return f"it ends within the tensor {min(end for end in ends if end[0] > present)[1]!r}"
    return None


def _mismatches(store: Store, tensors: Mapping[str, np.ndarray]) -> Iterator[tuple[str, str]]:
    for name, tensor in tensors.items():
        found = TensorType(tensor.shape, tensor.dtype)
        if name in store.variables and found != (wanted := store.variables[name].type):
            yield name, f"is {found} in the file, but {wanted} in the graph"
    for name in _saved_names(store):
        if name not in tensors and Role.of(name) is Role.PARAM:
            yield name, "is not in the file"
    for name in tensors:
        is_param = Role.of(name) is Role.PARAM and not name.endswith(_PYTORCH_COUNTER)
        if is_param and name not in store.variables:
            yield name, "is in the file, but not in the graph"


def _saved_names(store: Store) -> list[str]:
    return [name for name in store.variables if Role.of(name) is not Role.FAULT]
