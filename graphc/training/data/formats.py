"""Reading a data file, packed or not. Pickles are never loaded."""

from __future__ import annotations

import math
import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeAlias

import numpy as np

from graphc.errors import Error
from graphc.model.tensor_file import TensorFile


class TableFile(NamedTuple):
    """A table that is yet to be parsed."""

    format: Literal["delimited", "parquet", "json lines"]
    content: bytes


# Arrays by name, one array, or a table.
Content: TypeAlias = Mapping[str, np.ndarray] | np.ndarray | TableFile

PACKED = re.compile(r"\.(gz|bz2|xz|zst)$")

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_FOREIGN = {
    b"\x80": "a pickle, and loading one could run its code: save the arrays as .npz",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save it as CSV",
    b"\x89HDF": "an HDF5 file: save the arrays as .npz",
}
_DAMAGE = (
    *(ValueError, EOFError, SyntaxError, TypeError, RuntimeError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


@contextmanager
def opened(path: Path) -> Iterator[Content]:
    """Open a data file of any format. In the block, an archive's arrays are read on demand."""
    with ExitStack() as stack:
        with _reading(path):
            content = _content(_unpacked(path, stack), path)
        yield content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Error(f"cannot read {path}: it does not fit in memory") from None
    except (OSError, *_DAMAGE) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _unpacked(path: Path, stack: ExitStack) -> IO[bytes]:
    """Open a file, decompressing it to a temporary one if need be, so that it can be mapped."""
    from xopen import xopen

    file = stack.enter_context(path.open("rb"))
    # Given no name, xopen goes by the content: browsers unpack downloads and keep their `.gz`.
    nameless = stack.enter_context(open(file.fileno(), "rb", closefd=False))  # noqa: SIM115
    if (unpacked := xopen(nameless, "rb", threads=0)) is nameless and file.seekable():
        file.seek(0)
        return file
    plain = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    try:
        shutil.copyfileobj(unpacked, plain, 1 << 20)
    except Exception as error:  # each of xopen's codecs has errors of its own
        raise OSError(getattr(error, "strerror", None) or error) from None
    plain.seek(0)
    return plain


def _content(file: IO[bytes], path: Path) -> Content:
    head = file.read(16)
    file.seek(0)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return np.asarray(np.load(file.name, mmap_mode="r", allow_pickle=False))
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _Archive(file, path)
    if head[4:9] == b"\0\0\0\0{":
        return _Tensors(file, path)
    if head.startswith(b"PAR1"):
        return TableFile("parquet", file.read())
    if len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES:
        return _idx(file)
    if kind := next((kind for magic, kind in _FOREIGN.items() if head.startswith(magic)), None):
        raise Error(f"{path} is {kind}")
    if suffix := next((x for x in path.suffixes if x in (".npz", ".npy", ".safetensors")), None):
        raise Error(f"{path} is not a {suffix} file, in spite of its name")
    ending = Path(PACKED.sub("", path.name)).suffix.lower()
    return TableFile("json lines" if ending in _JSON_LINES else "delimited", file.read())


def _idx(file: IO[bytes]) -> np.ndarray:
    """Map an IDX file (MNIST's format): a type, a rank, the sizes and the elements, big-endian."""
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


class _Tensors(Mapping[str, np.ndarray]):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._path, self._tensors = path, TensorFile(file, path).tensors

    def __getitem__(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        with _reading(self._path):
            if isinstance(tensor.dtype, str):
                raise TypeError(f"{name!r} is {tensor.dtype}, a type that graphc does not have")
            array = np.empty(tensor.shape, tensor.dtype)
        tensor.read_into(array.reshape(-1))
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
