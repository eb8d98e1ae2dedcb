"""Products and attention beside NCCL's kernels, on one card:  python -m benchmarks.overlap

NCCL copies a buffer to its own rank, which holds multiprocessors as an exchange would.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

import graphc
from benchmarks import models
from benchmarks.measure import GPU
from graphc.runtime.ranks import nccl
from graphc.runtime.targets import targets_of

CASES = {
    "8192 x 8192 x 8192": lambda on: models.product(on, 8192, 8192, 8192, "bfloat16", None),
    "8192 x 768 x 3072": lambda on: models.product(on, 8192, 768, 3072, "bfloat16", None),
    "attention": lambda on: models.attention(on, (4, 16, 4096, 128), False),
}
CALLS, SIDE_STREAM = 10, 1


def microseconds(program: graphc.Program, exchange: Callable[[], object]) -> list[float]:
    """Of one call: alone, and while NCCL runs."""
    (context,), sample = program.contexts, np.random.default_rng(0).standard_normal(65537)
    inputs = {
        name: graphc.array(np.resize(sample.astype(x.dtype), x.shape), on=context)
        for name, x in program.graph.inputs.items()
    }

    def timed() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            program(inputs)
        context.sync()
        return (time.perf_counter() - start) / CALLS * 1e6

    alone = min(timed() for _ in range(3))
    for _ in range(30):
        exchange()
    beside, end = timed(), context.record(SIDE_STREAM)
    assert not end.is_done(), "the exchanges must outlast the calls"
    end.wait()
    return [alone, beside]


if __name__ == "__main__":
    (context,) = graphc.contexts(GPU)
    blocks = nccl.reserved_multiprocessors(context.card)
    with context.current:
        communicator = nccl.Communicator(nccl.new_ticket(), 0, 1, blocks)
    messages = [[(0, context.allocate(1 << 30))] for _ in range(2)]

    def exchange() -> None:
        context.enqueue(lambda stream: communicator.exchange(*messages, stream), SIDE_STREAM)

    exchange()
    for card in (context.card, targets_of([context], blocks)[0].card):
        context.card = card
        for name, build in CASES.items():
            alone, beside = microseconds(build(context), exchange)
            times = f"{alone:7.0f} us alone, {beside:7.0f} beside NCCL"
            print(f"{name:20} planned for {card.multiprocessors} multiprocessors: {times}")
