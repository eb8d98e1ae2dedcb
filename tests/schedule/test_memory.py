import random

import graphc
from graphc import nn
from graphc.artifact import Queue
from graphc.schedule.arena import Arena
from graphc.schedule.scratch import ScratchAllocator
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
    scratch = ScratchAllocator(clocks)
    scratch.retire(first := scratch.allocate(1024, main.stream, 0), users=[0, 1])
    early, late = (scratch.allocate(1024, side.stream, slot) for slot in (2, 3))
    assert [scratch.offset(block) for block in (first, early, late)] == [0, 1024, 0]
    assert scratch.size == 2048
