"""Seeded products of every shape, layout and type:  python -m tests.kernels.sweep SEED COUNT"""

import math
import sys

import numpy as np

import graphc
from graphc.kernels.gemm.ops import Engine
from tests.helpers import assert_close, evaluate
from tests.kernels.forcing import forcing

# The result's own rounding is all that a 16-bit product may lose.
TOLERANCES = {"float16": 5e-4, "bfloat16": 4e-3, "float32": 1e-6, "float64": 1e-14}


def draw_size(rng, largest):
    size = int(math.exp(rng.uniform(0, math.log(largest))))
    return max(size // 8 * 8, 8) if rng.random() < 0.5 else size


def draw_operand(rng, shape, dtype):
    """An array, and the view of it that has this shape."""
    is_turned, margin = rng.random() < 0.5, int(rng.choice([0, 0, 3, 8]))
    *batch, rows, columns = shape
    rows, columns = (columns, rows) if is_turned else (rows, columns)
    # The mean keeps a product of a few elements from cancelling.
    array = (rng.standard_normal((*batch, rows, columns + margin)) + 1).astype(dtype)
    return array, lambda x: x[..., margin:].mT if is_turned else x[..., margin:]


def check_products(seed, count, on, largest=1500):
    rng = np.random.default_rng(seed)
    arrays, views = [], []
    for _ in range(count):
        m, k, n = (draw_size(rng, largest * scale) for scale in (1, 4, 1))
        batch = (int(rng.integers(2, 5)),) * (rng.random() < 0.25)
        dtype = str(rng.choice(list(TOLERANCES)))
        for shape in ((*batch, m, k), (*batch, k, n)):
            array, view = draw_operand(rng, shape, dtype)
            arrays.append(array), views.append(view)

    def apply(*arrays):
        operands = [view(x) for view, x in zip(views, arrays, strict=True)]
        return [a @ b for a, b in zip(operands[::2], operands[1::2], strict=True)]

    # Left to itself, the model would give the small ones to FMA, and none to mma.sync.
    if seed % 4:
        with forcing([Engine.WGMMA, Engine.MMA, Engine.DIRECT][seed % 4 - 1]):
            results = evaluate(apply, *arrays, on=on)
    else:
        results = evaluate(apply, *arrays, on=on)
    expected = apply(*(x.astype("float64") for x in arrays))
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        label = (
            f"product {number}, of {arrays[2 * number].shape} and {arrays[2 * number + 1].shape}"
        )
        assert_close(actual, wanted, TOLERANCES[actual.dtype.name], label)


if __name__ == "__main__":
    check_products(*map(int, sys.argv[1:]), graphc.contexts("cuda:0")[0], 400)
