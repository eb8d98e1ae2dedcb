"""The ranks' parts of a plan fit together."""

import functools

import pytest

import graphc
from graphc import nn, optim
from graphc.artifact import TRANSFER_STREAM, Exchange, Launch
from graphc.schedule.ranks import rank_plan


@functools.cache
def plan_of_a_step(ranks, layers, width, batch):
    hidden = graphc.Graph().input("x", ("batch", width))
    for _ in range(layers):
        hidden = graphc.tanh(nn.dense(hidden, width))
    loss = graphc.mean(hidden**2)
    updates = optim.SGD(0.1).minimize(loss)
    step = graphc.compile(loss, updates=updates, on=f"emulator/{ranks}", parallel="data")
    return step.plan(batch=batch)


def exchanges_of(plan, rank):
    return [step for step in rank_plan(plan, rank).steps if isinstance(step, Exchange)]


def messages_of(exchange, rank):
    sends = zip(exchange.destinations, exchange.reads, strict=True)
    receives = zip(exchange.sources, exchange.writes, strict=True)
    return [
        *((rank, other, span.nbytes) for other, span in sends),
        *((other, rank, span.nbytes) for other, span in receives),
    ]


@pytest.mark.parametrize("sizes", [(2, 2, 8, 4), (5, 2, 8, 3), (3, 6, 1024, 8000)])
def test_every_message_meets_its_other_end_without_any_buffering(sizes):
    plan, ranks = plan_of_a_step(*sizes), range(sizes[0])
    queues = [[messages_of(each, rank) for each in exchanges_of(plan, rank)] for rank in ranks]
    delivered = 0
    while any(queues):
        posted = [queue[0] if queue else [] for queue in queues]
        firsts = [
            [next((x for x in posted[end] if x[:2] == (a, b)), None) for end in (a, b)]
            for a in ranks
            for b in ranks
        ]
        ready = [ends for ends in firsts if all(ends)]
        assert ready, "a deadlock"
        for sent, received in ready:
            assert sent == received
            posted[sent[0]].remove(sent)
            posted[sent[1]].remove(sent)
            delivered += 1
        queues = [[each for each in queue if each] for queue in queues]
    assert delivered == sum(1 for each in plan.transfers if each.reads[0].nbytes)


def test_a_small_all_reduce_is_two_exchanges():
    assert len(exchanges_of(plan_of_a_step(4, 2, 8, 8), rank=1)) == 2


def test_early_gradients_travel_beside_the_backward_pass():
    steps = rank_plan(plan_of_a_step(3, 6, 1024, 8000), 1).steps
    number, first = next(
        (number, step)
        for number, step in enumerate(steps)
        if isinstance(step, Exchange) and any(span.nbytes > 1e6 for span in step.reads)
    )
    awaited_by = next(
        n
        for n, step in enumerate(steps)
        if max(step.waits, default=0) >= number and isinstance(step, Launch)
    )
    beside = steps[max(first.waits) + 1 : awaited_by]
    assert first.queue.stream == TRANSFER_STREAM
    assert sum(isinstance(step, Launch) for step in beside) >= 3
