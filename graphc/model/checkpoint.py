"""A graph's state as a safetensors file. Params keep their names, so other tools can read it."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from graphc.errors import Error
from graphc.files import replacing
from graphc.ir.state import Role
from graphc.ir.types import TensorType
from graphc.model.store import Store

FORMAT = 1


def save(
    store: Store, path: str | os.PathLike[str], notes: Mapping[str, str] | None = None
) -> None:
    with store.lock:
        store.faults.check(wait=True)
        tensors = {name: store.read(name).numpy() for name in _saved_names(store)}
    with replacing(path) as scratch:
        scratch.write_bytes(
            safetensors.numpy.save(tensors, {"graphc": str(FORMAT), **(notes or {})})
        )


def restore(store: Store, path: str | os.PathLike[str], strict: bool) -> list[str]:
    """Nothing changes unless all is well. Returns the names that did not match."""
    tensors, _ = read(path)
    problems = {}
    for name, tensor in tensors.items():
        found = TensorType(tensor.shape, tensor.dtype)
        if name in store.variables and found != store.variables[name].type:
            problems[name] = (
                f"is {found} in the file, but {store.variables[name].type} in the graph"
            )
        elif name not in store.variables and Role.of(name) is Role.PARAM:
            problems[name] = "is in the file, but not in the graph"
    absent = [name for name in _saved_names(store) if name not in tensors]
    problems |= {name: "is not in the file" for name in absent if Role.of(name) is Role.PARAM}
    if problems and strict:
        lines = "".join(f"\n  {name!r} {problem}" for name, problem in problems.items())
        raise Error(f"{path} does not fit this graph:{lines}")
    with store.lock:
        store.faults.check(wait=True)
        for name in _saved_names(store):
            if name in tensors and name not in problems:
                store.write(name, tensors[name])
            elif strict:
                store.reset(name)  # momentum from before would not belong to these weights
    return list(problems)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the notes that were saved with them."""
    if not os.path.isfile(path):
        raise Error(f"cannot read {path}: there is no such file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            notes = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise Error(f"{path} is not a whole safetensors file: {error}") from None
    if notes.get("graphc", str(FORMAT)) != str(FORMAT):
        raise Error(f"{path} has format {notes['graphc']}, and this graphc reads format {FORMAT}")
    return tensors, notes


def _saved_names(store: Store) -> list[str]:
    return [name for name in store.variables if Role.of(name) is not Role.FAULT]
