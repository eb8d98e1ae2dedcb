"""The scheduler's predictions beside measured times:  python -m benchmarks.cost_model [SPEC]"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import graphc
from benchmarks.measure import GPU, our_seconds


def chain(step: Callable[[Any], Any], length: int) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        for _ in range(length):
            x = step(x)
        return x

    return function


def there_and_back(x: graphc.Value) -> graphc.Value:
    for name in ("there", "here"):
        with x.graph.context(name):
            x = graphc.here(x) + 1
    return x


CASES = {
    "launches": (32, chain(lambda x: x - x.mean(0) - x.mean(1), 20)),
    "bandwidth": (8192, lambda x: x + 1),
    "instructions": (8192, chain(graphc.tanh, 12)),
    "small products": (512, chain(lambda x: x @ x, 8)),
    "large product": (4096, lambda x: x @ x),
    "the same by FMA": (4096, lambda x: graphc.matmul(x, x, precision="fma")),
    "small transfers": (32, chain(there_and_back, 4)),
    "large transfers": (4096, chain(there_and_back, 4)),
}

if __name__ == "__main__":
    contexts = graphc.contexts(sys.argv[1] if sys.argv[1:] else f"{GPU}/2")
    for name, (size, function) in CASES.items():
        x = graphc.Graph().param("x", shape=(size, size), init={"op": "normal", "std": 0.04})
        program = graphc.compile(function(x), on=contexts)
        predicted, measured = program.plan().predicted_seconds, our_seconds(program, 10)
        print(f"{name:16} predicted {predicted * 1e6:9.1f} us, measured {measured * 1e6:9.1f} us")
