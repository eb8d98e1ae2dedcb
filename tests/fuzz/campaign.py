"""Batches of random graphs, each with a trial of its own. A batch depends on its seed alone."""

import faulthandler
import gc
import random
import time
from contextlib import contextmanager
from unittest import mock

import graphc
from graphc.runtime import emulator
from graphc.runtime.cuda import compiler
from tests.fuzz.checking import Findings, check
from tests.fuzz.graphs import draw_scripts
from tests.fuzz.ranks import among
from tests.fuzz.shrinking import shrink
from tests.fuzz.trials import Trial

BATCH = 24  # graphs to a trial
_FEWEST_FOR_NVCC = 7  # graphs to a program


def run_batch(device, seed, count=BATCH, attempts=40, is_dynamic=False):
    """Its failures are shrunk, with at most so many attempts for each."""
    trial = Trial.drawn(rng := random.Random(seed), is_dynamic)
    if graphc.world_size() > 1:
        trial = trial.among_ranks(graphc.world_size(), rng)
    texts = [(f"g{n}", text) for n, text in enumerate(draw_scripts(trial, seed, count))]
    # Some things happen only in a small program: one gather anywhere guards every update, and
    # a loop of many parts is never one kernel.
    together = rng.choice([1, 2, 4] if trial.loops else [2, 4, 8, count])
    together = max(together, _FEWEST_FOR_NVCC) if device.startswith("cuda") else together
    findings = Findings()
    with _compiling_quickly():
        for first in range(0, count, together):
            findings += check(device, trial, dict(texts[first : first + together]))
        findings.failures = [shrink(device, each, attempts) for each in findings.failures]
    return findings


@contextmanager
def _compiling_quickly():
    """A kernel runs twice, on a few elements. And the batches are side by side already."""
    with (
        mock.patch.object(emulator, "_FLAGS", (*emulator._FLAGS, "-O0")),
        mock.patch.multiple(compiler, _MOST_MODULES=1, _MOST_AHEAD=0),
    ):
        yield


def start_worker():
    faulthandler.enable()
    gc.set_threshold(200_000)  # planning makes many small objects, and few cycles


def run_before(deadline, ranks, *arguments):
    return among(ranks, lambda: run_batch(*arguments)) if time.time() < deadline else Findings()
