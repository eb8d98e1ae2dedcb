import random

import graphc
from graphc import nn
from graphc.schedule.arena import Arena


def test_live_blocks_never_overlap_and_all_memory_comes_back():
    rng, arena, live = random.Random(0), Arena(), {}
    for _ in range(2000):
        if live and rng.random() < 0.5:
            arena.release(start := rng.choice(list(live)), live.pop(start))
        else:
            size = rng.randint(1, 5000)
            start = arena.allocate(size)
            assert all(start + size <= other or other + live[other] <= start for other in live)
            assert start + size <= arena.size
            live[start] = size
    for block in live.items():
        arena.release(*block)
    size = arena.size
    assert (arena.allocate(size), arena.size) == (0, size)


def test_a_deep_network_needs_two_layers_of_scratch():
    x = graphc.Graph().input("x", ("batch", 256))
    for _ in range(20):
        x = nn.dense(x, 256, activation="relu", name="shared")
    plan = graphc.compile(x, on="cpu").plan(batch=64)
    layer = 64 * 256 * 4
    assert plan.scratch_bytes == 2 * layer
    assert plan.peak_bytes == 4 * layer + 257 * 256 * 4
