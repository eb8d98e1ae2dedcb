"""`Program`: what users call."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphc import trees
from graphc.card import Card
from graphc.errors import Error
from graphc.ir.dag import Computation
from graphc.ir.site import Site, user_line
from graphc.ir.types import as_integer
from graphc.model.call import CallMemory
from graphc.model.debug import DebugRunner
from graphc.model.deploying import export
from graphc.model.distributed import DistributedRunner
from graphc.model.dynamic import DynamicSizes, TrueSizes
from graphc.model.graph import Graph
from graphc.model.plans import for_several_contexts
from graphc.model.printing import without_printed
from graphc.model.runner import Runner
from graphc.model.signature import Inputs, Signature
from graphc.model.streaming import StreamedCall, StreamMemory
from graphc.model.summary import summary
from graphc.ops.core import Value
from graphc.passes.printing import with_printouts
from graphc.passes.specialize import BATCH, Repetition, Setting
from graphc.passes.streaming import with_stream_log
from graphc.public import Public
from graphc.runtime import registry
from graphc.runtime.context import Closing, Context
from graphc.runtime.interrupts import entered, entry_point, unwind
from graphc.runtime.keys import is_integer
from graphc.runtime.progress import shown_as
from graphc.runtime.ranks import group
from graphc.runtime.worker import Worker
from graphc.schedule.cost import Target
from graphc.schedule.plan import Plan


class Program(Closing, Public):
    """A compiled function of a graph's inputs and params. Call it with the inputs by name.

    `graphc.compile` makes one. It is planned anew for each new set of named sizes, but for
    those that are `dynamic`.

    >>> x = graphc.Graph().input("x", ("n",))
    >>> with graphc.compile({"total": x.sum()}, on="cpu") as program:
    ...     float(program(x=[1, 2, 3])["total"])
    6.0
    """

    _public = "close contexts export graph input_names loop loop_plan plan stream tune"

    def __init__(
        self,
        graph: Graph,
        outputs: Any,
        updates: Mapping[str, Value],
        on: Any,
        setting: Setting,
        debug: bool = False,
        dynamic: Any = None,
    ) -> None:
        leaves = list(trees.leaves(outputs))
        nodes = {name: value.node for name, value in updates.items()}
        computation = Computation(graph.dag, tuple(value.node for value in leaves), nodes)
        computation, self._streamed = with_stream_log(computation)
        computation, self._printouts = with_printouts(computation)
        self.graph, self._rebuild = graph, trees.rebuilder(outputs)
        self._signature = Signature(graph, computation)
        with graph.building(Site("compile", user_line())):
            sizes = DynamicSizes.of(dynamic, computation, self._signature.declared_sizes)
        self._runner, pins = _runner_for(graph, self._signature, setting, on, debug, sizes)
        if self._streamed is not None:
            self._runner.memory = StreamMemory(len(leaves))
        contexts = self.contexts
        bound = [*contexts, *({name: contexts[number]} for name, number in pins.items())]
        self._arguments = graph, trees.like(outputs, leaves), updates, bound, setting, debug
        self._splits_batch = setting.splits_batch
        self._dynamic = False if dynamic is False else sizes
        graph.programs.add(self)

    @property
    def input_names(self) -> list[str]:
        """The inputs that a call must pass."""
        return self._signature.names

    @property
    def size_names(self) -> list[str]:
        """The named sizes that `plan` must be given."""
        return list(self._signature.size_names)

    @property
    def contexts(self) -> list[Context]:
        """The contexts that the program runs on."""
        return list(self._runner.contexts)

    def __call__(self, mapping: Mapping[str, Any] | None = None, /, **inputs: Any) -> Any:
        """Enqueue one run, and return its results as `Array`s in the structure of the outputs."""
        depth, results = len(entered.stack), None
        try:  # as in `entry_point`, without the time that its wrapper adds to every call
            if mapping is None or (type(mapping) is dict and not inputs):
                results = self._runner.run_again(inputs if mapping is None else mapping)
            if results is None:
                results = self._runner.run(self._accept(mapping, inputs))
            if self._printouts:
                results = without_printed(self._printouts, results)
        except BaseException:
            unwind(depth)
            raise
        return self._rebuild(iter(results))

    @entry_point
    def stream(self, mapping: Mapping[str, Any] | None = None, /, **inputs: Any) -> StreamedCall:
        """Enqueue one run. Iterating over it yields what its loop has `streamed`, as that comes.

        Its `results` are those of a call.
        """
        if self._streamed is None:
            raise Error(f"{user_line()}: no result of this program is computed from `streamed`")
        results = without_printed(self._printouts, self._runner.run(self._accept(mapping, inputs)))
        return StreamedCall(self._rebuild(iter(results)), results[-2], results[-1], self._streamed)

    @entry_point
    def loop(self, mapping: Mapping[str, Any] | int | None = None, /, **inputs: Any) -> Any:
        """Run once for each index of the inputs' extra first axis, and return the results stacked.

        An input without that axis is the same in every step. In place of the mapping may stand
        the number of steps, and then no input needs that axis.

        >>> g = graphc.Graph()
        >>> total = g.param("total", np.float32(0))
        >>> new = total + g.input("x", ())
        >>> print(graphc.compile(new, updates={total: new}, on="cpu").loop(x=[1, 2, 3]))
        [1. 3. 6.]
        >>> print(graphc.compile(total, updates={total: 2 * total}, on="cpu").loop(3))
        [ 6. 12. 24.]
        """
        count = None
        if is_integer(mapping):
            count, mapping = as_integer(mapping, "the number of steps"), None
        accepted = self._accept(mapping, inputs, unneeded=True)  # they too can count the steps
        shapes = {name: x.shape for name, x in accepted.items()}
        repetition = self._signature.repetition_of(shapes, count)
        results = self._runner.loop(accepted, repetition)
        return self._rebuild(iter(without_printed(self._printouts, results)))

    def plan(self, /, **sizes: int) -> Plan:
        """Return the kernels and memory for these named sizes. Nothing is compiled or allocated.

        Among ranks it is the plan of them all, and `batch` counts all their rows.
        """
        return self._runner.plan(sizes)

    def loop_plan(self, steps: int, /, **sizes: int) -> Plan:
        """Return the plan of `loop` on one context, if every input has a slice for each step."""
        steps, stacked = as_integer(steps, "the number of steps"), frozenset(self.input_names)
        return self._runner.plan(sizes, repetition=Repetition(steps, stacked))

    def plan_of(
        self, mapping: Any, inputs: Mapping[str, Any]
    ) -> tuple[Plan, Inputs, TrueSizes | None]:
        """Return the plan of a call, or of `loop` if an input has an axis more; and its data."""
        if isinstance(self._runner, DistributedRunner):
            raise Error(f"{user_line()}: a program that spans processes cannot run in one")
        accepted = self._accept(mapping, inputs, unneeded=True)
        shapes = {name: x.shape for name, x in accepted.items()}
        is_loop = len(self.contexts) == 1 and self._signature.steps_in(shapes)
        repetition = self._signature.repetition_of(shapes) if is_loop else None
        plan = self._runner.plan_of(accepted, repetition)
        return plan, accepted, self._runner.true_sizes(accepted, repetition)

    def plan_for(self, card: Card, sizes: Mapping[str, int], link: float = Target.link) -> Plan:
        """Return the plan if every context were such a card, with no limit to its memory."""
        names = (f"gpu {number}" for number in range(len(self._runner.targets)))
        return self._runner.plan(
            sizes, [replace(Target.of_card(x, card), link=link) for x in names]
        )

    @shown_as("exporting")
    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str = "model",
        arch: str | Sequence[str] | None = None,
        **sizes: int,
    ) -> list[Path]:
        """Write libNAME.so, NAME.h, NAME.safetensors and an example main.c. Returns their paths.

        The library runs the program from C, and needs nothing but NVIDIA's driver. `arch` names
        one or more GPUs, such as "sm_80"; by default the program's own, and else "sm_90a".
        `sizes` fix the named sizes, and bound the dynamic ones. With `steps`, it exports `loop`.
        """
        parts = self.graph, self._runner, self._signature, self._arguments[1]
        return export(*parts, self._streamed is not None, folder, name, arch, sizes)

    def cover(self, largest: Mapping[str, int], steps: int | None = None) -> None:
        """Make sizes dynamic up to the `largest`, and loops up to `steps`. `dynamic=False` wins."""
        if self._dynamic is False:
            return
        names, is_alone = self._signature.size_names, len(self._runner.targets) == 1
        if self._splits_batch and not is_alone:
            # Ranks cannot pad the batch, and as many contexts of one process give the same bits.
            names = [name for name in names if name != BATCH]
        largest = {name: size for name, size in largest.items() if name in names}
        self._runner.cover(largest, steps if is_alone else None)

    def prepare(self) -> None:
        """Start to plan and compile in the background. Any error is left to the first call."""
        Worker("preparing").submit(self._runner.prepare)

    def plan_ahead(self, sizes: Mapping[str, int], repetition: Repetition | None = None) -> None:
        """Plan for a first call or loop, whose kernels then compile beside the caller's work."""
        self._runner.plan_ahead(sizes, repetition)

    def use_memory(self, memory: CallMemory) -> None:
        """Take results and scratch from another allocator, such as a framework's."""
        self._runner.memory = memory

    def predicted_seconds(self, sizes: Mapping[str, int]) -> float:
        """Return the time that the cost model predicts for a call at these named sizes."""
        return self._runner.predicted_seconds(sizes)

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """Return the named sizes that inputs of these shapes give."""
        return self._signature.sizes_of(shapes)

    def tune(self, /, **sizes: int) -> None:
        """Autotune the matrix products: time other tiles, and use the fastest in all later plans.

        No result changes by a bit.
        """
        self._runner.tune(sizes)

    def close(self) -> None:
        """Free the kernels and the scratch memory. Results and params stay valid."""
        self._runner.close()

    def retire(self, reason: str) -> None:
        """Close it, and give later calls this reason."""
        self._runner.close(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the program as a copy of the graph, which makes its own plans."""
        return Program, (*self._arguments, self._dynamic)

    def __repr__(self) -> str:
        graph, outputs, updates, _, setting, debug = self._arguments
        options = [
            f"on {', '.join(map(str, self.contexts))}",
            "training" if setting.training else "inference",
            f"precision {setting.precision}",
            *["fully sharded" if setting.fully_sharded else "data parallel"] * setting.splits_batch,
            *[f"dynamic {self._dynamic}"] * bool(self._dynamic),
            *["batch-invariant"] * setting.is_batch_invariant,
            *["debug"] * debug,
        ]
        branches = outputs.items() if isinstance(outputs, Mapping) else [(None, outputs)]
        return summary(
            f"Program({', '.join(options)})",
            inputs=[(name, graph.inputs[name]) for name in self.input_names],
            outputs=[
                (x.site.label if key is None else key, x)
                for key, branch in branches
                for x in trees.leaves(branch)
            ],
            updates=[(name, x) for name, x in updates.items() if name in graph.params],
        )

    def _accept(self, mapping: Any, inputs: Mapping[str, Any], unneeded: bool = False) -> Inputs:
        if mapping is not None and not isinstance(mapping, Mapping):
            raise Error(f"{user_line()}: pass the inputs by name: {', '.join(self.input_names)}")
        return self._signature.accept(
            inputs if mapping is None else {**mapping, **inputs}, unneeded
        )


def _runner_for(
    graph: Graph,
    signature: Signature,
    setting: Setting,
    on: Any,
    debug: bool,
    dynamic: DynamicSizes | None,
) -> tuple[Runner, dict[str, int]]:
    """Return what runs a program, and the context that each of the model's names is bound to."""
    if setting.splits_batch and isinstance(ranks := group.current(), group.ProcessGroup):
        if debug:
            raise Error(f"{user_line()}: debug works in one process, on any of its contexts")
        if signature.computation.dag is not graph.dag:
            raise Error(f"{user_line()}: `printed` and `streamed` work only in one process")
        return DistributedRunner(ranks, graph, signature, setting, on, dynamic), {}
    contexts, pins = registry.bind(graph.store.home if on is None else on, graph.context_names)
    if len(contexts) > 1:
        setting = for_several_contexts(setting, graph, signature, pins)
    else:
        setting = replace(setting, splits_batch=False, fully_sharded=frozenset())
    return (DebugRunner if debug else Runner)(
        signature, setting, contexts, graph.store, dynamic
    ), pins
