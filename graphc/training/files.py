"""Reading and writing arrays. Pickles are never loaded."""

from __future__ import annotations

import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from graphc.errors import Error
from graphc.files import replacing
from graphc.ir import dtypes

_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError, MemoryError)


def read_arrays(path: str | os.PathLike[str], wanted: Sequence[str]) -> dict[str, np.ndarray]:
    """The `wanted` arrays of an .npz file, or an .npy file as the only array that is wanted."""
    try:
        with open(path, "rb") as file:
            if not file.peek(6).startswith((b"PK", b"\x93NUMPY")):
                raise Error(f"{path} is neither an .npz nor an .npy file")
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                if len(wanted) != 1:
                    raise Error(
                        f"{path} holds one array, but {_listed(wanted)} are needed: use .npz"
                    )
                return {wanted[0]: loaded}
            if missing := [name for name in wanted if name not in loaded.files]:
                raise Error(
                    f"{path} has no array named {missing[0]!r}; it has {_listed(loaded.files)}"
                )
            return {name: loaded[name] for name in wanted}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise Error(f"cannot read {path}: {error}") from None


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """As .npz, or one array as .npy. Those have no bfloat16, so it becomes float32."""
    plain = {
        name: array.astype(dtypes.FLOAT32) if array.dtype == dtypes.BFLOAT16 else array
        for name, array in arrays.items()
    }
    check_writable(path, len(plain))
    with replacing(path) as scratch, scratch.open("wb") as file:
        if Path(path).suffix == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        # np.savez takes the names as keywords, and so cannot write one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def check_writable(path: str | os.PathLike[str], count: int) -> None:
    if Path(path).suffix != ".npz" and (Path(path).suffix, count) != (".npy", 1):
        raise Error(f"cannot write {path}: its name must end in .npz, or for one array in .npy")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
