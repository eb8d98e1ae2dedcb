"""What the fuser asks of a kernel family."""

from __future__ import annotations

from collections.abc import Container

from graphc.fusion.group import FusionGroup
from graphc.ir.dag import Dag


class FusionRule:
    """Which groups one of a family's kernels can take in. By default it takes in none."""

    def admits(self, dag: Dag, group: FusionGroup, other: FusionGroup) -> bool:
        """Whether the loop of `group`, a group of this family, can compute `other` too."""
        return False

    def owner_of_write(
        self, dag: Dag, write: FusionGroup, producer: FusionGroup, stored: Container[int]
    ) -> FusionGroup | None:
        """Return which of the two can compute both a write in place and its rows, if either."""
        return None

    def can_overwrite(self, dag: Dag, state: int, new: int) -> bool | None:
        """Whether `new` may take the memory of `state`. None leaves it to the group's reads."""
        return None
