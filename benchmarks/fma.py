"""float32 products by FMA, beside cuBLAS's and the card's ceiling:  python -m benchmarks.fma"""

from __future__ import annotations

import functools

import torch

import graphc
from benchmarks import peers
from benchmarks.measure import GPU, check, our_seconds
from graphc.kernels.family import Unit
from graphc.views.ceilings import Ceilings

SIZES = 2048, 4096, 5000, 8192
LAYOUTS = {
    "a @ b": lambda a, b: a @ b,
    "a @ b.T": lambda a, b: a @ b.T,
    "a.T @ b": lambda a, b: a.T @ b,
}


def teraflops(size: int, layout: str) -> tuple[float, float]:
    """Ours, and cuBLAS's."""
    theirs, g = [torch.randn(size, size, device="cuda") for _ in "ab"], graphc.Graph()
    product = LAYOUTS[layout](*(g.input(name, (size, size)) for name in "ab"))
    program = graphc.compile(product, on=GPU, precision="fma")
    inputs = {name: graphc.array(x, on=GPU) for name, x in zip("ab", theirs, strict=True)}
    exact = LAYOUTS[layout](*(x.double() for x in theirs))
    check(layout, program(inputs)[:64], peers.to_numpy(exact[:64]), 1e-6)
    peer = functools.partial(LAYOUTS[layout], *theirs)
    times = our_seconds(lambda: program(inputs), 3), peers.torch_seconds(peer, 3)
    return 2 * size**3 / times[0] / 1e12, 2 * size**3 / times[1] / 1e12


if __name__ == "__main__":
    ceiling = Ceilings.of(*graphc.contexts(GPU)).flops_a_second[Unit.FMA] / 1e12
    for size in SIZES:
        for layout in LAYOUTS:
            ours, theirs = teraflops(size, layout)
            shares = f"{ours / ceiling:.1%} of the ceiling, {ours / theirs:.2f} of cuBLAS"
            print(f"{size:5} {layout:8} {ours:5.1f} TFLOP/s, {shares}")
