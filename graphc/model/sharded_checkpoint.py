"""The format of a sharded checkpoint.

Its file holds the whole tensors, and a note that lists the split ones and names a folder beside
it. That has a safetensors file for each rank. Replacing the file replaces the whole set.
"""

from __future__ import annotations

import functools
import glob
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.sharding import Split
from graphc.ir.types import TensorType, with_axis
from graphc.model.tensor_file import CHUNK_BYTES, StoredTensor, TensorFile

FORMAT = "1, sharded"
NOTE = "shards"
_FOLDER = re.compile(r"[^/\0]+\.ranks-[0-9a-f]{12}")


@dataclass(frozen=True)
class SplitTensor(StoredTensor):
    split: Split
    shard: Callable[[int], np.ndarray]

    def part(self, wanted: range) -> np.ndarray:
        """Return a range along the split axis, from just the files that have some of it."""
        axis, dtype = self.split.axis, self.dtype
        parts = [np.empty(with_axis(self.shape, axis, 0), dtype)]
        for rank, own in enumerate(self.split.ranges):
            if common := range(max(own.start, wanted.start), min(own.stop, wanted.stop)):
                rows = slice(common.start - own.start, common.stop - own.start)
                parts.append(self.shard(rank)[(*[slice(None)] * axis, rows)])
        return np.concatenate(parts, axis)


def new_folder(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return real.with_name(f"{real.name}.ranks-{uuid.uuid4().hex[:12]}")


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.safetensors"


def remove_folders(path: Path, kept: Path | None = None) -> None:
    """Remove the shards of the checkpoints that `path` has been, or was to become."""
    for found in map(Path, glob.glob(f"{glob.escape(os.path.realpath(path))}.ranks-{'?' * 12}")):
        if _FOLDER.fullmatch(found.name) and found != kept:
            shutil.rmtree(found, ignore_errors=True)


def note_of(folder: Path, tensors: Mapping[str, tuple[TensorType, Split]]) -> str:
    listed = {
        name: [type_.dtype.name, type_.extents, split.axis, _runs(split.sizes)]
        for name, (type_, split) in tensors.items()
    }
    return json.dumps({"folder": folder.name, "tensors": listed})


def tensors_of(
    path: Path, note: str, opened: Callable[[Path], TensorFile]
) -> dict[str, SplitTensor]:
    """Return the split tensors of the checkpoint at `path`. Their files are opened on demand."""
    try:
        described = json.loads(note)
        if not _FOLDER.fullmatch(described["folder"]):
            raise ValueError
        folder = Path(os.path.realpath(path)).with_name(described["folder"])
        file = functools.cache(lambda rank: opened(file_of(folder, rank)))
        tensors = {name: _tensor(path, file, name, *x) for name, x in described["tensors"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, MemoryError, Error):
        raise Error(f"{path} is damaged: its list of shards cannot be read") from None
    if not folder.is_dir():
        raise Error(f"{path} is sharded, and needs the folder {folder.name} beside it")
    return tensors


def _runs(sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(size, len(list(ranks))) for size, ranks in itertools.groupby(sizes)]


def _tensor(
    path: Path,
    file: Callable[[int], TensorFile],
    name: str,
    dtype_name: str,
    extents: list[int],
    axis: int,
    runs: list[list[int]],
) -> SplitTensor:
    dtype, shape = dtypes.as_dtype(dtype_name), tuple(extents)
    split = Split(axis, tuple(x for size, count in runs for x in [size] * count))
    if (
        not all(type(x) is int and x >= 0 for x in (axis, *shape, *split.sizes))
        or sum(split.sizes) != shape[axis]
    ):
        raise ValueError

    def stored(rank: int) -> StoredTensor:
        found = file(rank).tensors.get(name)
        if found is None or (found.shape, found.dtype) != (split.shape_of(shape, rank), dtype):
            raise Error(f"{path} is damaged: the file of rank {rank} lacks its shard of {name!r}")
        return found

    def shard(rank: int) -> np.ndarray:
        (own := stored(rank)).read_into((whole := np.empty(own.shape, dtype)).reshape(-1))
        return whole

    def chunks() -> Iterator[np.ndarray]:
        ranks, step = range(len(split.sizes)), CHUNK_BYTES // dtype.itemsize
        if split.is_contiguous(shape):
            yield from (chunk for rank in ranks for chunk in stored(rank).chunks())
        else:
            flat = np.concatenate(list(map(shard, ranks)), axis).reshape(-1)
            yield from (flat[start : start + step] for start in range(0, flat.size, step))

    return SplitTensor(shape, dtype, chunks, split, shard)
