"""State: the arrays that a graph keeps between calls."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from graphc.errors import Error
from graphc.ir.types import TensorType


class Role(Enum):
    """What a piece of state is for. The value is the prefix of its name."""

    OPTIMIZER = "optimizer/"
    RANDOM = "random/"
    FAULT = "fault/"
    PARAM = ""

    @staticmethod
    def of(name: str) -> Role:
        return next(role for role in Role if name.startswith(role.value))


# Zero until an index is out of range; then the number of the check that failed.
FAULT_FLAG = Role.FAULT.value + "flag"

EMA, EMA_STEPS = "ema", "ema_steps"  # the slots of a param's average, and of its steps so far


@dataclass(frozen=True)
class StateSpec:
    """The declaration of one piece of state. `initial` is called when it is first needed."""

    type: TensorType
    initial: Callable[[], np.ndarray]
    trainable: bool = False
    persistent: bool = True  # whether checkpoints hold it


def slot_name(param: str, slot: str) -> str:
    """Return the name of a piece of a param's optimizer state."""
    return f"{Role.OPTIMIZER.value}{param}/{slot}"


def owner_of(name: str) -> str:
    """Return the param that optimizer state belongs to. Any other state is its own owner."""
    is_slot = Role.of(name) is Role.OPTIMIZER
    return name.removeprefix(Role.OPTIMIZER.value).rpartition("/")[0] if is_slot else name


def check_storable(name: str) -> None:
    """Refuse a name that a checkpoint, which holds its names as UTF-8, could not save."""
    try:
        name.encode()
    except UnicodeEncodeError:
        raise Error(f"the name {name!r} has a lone surrogate, so it could not be saved") from None


def stable_key(seed: int, name: str) -> int:
    """Return 64 bits that depend on a seed and a name alone, so a new node disturbs no other."""
    text = f"{seed}/{name}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
