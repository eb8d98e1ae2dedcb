"""Importing ONNX models. Only the modules below this one need the `onnx` package."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from graphc.errors import Error
from graphc.frontends.onnx.folding import NotKnown
from graphc.model.graph import Graph


def load_onnx(
    path: str | os.PathLike[str],
    *,
    sizes: Mapping[str, int | str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of an ONNX file.

    `sizes` gives named sizes a number or another name, and `constants` gives inputs a value.
    """
    if importlib.util.find_spec("onnx") is None:
        raise Error(f"{path}: reading ONNX needs `pip install '.[onnx]'`, run in graphc's folder")
    from graphc.frontends.onnx.declarations import to_graph
    from graphc.frontends.onnx.source import Source

    try:
        return to_graph(Source.of(path), sizes or {}, constants or {})
    except NotKnown as unknown:
        raise unknown.as_error() from None
