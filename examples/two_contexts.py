"""Two matrix products, in six ways:  python examples/two_contexts.py [SPEC [SIZE...]]"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import graphc

has_gpu = graphc.contexts()[0].name.startswith("cuda")
left, right = graphc.contexts(sys.argv[1] if sys.argv[1:] else "cuda:0/2" if has_gpu else "cpu/2")
sizes = list(map(int, sys.argv[2:])) or ([1024, 16384] if has_gpu else [256, 1024])
pool = ThreadPoolExecutor(2)


def products(size: int, count: int, on: object) -> graphc.Program:
    g = graphc.Graph()
    matrices = [g.param(f"m{n}", shape=(size, size), init=n + 1) for n in range(2 * count)]
    return graphc.compile(
        [a @ b for a, b in zip(matrices[::2], matrices[1::2], strict=True)], on=on
    )


def launch(program: graphc.Program) -> list[graphc.Array]:
    return program()


def launch_and_read(program: graphc.Program) -> list[graphc.Array]:
    (product,) = results = program()
    assert float(product[0, 0]) == 2 * len(product)  # waits for this product, and moves 4 bytes
    return results


def milliseconds(call, programs, mapper) -> float:
    times = []
    for _ in range(4):  # the first compiles
        start = time.perf_counter()
        for results in list(mapper(call, programs)):
            [result.sync() for result in results]
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def column(size: int) -> dict[str, float]:
    pair = [products(size, 1, left), products(size, 1, right)]
    return {
        "one context": milliseconds(launch, [products(size, 2, left)], map),
        "two contexts": milliseconds(launch, [products(size, 2, [left, right])], map),
        "two programs": milliseconds(launch, pair, map),
        "two programs, with readback": milliseconds(launch_and_read, pair, map),
        "two threads": milliseconds(launch, pair, pool.map),
        "two threads, with readback": milliseconds(launch_and_read, pair, pool.map),
    }


columns = [column(size) for size in sizes]
print(f"{f'ms on {left} and {right}':34}", *(f"{f'{size}²':>10}" for size in sizes))
for way in columns[0]:
    print(f"{way:34}", *(f"{times[way]:10.2f}" for times in columns))
