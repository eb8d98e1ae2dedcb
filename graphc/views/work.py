"""What a kernel must do at the least: the bytes that it moves, and its products' arithmetic."""

from __future__ import annotations

from collections import Counter

from graphc.kernels.family import Unit
from graphc.kernels.registry import family_of
from graphc.schedule.origins import Kernel


def bytes_moved(kernel: Kernel) -> int:
    return sum(family_of(x.fusion.leader).bytes_moved(x.fusion) for x in kernel.bodies)


def flops(kernel: Kernel) -> Counter[Unit]:
    """Count a kernel's FLOPs on each unit. A multiply-add is two."""
    total = Counter[Unit]()
    for body in kernel.bodies:
        for unit, count in family_of(body.fusion.leader).multiply_adds(body.fusion):
            total[unit] += 2 * count
    return total
