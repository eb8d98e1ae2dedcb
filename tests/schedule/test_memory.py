import random

import graphc
from graphc import nn
from graphc.artifact import Queue
from graphc.schedule.arena import Arena
from graphc.schedule.scratch import Lifetime, pack
from graphc.schedule.streams import VectorClocks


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


def test_a_stream_takes_over_only_the_memory_that_it_knows_to_be_free():
    clocks, main, side = VectorClocks(), Queue(0, 0), Queue(0, 2)
    for queue, after in (main, []), (main, []), (side, [0]), (side, [1]):
        clocks.add(queue, after)
    assert pack([Lifetime(1024, users) for users in ([0, 1], [2], [3])], clocks) == (
        [0, 1024, 0],
        2048,
    )


def test_small_buffers_leave_no_holes_that_large_ones_cannot_use():
    clocks = VectorClocks()
    for _ in range(4):
        clocks.add(Queue(0, 0), [])
    buffers = [Lifetime(1024, [0, 1]), Lifetime(1024, [1, 2]), Lifetime(4096, [2, 3])]
    assert pack(buffers, clocks) == ([0, 4096, 0], 5120)
