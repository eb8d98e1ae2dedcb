"""The host's time for a call, on a program whose one kernel takes next to none."""

from __future__ import annotations

import graphc
from benchmarks import peers
from benchmarks.measure import GPU, Comparison, check, on_gpu, our_seconds, seconds
from benchmarks.networks import normal

_CALLS = 500


def call_overhead(size: int) -> Comparison:
    import jax

    x = normal(size)
    program, inputs = graphc.compile(graphc.Graph().input("x", x.shape) * 2 + 1, on=GPU), {"x": x}
    ours, tensor, on_device = on_gpu(inputs), peers.to_torch(x, "cuda"), jax.device_put(x)
    jitted = jax.jit(lambda x: x * 2 + 1)
    check("the result", program(ours), x * 2 + 1, 1e-7)
    times = {
        "JAX": seconds(lambda: jitted(on_device), jax.block_until_ready, _CALLS),
        "torch eager": peers.torch_seconds(lambda: tensor * 2 + 1, _CALLS),
    }
    return Comparison(f"{size} elements", our_seconds(lambda: program(ours), _CALLS), times)
