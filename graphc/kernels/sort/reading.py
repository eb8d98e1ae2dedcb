"""How a sort's kernel reads its keys, which it may compute as it goes."""

from __future__ import annotations

from typing import Any

from graphc.codegen.buffers import Buffers
from graphc.codegen.writer import reader_of
from graphc.fusion.fusion import Fusion
from graphc.ir.index import Index


def key_and_result(fusion: Fusion, buffers: Buffers, lists: int, count: int) -> dict[str, Any]:
    """Return the template's `key`, a function of `list` and `at`, and the pointer `sorted`."""
    (result,) = fusion.group.members
    offset = Index.variable("list", lists) * count + Index.variable("at", count)
    key = reader_of(fusion, buffers, fusion.dag.operands(result)[0], offset, 1, "at")
    return {"key": key, "sorted": buffers[result]}
