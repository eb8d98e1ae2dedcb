"""Interrupts a model's every use, and checks it after each. A process of its own runs this."""

import faulthandler
import inspect
import itertools
import random
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy

import graphc
from graphc.runtime.interrupts import entered
from tests.schedule.ways import running_loops

STEPS_A_LOOP = 3
_HANG_SECONDS = 120


class Counters:
    """Each step adds 1 to all the params, in several kernels. A torn step leaves them unequal."""

    def __init__(self, on, folder):
        g = self.graph = graphc.Graph()
        self.on, self.file = on, Path(folder, "counters.safetensors")
        x, row = g.input("x", ("batch", 4)), g.input("row", (), "int32")
        first, second, third = (
            g.param(name, shape=shape) for name, shape in (("a", ()), ("b", (4, 4)), ("c", (300,)))
        )
        self.mark = g.param("mark", shape=(50,))
        one = x.mean(0)[row]  # its index is checked, so the step raises a fault flag too
        square = x.T @ x / x.shape[0]
        self.updates = {first: first + one, second: second + square, third: third + square.mean()}
        self.feed = {"x": np.ones((2, 4), "float32"), "row": 1}
        self.feeds = {"x": np.ones((STEPS_A_LOOP, 2, 4), "float32"), "row": 1}
        self.count, self.held, self.seen = 0, {}, ()
        self.step, self.replayed = self.compiled(), self.compiled()
        self.call(), self.loop(), self.save()
        with running_loops("replayed"):
            self.replayed_loop()
        self.check(np.inf)

    def compiled(self):
        return graphc.compile(self.graph["a"], updates=self.updates, on=self.on, parallel="data")

    def call(self):
        self.step(self.feed)

    def loop(self):
        self.step.loop(self.feeds)

    def replayed_loop(self):
        self.replayed.loop(self.feeds)

    def read(self):
        result = self.step(self.feed)
        result.ready()
        self.seen = float(result), float(result.to("cpu"))

    def read_params(self):
        self.graph.params["b"].numpy()
        self.step.contexts[0].sync()

    def assign(self):
        self.graph.params["mark"] = graphc.array(np.full(50, self.count, "float32"), on=self.on)

    def save(self):
        self.graph.save(self.file)

    def first_call(self):
        self.compiled()(self.feed)

    def check(self, most_steps, holds=True):
        assert not entered.stack, "a CUDA context is still pushed"
        params = dict(self.graph.params)
        count = whole_count({name: each.numpy() for name, each in params.items()})
        assert self.count <= count <= self.count + most_steps
        assert {*self.seen} <= {self.count}
        assert not self.held or whole_count(self.held) == self.count, "an Array has changed"
        whole_count(safetensors.numpy.load_file(self.file))
        self.count, self.held, self.seen = count, params if holds else {}, ()


def whole_count(params):
    (count,) = {*np.concatenate([np.ravel(params[name]) for name in "abc"]).tolist()}
    assert len({*np.asarray(params["mark"]).tolist()}) == 1
    return count


# With the most steps that each takes.
USES = {
    Counters.call: 1,
    Counters.loop: STEPS_A_LOOP,
    Counters.replayed_loop: STEPS_A_LOOP,
    Counters.read: 1,
    Counters.read_params: 0,
    Counters.assign: 0,
    Counters.save: 0,
}


@contextmanager
def alarm(seconds):
    """A real signal, which also ends a wait."""

    def handler(*_):
        if is_armed:  # a signal can arrive after its timer has been stopped
            raise KeyboardInterrupt

    is_armed = False
    signal.signal(signal.SIGALRM, handler)
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def at_point(number):
    """Python looks for signals on entering a function, and after a call of a built-in one."""
    points = itertools.count()

    def hook(frame, event, argument):
        # A generator is entered when it is collected too, and what it raises then is ignored.
        is_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_entry or event == "c_return") and next(points) == number:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_interrupted(model, use, interrupt, holds):
    """The model is checked while the traceback is alive, as it stays in a notebook."""
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    caught = None
    try:
        with interrupt:
            use(model)
    except KeyboardInterrupt as error:
        caught = error
    model.check(USES.get(use, 1), holds)
    return caught is not None


def at_random_moments(model, times):
    rng, seconds = random.Random(0), {}
    for use in [*USES, Counters.first_call] * 2:
        start = time.perf_counter()
        use(model)
        seconds[use] = time.perf_counter() - start
        model.check(STEPS_A_LOOP)
    caught = 0
    while caught < times:
        (use,) = rng.choices(list(seconds), [8] * len(USES) + [1])
        delay = rng.uniform(1e-6, seconds[use])
        caught += is_interrupted(model, use, alarm(delay), rng.random() < 0.5)
    return caught


def at_every_point(model, stride):
    caught = 0
    for use in USES:
        for number in itertools.count(0, stride):
            caught += 1
            if not is_interrupted(model, use, at_point(number), caught % 2):
                break
    return caught


if __name__ == "__main__":
    how, on, number = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        model = Counters(on, folder)
        print(globals()[how](model, int(number)))
        before = model.count
        model.call(), model.loop(), model.save(), model.check(np.inf)
        assert model.count == before + 1 + STEPS_A_LOOP
