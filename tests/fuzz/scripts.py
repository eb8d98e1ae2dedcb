"""A random graph is a few lines of Python. This runs them, and makes up their data."""

import functools
import warnings
import zlib
from contextlib import nullcontext
from unittest import mock

import ml_dtypes
import numpy as np

import graphc
from graphc.autodiff import reverse as gradient
from graphc.autodiff.reverse import gradients
from graphc.ir import dims, dtypes
from graphc.ops.quantization import dequantize
from graphc.ops.scan import ScanParts
from graphc.optim import optimizer

SIZE_NAMES = "batch", "n"


class Script:
    """Adds nodes to `graph`. Several scripts share one, so `$` in a name stands for a `tag`.

    A `plain` one ignores pins, layouts and `recompute`, none of which may change a result. And its
    `vmap` computes one example after another.
    """

    def __init__(self, graph, tag="", plain=False):
        self.graph, self.tag = graph, tag
        self.outputs, self.updates, self.fillings = [], {}, {}
        self.gradients = []  # outside scans: each loss, what was found, and what was wanted
        self.jvps = []  # outside scans: each output, what was found, the values and their tangents
        self.names = {name: dims.Dim.named(name) for name in SIZE_NAMES}
        self.names |= {"g": graph, "graphc": graphc, "nn": graphc.nn, "optim": graphc.optim}
        self.names |= {"inf": np.inf, "nan": np.nan, "given": self._given, "param": self._param}
        self.names |= {"constant": self._constant, "filled": _initializer, "chain": _chain}
        self.names |= {"output": self.outputs.append, "update": self.updates.update}
        self.names["max"] = lambda size, _: dims.positive_part(size)  # as a named size spells it
        self.names |= {"vmap": _one_by_one if plain else graphc.vmap, "jvp": self._jvp}
        self.names["dequantize"] = dequantize
        hints = {"shard": graphc.shard, "replicate": graphc.replicate}
        blocks = {"context": graph.context, "recompute": graph.recompute}
        self.names |= dict.fromkeys(hints, lambda x, *_: graphc.here(x)) if plain else hints
        self.names |= dict.fromkeys(blocks, lambda *_: nullcontext()) if plain else blocks

    def run(self, text):
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            mock.patch.object(gradient, "gradients", self._gradients),
            mock.patch.object(optimizer, "gradients", self._gradients),
        ):
            exec(text.replace("$", self.tag), self.names)
        return self

    def _gradients(self, loss, values):
        found = gradients(loss, values)
        self.gradients += [] if self._is_in_step else [(loss, found, values)]
        return found

    def _jvp(self, output, values, tangents):
        (found,) = graphc.jvp([output], values, tangents)
        self.jvps += [] if self._is_in_step else [(output, found, values, tangents)]
        return found

    @property
    def _is_in_step(self):
        return self.graph.scans or self.graph.maps

    def inputs(self, sizes, call):
        declared = ((name, self.graph.inputs[name]) for name in self.fillings)
        return {
            name: _data(f"{name} {call}", extents(x.shape, sizes), x.dtype, self.fillings[name])
            for name, x in declared
        }

    def _given(self, name, shape, dtype, filling):
        self.fillings[name] = filling
        return self.graph.input(name, shape, dtype)

    def _param(self, name, shape, dtype, filling):
        return self.graph.param(name, _data(name, shape, dtype, filling))

    def _constant(self, name, shape, dtype, filling):
        return self.graph.constant(_data(name, shape, dtype, filling))


def extents(shape, sizes):
    return tuple(dims.evaluate(size, sizes) for size in shape)


def _one_by_one(function, in_axes, out_axis):
    """A loop, which the oracle steps through. Unlike Python's, it can have a named length."""

    def mapped(*arguments):
        graph = arguments[0].graph
        stacks = [graphc.moveaxis(x, axis, 0) for x, axis in zip(arguments, in_axes, strict=True)]
        loop = ScanParts(graph, graph.next_name("scan"), stacks[0].shape[0], reverse=False)
        with graph.mapping(loop.length, loop.step()):
            loop.ys = [function(*map(loop.slice_of, stacks))]
        return graphc.moveaxis(loop.finish()[0], 0, out_axis)

    return mapped


def _chain(link, x, count):
    return functools.reduce(lambda h, _: link(h), range(count), x)


def _initializer(filling):
    return lambda rng, shape: _fill(rng, shape, dtypes.FLOAT32, filling)


def _data(name, shape, dtype, filling):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    with np.errstate(all="ignore"):
        return np.asarray(_fill(rng, shape, dtypes.as_dtype(dtype), filling)).astype(dtype)


def _some(rng, shape):
    """A third of the elements, and all of a third of the rows."""
    return (rng.random(shape) < 0.3) | (rng.random((*shape[:-1], 1)) < 0.3)


def _halves(rng, shape):
    return rng.integers(-4, 5, shape) / 2


def _flat(rng, shape, limits):
    level = rng.choice([0, 0, 2, np.nan], (*shape[:-1], 1))
    return np.where(np.isnan(level), _halves(rng, shape), level)


def _masks(rng, shape, limits):
    least = float(limits.min)
    return np.where(_some(rng, shape), max(rng.choice([-1e4, -1e9, least, least]), least), 0)


_OF_ROWS = {
    "flat": _flat,
    "masks": _masks,
    "impossible": lambda rng, shape, _: np.where(_some(rng, shape), -np.inf, _halves(rng, shape)),
    "zeros": lambda rng, shape, _: np.where(_some(rng, shape), 0, abs(_halves(rng, shape))),
}


def _fill(rng, shape, dtype, filling):
    """Sums and products of "halves" are exact, so the tolerance is zero and ties are common."""
    if isinstance(filling, range):
        return rng.integers(filling.start, filling.stop, shape)
    if dtype == dtypes.BOOL:
        return rng.random(shape) < 0.6
    if dtype in dtypes.INTEGERS:
        plain = rng.integers(-4, 9, shape).astype(dtype)
        low, high = dtypes.extremes(dtype)
        special = np.array([low, low + 1, high - 1, high, high // 2, 0, 31, 64], dtype)
    elif filling in _OF_ROWS and shape:
        return _OF_ROWS[filling](rng, shape, ml_dtypes.finfo(dtype))
    else:
        plain = rng.standard_normal(shape) if filling == "normal" else _halves(rng, shape)
        plain = np.abs(plain) + 0.5 if filling == "positive" else plain
        limits = ml_dtypes.finfo(dtype)
        edges = [0, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 100]
        special = np.outer([1, -1], np.array(edges, "float64")).ravel()
    is_special = rng.random(shape) < (0.15 if filling == "special" else 0)
    return np.where(is_special, rng.choice(special, shape), plain)
