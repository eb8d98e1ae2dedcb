"""What a plan's steps were made from, which `cpu`, autotuning, profiles and pictures need."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphc.artifact import Launch, Replay, Span
from graphc.fusion.fusion import Fusion
from graphc.kernels.source import DeviceFunction, KernelCode
from graphc.public import Public


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Public):
    """One kernel of a plan. `context` is the name of the context that launches it."""

    _public = "context name source"
    context: str
    code: KernelCode
    bodies: tuple[DeviceFunction, ...]
    spans: Mapping[int, Span]  # of each node that the bodies read or write

    @property
    def name(self) -> str:
        """The name of the kernel's `__global__` function."""
        return self.code.name

    @property
    def source(self) -> str:
        """The kernel's CUDA, which includes graphc.cuh."""
        return self.code.source

    def __repr__(self) -> str:
        return f"Kernel({self.name} on {self.context})"


@dataclass(frozen=True)
class Origins:
    """The kernel of each launch and the fusion of each replayed loop, by the steps' numbers."""

    kernels: list[Kernel] = field(default_factory=list)
    loops: list[Fusion] = field(default_factory=list)
    codes: dict[str, KernelCode] = field(default_factory=dict)  # by name

    def fusions_of(self, step: Launch | Replay) -> list[Fusion]:
        if isinstance(step, Replay):
            return [self.loops[step.number]]
        return [body.fusion for body in self.kernels[step.number].bodies]

    def spans_of(self, step: Launch | Replay) -> Mapping[int, Span]:
        """Return where a step finds or leaves the value of each of its fusions' nodes."""
        if isinstance(step, Launch):
            return self.kernels[step.number].spans
        fusion = self.loops[step.number]
        return dict(zip(fusion.reads + fusion.writes, step.reads + step.writes, strict=True))
