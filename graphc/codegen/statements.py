"""The statements that generated code consists of. templates/statements.cu.j2 writes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Let:
    type: str
    name: str
    value: str


@dataclass(frozen=True)
class Declare:
    """An array, or with a `width` a vector, that later statements fill."""

    type: str
    name: str
    extents: tuple[int, ...] = ()
    width: int = 0


@dataclass(frozen=True)
class Define:
    """A function whose parameters and result have one type."""

    type: str
    name: str
    parameters: tuple[str, ...]
    value: str


@dataclass(frozen=True)
class Assign:
    target: str
    value: str


@dataclass(frozen=True)
class LoadVector:
    name: str
    width: int
    address: str
    condition: str | None


@dataclass(frozen=True)
class StoreVector:
    address: str
    name: str


Statement: TypeAlias = Let | Declare | Define | Assign | LoadVector | StoreVector
