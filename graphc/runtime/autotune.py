"""Autotuning: measuring the configs that a kernel could use, and remembering the fastest."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

import numpy as np

from graphc.artifact import MAIN_STREAM, Artifact, Launch, Queue, Span
from graphc.fusion.fusion import Fusion
from graphc.ir import dims, dtypes
from graphc.ir.dag import Node
from graphc.ir.types import TensorType
from graphc.kernels.config import KernelConfig
from graphc.kernels.registry import family_of
from graphc.kernels.source import DeviceFunction, KernelCode, arguments_of
from graphc.ops.dynamic import RunTimeSize
from graphc.runtime.array import duplicate
from graphc.runtime.autotune_cache import AutotuneCache
from graphc.runtime.context import Buffer, Context, Launcher
from graphc.runtime.worker import Worker
from graphc.schedule.plan import Plan

_ROUNDS = 3
_SECONDS_A_ROUND = 0.003
_LEAST_GAIN = 0.98  # of the time of the model's choice. Less is noise.
_SAMPLE = 1 << 16


def tune(plan: Plan, contexts: Sequence[Context]) -> None:
    fusions = {
        (launch.queue.context, fusion.fingerprint): fusion
        for launch in plan.launches
        for fusion in plan.origins.fusions_of(launch)
    }
    for (number, fingerprint), fusion in fusions.items():
        context, card = contexts[number], plan.targets[number].card
        configs = list(family_of(fusion.leader).configs(fusion, card))
        if context.runs_cuda and len(configs) > 1:
            times = Worker("tuning").shielded(functools.partial(measure, fusion, configs, context))
            times[configs[0]] *= _LEAST_GAIN
            fastest = min(times, key=times.__getitem__)
            AutotuneCache(card).remember(fingerprint, str(fastest.tuning_name))


def measure(
    fusion: Fusion, configs: Sequence[KernelConfig], context: Context
) -> dict[KernelConfig, float]:
    """Return the seconds on random data of each config that gives the same bits as the first."""
    bodies = [DeviceFunction(fusion, config) for config in configs]
    nodes, changed = arguments_of(bodies[:1]), (*fusion.writes, *fusion.overwrites.values())
    types = [fusion.dag[node].type for node in nodes]
    written = [number for number, node in enumerate(nodes) if node in changed]
    launchers = _load(bodies, types, context)
    initial = [context.upload(_sample(fusion.dag[node])) for node in nodes]
    times, expected = {}, None
    for config, launch in zip(configs, launchers, strict=True):
        regions = [duplicate(x) if n in written else x for n, x in enumerate(initial)]
        once = _seconds(launch, regions, context, 1)
        results = [context.download(regions[n]).tobytes() for n in written]
        if results == (expected := expected or results):
            count = min(int(_SECONDS_A_ROUND / once) + 1, 100)
            times[config] = min(_seconds(launch, regions, context, count) for _ in range(_ROUNDS))
    return times


def _load(
    bodies: Sequence[DeviceFunction], types: Sequence[TensorType], context: Context
) -> list[Launcher]:
    """Return a launcher for each body alone, which takes a region for each argument."""
    spans = tuple(Span(region, 0, type_.nbytes) for region, type_ in enumerate(types))
    codes = (KernelCode([body], number) for number, body in enumerate(bodies))
    functions = {code.name: code.rendered() for code in codes}
    launches = (Launch(Queue(0, MAIN_STREAM), (), (), (), 0, name, spans) for name in functions)
    only_functions = Artifact.of_functions(functions)
    return context.load([{0: launch} for launch in launches], only_functions)


def _sample(node: Node) -> np.ndarray:
    """Return sample data. Floats are random, since zeros would run faster than real numbers do."""
    type_ = node.type
    if isinstance(node.op, RunTimeSize):
        return np.array([dims.upper_bound(node.op.size)], type_.dtype)
    if type_.dtype not in dtypes.FLOATS:
        return np.zeros(type_.count, type_.dtype)
    sample = np.random.default_rng(0).standard_normal(min(type_.count, _SAMPLE + 1))
    return np.resize(sample.astype(type_.dtype), type_.count)


def _seconds(launch: Launcher, regions: Sequence[Buffer], context: Context, count: int) -> float:
    context.sync()
    start = time.perf_counter()
    for _ in range(count):
        launch(MAIN_STREAM, regions)
    context.sync()
    return (time.perf_counter() - start) / count
