"""Results that pass through shared memory, so that a block stores them in aligned vectors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from graphc.codegen import spelling
from graphc.codegen.buffers import Buffers
from graphc.fusion.fusion import Fusion
from graphc.kernels.layouts import VECTOR_BYTES

HEADER = "staged_stores.cuh"
LEAST_ELEMENTS = 1 << 18  # fewer wait for the memory's latency, to which a barrier would add
MOST_BYTES = 40 << 10  # of a block, so that several fit a multiprocessor


class StagedStore(NamedTuple):
    type: str
    name: str
    offset: int  # in shared memory
    pointer: str  # to its buffer


def may_stage(fusion: Fusion) -> bool:
    """Whether the fusion is large, and writes no slice of a stack, which may not be aligned."""
    is_sliced = any(node in fusion.stepped for node in fusion.writes)
    return fusion.group.elements >= LEAST_ELEMENTS and not is_sliced


def staged_bytes(fusion: Fusion, nodes: Iterable[int], elements: int) -> int:
    """Count the shared memory for so many `elements` of each node."""
    sizes = (elements * fusion.dag[node].type.dtype.itemsize for node in nodes)
    return sum(-(-size // VECTOR_BYTES) * VECTOR_BYTES for size in sizes)


def staged_stores(
    fusion: Fusion, buffers: Buffers, nodes: Iterable[int], elements: int
) -> dict[int, StagedStore]:
    stores: dict[int, StagedStore] = {}
    for node in nodes:
        type_ = spelling.storage_type(fusion.dag[node].type.dtype)
        offset = staged_bytes(fusion, stores, elements)
        stores[node] = StagedStore(type_, f"{buffers[node]}_staged", offset, buffers[node])
    return stores
