"""Reading a data file, whose format is told by its content. Pickles are never loaded."""

from __future__ import annotations

import bz2
import gzip
import lzma
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from graphc.errors import Error
from graphc.model import checkpoint

# Arrays by name, one array, or text.
Content: TypeAlias = Mapping[str, np.ndarray] | np.ndarray | bytes

_PACKINGS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_FOREIGN = {
    b"\x80": "a pickle, and loading one could run its code: save the arrays as .npz",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    b"PAR1": "a Parquet file: save it as CSV or .npz",
    b"\x89HDF": "an HDF5 file: save the arrays as .npz",
}
_DAMAGE = (
    *(ValueError, EOFError, SyntaxError, TypeError, RuntimeError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)


@contextmanager
def opened(path: Path) -> Iterator[Content]:
    """Within the block, an archive's arrays are read as they are asked for."""
    with ExitStack() as stack:
        with _reading(path):
            content = _content(_unpacked(stack.enter_context(path.open("rb")), stack), path)
        yield content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Error(f"cannot read {path}: it does not fit in memory") from None
    except (OSError, *_DAMAGE) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _unpacked(file: Any, stack: ExitStack) -> IO[bytes]:
    """A plain file, which can be mapped into memory."""
    unpack = next((way for magic, way in _PACKINGS.items() if file.peek(8).startswith(magic)), None)
    if unpack is None and file.seekable():
        return file
    plain = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(unpack(file) if unpack else file, plain, 1 << 20)
    plain.seek(0)
    return plain


def _content(file: IO[bytes], path: Path) -> Content:
    head = file.read(16)
    file.seek(0)
    if head.startswith(b"\x93NUMPY"):
        return np.asarray(np.load(file.name, mmap_mode="r", allow_pickle=False))
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _Archive(file, path)
    if head[4:9] == b"\0\0\0\0{":
        return checkpoint.read(file.name, shown_as=path)[0]
    if len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES:
        return _idx(file)
    if kind := next((kind for magic, kind in _FOREIGN.items() if head.startswith(magic)), None):
        raise Error(f"{path} is {kind}")
    if suffix := next((x for x in path.suffixes if x in (".npz", ".npy", ".safetensors")), None):
        raise Error(f"{path} is not a {suffix} file, in spite of its name")
    return file.read()


def _idx(file: IO[bytes]) -> np.ndarray:
    """MNIST's format: a type and a rank, the sizes, and then the elements, all big-endian."""
    _, _, code, rank = file.read(4)
    if len(sizes := file.read(4 * rank)) < 4 * rank:
        raise ValueError("it ends within its IDX header")
    shape, dtype = np.frombuffer(sizes, ">u4").tolist(), np.dtype(_IDX_TYPES[code])
    start, wanted = file.tell(), math.prod(shape) * dtype.itemsize
    if (found := file.seek(0, 2) - start) != wanted:
        raise ValueError(f"an IDX array of shape {shape} takes {wanted} bytes, and it has {found}")
    return np.asarray(np.memmap(file.name, dtype, "r", start, tuple(shape)))


class _Archive(Mapping[str, np.ndarray]):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._path, self._zip = path, zipfile.ZipFile(file)
        members = self._zip.namelist()
        self._names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
        if "xl/workbook.xml" in members or "content.xml" in members:
            raise Error(f"{path} is a spreadsheet: save it as CSV")
        if members and not self._names:
            raise Error(f"{path} is a zip archive without .npy arrays: unpack it")

    def __getitem__(self, name: str) -> np.ndarray:
        with _reading(self._path), self._zip.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
