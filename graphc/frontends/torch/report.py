"""What ran where, of the graphs that the backend has been given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Refusal(NamedTuple):
    """A use of an op that graphc cannot translate."""

    op: str
    reason: str
    place: str


def listing(refusals: Iterable[Refusal]) -> str:
    """Return a line for each op and reason, with its first place."""
    places: dict[tuple[str, str], list[str]] = {}
    for op, reason, place in refusals:
        places.setdefault((op, reason), []).append(place)
    return "".join(
        f"\n  {op}, at {first}{f' and {len(more)} more' if more else ''}: {reason}"
        for (op, reason), (first, *more) in places.items()
    )


@dataclass
class TorchReport:
    """Counts of the ATen ops in compiled graphs. Code that Dynamo does not capture is not seen."""

    graphs: int = 0  # forward, backward and inference graphs
    programs: int = 0  # of graphc. An op that runs in PyTorch may cut a graph into several
    in_graphc: Counter[str] = field(default_factory=Counter)
    in_pytorch: list[Refusal] = field(default_factory=list)
    warned_of: set[str] = field(default_factory=set)

    def __repr__(self) -> str:
        ours = ", ".join(f"{op} {count}" for op, count in self.in_graphc.most_common())
        return (
            f"graphs: {self.graphs}, programs: {self.programs}"
            f"\nops in graphc: {self.in_graphc.total()}{f' ({ours})' if ours else ''}"
            f"\nops in PyTorch: {len(self.in_pytorch)}{listing(self.in_pytorch)}"
        )


REPORT = TorchReport()
