"""Seeded random graphs, with branches, pins and updates."""

import random
from contextlib import nullcontext

import graphc
from tests.helpers import normal

SHAPE = (16, 16)
_OPS = (
    lambda a, b: graphc.tanh(a @ b / 4),
    lambda a, b: a.T - b / 2,
    lambda a, b: graphc.softmax(a) * b,
    lambda a, b: graphc.concat([a[:5], b[5:]]),
    lambda a, b: graphc.sin(a + graphc.mean(b, axis=0)),
)


def random_program(seed, on, nodes=14):
    rng, g = random.Random(seed), graphc.Graph()

    def somewhere():
        return g.context(f"c{rng.randrange(8)}") if rng.random() < 0.7 else nullcontext()

    params = []
    for number in range(3):
        with somewhere():
            params.append(g.param(f"p{number}", normal(*SHAPE, seed=number)))
    values = [g.input("x", SHAPE), g.constant(normal(*SHAPE, seed=9)), *params]
    for _ in range(nodes):
        with somewhere():
            values.append(rng.choice(_OPS)(rng.choice(values[-4:]), rng.choice(values)))
    updates = {param: rng.choice(values[2:]) for param in params}
    return graphc.compile([values[-1], *rng.sample(values, 3)], updates=updates, on=on)


def history(program, calls=3):
    """The results of some calls, none of which is waited for until the end, and then the params."""
    results = [x for call in range(calls) for x in program(x=normal(*SHAPE, seed=call))]
    return [each.numpy() for each in (*results, *program.graph.params.values())]
