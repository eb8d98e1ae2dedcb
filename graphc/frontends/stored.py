"""What a model file cannot spell as plain YAML: `{array: NAME}` and `{size: FORMULA}`.

Arrays are in the file's `constants`. A formula is a number, a name, or [operator, *operands].
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.frontends.document import Section, shown
from graphc.ir import dims, dtypes
from graphc.ir.dims import Dim, Size
from graphc.ir.types import as_size
from graphc.model import weights

_BINARY = "+", "*", "//"


def spelled(item: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return an argument as plain data. Its arrays are added to `arrays`."""
    if isinstance(item, Mapping):
        return {key: spelled(each, arrays) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return [spelled(each, arrays) for each in item]
    if isinstance(item, Dim):
        return {"size": dims.fold(item, _formula)}
    if isinstance(item, np.ndarray):
        arrays[name := f"array_{len(arrays)}"] = item
        return {"array": name}
    return item.item() if isinstance(item, np.generic) else item


def _formula(operation: str, *operands: Any) -> Any:
    return [operation, *operands] if operation in dims.OPERATORS else operands[0]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with weights.opened(path) as found:
        for name, tensor in found.tensors.items():
            arrays[name] = np.empty(tensor.shape, dtypes.as_dtype(tensor.dtype))
            tensor.read_into(arrays[name].reshape(-1))
    return arrays


def resolve(section: Section, arrays: Mapping[str, np.ndarray]) -> None:
    """Put arrays and sizes in place of their spellings, in a mapping of named nodes."""
    for node in section.values():
        for key in node if isinstance(node, Section) else ():
            if key == "nodes" and isinstance(node[key], Section):
                resolve(node[key], arrays)
            elif key not in (
                "carry",
                "xs",
                "next",
                "first",
                "last",
                "each",
            ):  # whose keys are names
                with node.at(key):
                    node[key] = _resolved(node[key], arrays)


def _resolved(item: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match item:
        case list():
            return [_resolved(each, arrays) for each in item]
        case {"array": name} if len(item) == 1:
            if not isinstance(name, str) or name not in arrays:
                raise Error(f"{unknown('array', name, arrays)}: arrays come from `constants`")
            return arrays[name]
        case {"size": formula} if len(item) == 1:
            return _size(formula)
    return item


def _size(formula: Any) -> Size:
    match formula:
        case int() | str():
            return as_size(formula)
        case [str(name), *operands] if name in dims.OPERATORS and len(operands) == 1 + (
            name in _BINARY
        ):
            return dims.OPERATORS[name](*map(_size, operands))
    raise Error(f"expected a size, such as ['*', batch, 4], not {shown(formula)}")
