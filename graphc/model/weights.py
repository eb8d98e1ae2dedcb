"""What weights are restored from: a safetensors file, a sharded checkpoint, or a mapping."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import Error
from graphc.files import as_path
from graphc.ir import dtypes
from graphc.model import sharded_checkpoint
from graphc.model.tensor_file import CHUNK_BYTES, StoredTensor, TensorFile
from graphc.runtime.array import Array, accepted

FORMAT = 1  # of a checkpoint in one file

_INDEX = ".index.json"
# What a folder's weights may be called, in order of preference.
_IN_A_FOLDER = (
    f"model.safetensors{_INDEX}",
    "model.safetensors",
    f"*.safetensors{_INDEX}",
    "*.safetensors",
)


class Weights(NamedTuple):
    name: str  # for messages
    tensors: Mapping[str, StoredTensor]
    notes: dict[str, str] | None  # a mapping has none


@contextmanager
def opened(source: Any) -> Iterator[Weights]:
    """Open weights. Files stay open, so one that is replaced meanwhile is read as it was."""
    if isinstance(source, Mapping):
        tensors = {name: _in_memory(name, value) for name, value in source.items()}
        yield Weights("the mapping", tensors, None)
        return
    if isinstance(source, list | tuple) and source:
        with ExitStack() as stack:
            yield _merged([stack.enter_context(opened(each)) for each in source])
        return
    path = as_path(source, "weights come from a path, or a mapping of names to arrays")
    path = _in_folder(path) if os.path.isdir(path) else path
    with ExitStack() as stack:
        if path.name.endswith(_INDEX):
            yield _sharded(path, stack)
        else:
            file = _open(path, stack)
            tensors = dict(file.tensors)
            if file.notes.get("graphc") == sharded_checkpoint.FORMAT:
                note = file.notes.pop(sharded_checkpoint.NOTE, "")
                tensors |= sharded_checkpoint.tensors_of(
                    path, note, lambda shard: _open(shard, stack)
                )
            yield Weights(str(path), tensors, file.notes)


def is_sharded(found: Weights) -> bool:
    return any(isinstance(each, sharded_checkpoint.SplitTensor) for each in found.tensors.values())


def chunks_of(value: Array | np.ndarray) -> Iterator[np.ndarray]:
    """Yield an array's elements on the host, a few MB at a time."""
    if isinstance(value, Array) and value.spread.split is not None:
        value = value.numpy()  # flattening would gather it on one device
    flat, step = value.reshape(-1), CHUNK_BYTES // value.dtype.itemsize
    for start in range(0, value.size, step):
        yield np.asarray(flat[start : start + step])


def _merged(parts: Sequence[Weights]) -> Weights:
    """Lay each of several sets of weights over those before, such as adapters over a base."""
    tensors = {name: x for part in parts for name, x in part.tensors.items()}
    notes = {key: note for part in parts for key, note in (part.notes or {}).items()}
    has_file = any(part.notes is not None for part in parts)
    return Weights(" with ".join(part.name for part in parts), tensors, notes if has_file else None)


def _in_memory(name: Any, value: Any) -> StoredTensor:
    if not isinstance(name, str):
        raise Error(f"the names of weights are strings, and not {name!r}")
    if isinstance(value, np.ndarray) and value.dtype.name not in map(str, dtypes.ALL):
        return StoredTensor(value.shape, value.dtype.name, tuple)
    try:
        data = accepted(value, None)
    except Error as error:
        raise Error(f"cannot restore {name!r}: {error}") from None
    return StoredTensor(data.shape, data.dtype, functools.partial(chunks_of, data))


def _in_folder(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        found = sorted(x for x in folder.glob(pattern) if not x.name.startswith("."))
        if len(found) > 1:
            raise Error(
                f"{folder} has {found[0].name}, {found[1].name} and no model.safetensors{_INDEX}"
                " that joins them: name one file"
            )
        if found:
            return found[0]
    raise Error(f"{folder} is a folder without a .safetensors file")


def _open(path: Path, stack: ExitStack) -> TensorFile:
    if not os.path.isfile(path):
        raise Error(f"cannot read {path}: there is no such file")
    try:
        file = TensorFile(stack.enter_context(path.open("rb")), path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if (found := file.notes.get("graphc", str(FORMAT))) not in (
        str(FORMAT),
        sharded_checkpoint.FORMAT,
    ):
        raise Error(f"{path} has format {found}, and this graphc reads format {FORMAT}")
    return file


def _sharded(index: Path, stack: ExitStack) -> Weights:
    """Open a checkpoint in Hugging Face's layout, whose `weight_map` names each tensor's file."""
    weight_map = _weight_map(index)
    shards = {x: _open(index.parent / x, stack) for x in dict.fromkeys(weight_map.values())}
    tensors = {name: x for shard in shards.values() for name, x in shard.tensors.items()}
    for name, shard in weight_map.items():
        if name not in shards[shard].tensors:
            raise Error(f"{index} says that {shard} has {name!r}, but it has not")
        tensors[name] = shards[shard].tensors[name]
    notes = {key: note for shard in shards.values() for key, note in shard.notes.items()}
    return Weights(str(index), tensors, notes)


def _weight_map(index: Path) -> dict[str, str]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        shards = list(map(Path, weight_map.values()))
    except OSError as error:
        raise Error(f"cannot read {index}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error(f"{index} is not JSON with a `weight_map` from tensors to files") from None
    if outside := [shard for shard in shards if shard.is_absolute() or ".." in shard.parts]:
        raise Error(f"{index} names {outside[0]}, which is outside its folder")
    return weight_map
