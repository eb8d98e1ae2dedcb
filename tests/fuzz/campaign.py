"""Batches of random graphs, each with a trial of its own. A batch depends on its seed alone."""

import faulthandler
import gc
import random
import time
from unittest import mock

from graphc.runtime import emulator
from graphc.runtime.cuda import compiler
from tests.fuzz.checking import Findings, check
from tests.fuzz.graphs import draw_scripts
from tests.fuzz.shrinking import shrink
from tests.fuzz.trials import Trial

BATCH = 25  # graphs to a program


def run_batch(device, seed, count=BATCH, attempts=40):
    """Its failures are shrunk, with at most so many attempts for each."""
    trial = Trial.drawn(random.Random(seed))
    texts = {f"g{n}": text for n, text in enumerate(draw_scripts(trial, seed, count))}
    # Each kernel runs twice on a few elements, so optimising it would never pay.
    unoptimised = mock.patch.object(emulator, "_FLAGS", (*emulator._FLAGS, "-O0"))
    # The batches run side by side already, and each start of nvcc costs as much as many kernels.
    with unoptimised, mock.patch.object(compiler, "_MOST_MODULES", 1):
        findings = check(device, trial, texts)
        findings.failures = [shrink(device, each, attempts) for each in findings.failures]
    return findings


def start_worker():
    faulthandler.enable()
    gc.set_threshold(200_000)  # planning makes many small objects, and few cycles


def run_before(deadline, *arguments):
    return run_batch(*arguments) if time.time() < deadline else Findings()
