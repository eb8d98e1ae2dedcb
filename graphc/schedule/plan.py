"""The plan: a schedule, together with the fusions that it was made from."""

from __future__ import annotations

from dataclasses import dataclass, fields

from graphc.artifact import Artifact, GlobalFunction, Schedule, Use
from graphc.kernels.source import KernelCode
from graphc.public import Public
from graphc.schedule import text
from graphc.schedule.cost import Target
from graphc.schedule.origins import Kernel, Origins


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Schedule, Public):
    """The kernels, transfers and memory of a program at one set of sizes. Print it to see them.

    >>> x = graphc.Graph().input("x", ("batch", 64))
    >>> plan = graphc.compile(graphc.tanh(x) + 1, on="cpu").plan(batch=4)
    >>> len(plan.kernels), plan.peak_bytes, plan.scratch_bytes
    (1, 2048, 0)
    """

    _public = "kernels peak_bytes scratch_bytes"
    transform: Plan | None
    targets: tuple[Target, ...]
    origins: Origins
    predicted_seconds: float

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that a call launches, in order. Those of a replayed loop come once."""
        return [self.origins.kernels[launch.number] for launch in self.launches]

    @property
    def codes(self) -> list[KernelCode]:
        """The distinct functions that the kernels launch, and then those of the transform."""
        own = dict.fromkeys(kernel.code for kernel in self.kernels)
        return [*own, *(self.transform.codes if self.transform else ())]

    @property
    def peak_bytes(self) -> int:
        """The memory that one call needs on all its contexts, with inputs, params and outputs."""
        regions = self.transform.regions if self.transform else ()
        others = (x for x in regions if x.use is Use.STATE and x.key not in self.states)
        return self.nbytes() + sum(region.nbytes for region in others)

    @property
    def scratch_bytes(self) -> int:
        """The part of `peak_bytes` that holds intermediate values."""
        return self.nbytes(use=Use.SCRATCH)

    def function(self, name: str) -> GlobalFunction:
        return self.origins.codes[name].rendered()

    def to_artifact(self) -> Artifact:
        """Return the plan as plain data. This renders its CUDA."""
        schedule = {each.name: getattr(self, each.name) for each in fields(Schedule)}
        schedule["transform"] = self.transform and self.transform.to_artifact()
        return Artifact(**schedule, functions={x.name: x for x in self.functions_of(self.steps)})

    def traffic(self, context: int) -> tuple[int, int]:
        """Return the bytes that a context sends in a call, and that it receives."""
        sent = sum(x.reads[0].nbytes for x in self.transfers if self.source_of(x) == context)
        return sent, sum(x.reads[0].nbytes for x in self.transfers if x.queue.context == context)

    def largest_buffers(self, context: int) -> list[str]:
        """Return a line of text for each of the few largest buffers on a context."""
        return text.largest_buffers(self, self.origins, context)

    def describe_loops(self) -> list[str]:
        """Return a line of text for each outermost loop: how it runs, and why."""
        return text.describe_loops(self, self.origins)

    def __str__(self) -> str:
        own = text.describe(self, self.origins, self.targets, self.predicted_seconds)
        return (
            f"{own}\n\nOnce, and again when a param changes: {self.transform}"
            if self.transform
            else own
        )

    def __repr__(self) -> str:
        return f"Plan({text.summary(self)} on {', '.join(each.name for each in self.contexts)})"
