"""What a kernel must do at the least: the bytes that it moves, and its products' arithmetic."""

from __future__ import annotations

from collections import Counter

from graphc.fusion.branches import is_unlikely
from graphc.fusion.fusion import Fusion
from graphc.kernels.family import Unit
from graphc.kernels.registry import family_of
from graphc.schedule.origins import Kernel


def bytes_moved(kernel: Kernel) -> int:
    return sum(family_of(x.leader).bytes_moved(x) for x in _likely(kernel))


def flops(kernel: Kernel) -> Counter[Unit]:
    """Count a kernel's FLOPs on each unit. A multiply-add is two."""
    total = Counter[Unit]()
    for fusion in _likely(kernel):
        for unit, count in family_of(fusion.leader).multiply_adds(fusion):
            total[unit] += 2 * count
    return total


def _likely(kernel: Kernel) -> list[Fusion]:
    return [x.fusion for x in kernel.bodies if not is_unlikely(x.fusion)]
