"""Making every loop run in one way, whatever the model would choose."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

from graphc.loops import lowering as loops
from graphc.loops.row_loop import RowLoopConfig

WAYS = ("block", "cluster", "grid", "mail", "replayed")
BY_ROWS = "rows"  # which only some loops can run in


def running_loops(way):
    def only(*arguments):
        found = (each for each in ways(*arguments) if each.scope.name.lower() == way)
        return [replace(each, step_seconds=1e-9) for each in found]

    ways = loops.persistent_configs
    if way == BY_ROWS:
        seconds = property(lambda config: 1e-6 * modelled.fget(config))
        modelled = RowLoopConfig.step_seconds
        return mock.patch.object(RowLoopConfig, "step_seconds", seconds)
    patches = {"persistent_configs": only, "by_rows": lambda *_: []}
    return mock.patch.multiple(loops, **patches) if way else nullcontext()
