"""Making every loop run in one way, whatever the model would choose."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

from graphc.loops import lowering as loops

WAYS = ("block", "cluster", "grid", "mail", "replayed")


def running_loops(way):
    def only(*arguments):
        found = (each for each in ways(*arguments) if each.scope.name.lower() == way)
        return [replace(each, step_seconds=1e-9) for each in found]

    ways = loops.persistent_configs
    return mock.patch.object(loops, "persistent_configs", only) if way else nullcontext()
