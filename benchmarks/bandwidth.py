"""Maps and row kernels as fractions of a copy's speed:  python -m benchmarks.bandwidth"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import graphc
from benchmarks.measure import GPU, our_seconds
from graphc import nn

BYTES = 1 << 29
LENGTHS = (7, 16, 100, 768, 1001, 4096, 5001, 32768, 50257, 1 << 20)
FUNCTIONS: dict[str, Callable[[graphc.Value], graphc.Value]] = {
    "negative": graphc.negative,
    "bias": lambda x: x + x[0],
    "transpose": lambda x: x.T,
    "sum": lambda x: graphc.sum(x, -1),
    "softmax": graphc.softmax,
    "layer norm": nn.layer_norm,
}


def prepare(case: tuple[str, int]) -> list[Callable[[], float]]:
    """For each function, a measurement of the bytes a second that it reads and writes."""
    dtype, length = case
    shape = BYTES // np.dtype(dtype).itemsize // length, length
    data = graphc.compile(graphc.random.normal(graphc.Graph(), shape).astype(dtype), on=GPU)()

    def compiled(y: graphc.Value) -> Callable[[], float]:
        (call := functools.partial(graphc.compile(y, on=GPU), x=data))()
        return lambda: (BYTES + y.type.nbytes) / our_seconds(call, 5)

    return [compiled(each(graphc.Graph().input("x", shape, dtype))) for each in FUNCTIONS.values()]


if __name__ == "__main__":
    cases = [(dtype, length) for dtype in ("float32", "bfloat16") for length in LENGTHS]
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(prepare, cases))
    copy = rows[0][0]()
    print(f"a copy moves {copy / 1e12:.2f} TB/s\n{'':18}", *(f"{name:>10}" for name in FUNCTIONS))
    for (dtype, length), row in zip(cases, rows, strict=True):
        print(f"{dtype:9}{length:9}", *(f"{rate() / copy:10.2f}" for rate in row))
