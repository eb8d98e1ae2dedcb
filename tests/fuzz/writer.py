"""Writing a script line by line. Each line is run at once, so the next knows the types."""

import itertools
import math
import re
from contextlib import contextmanager

import graphc
from graphc.ir import dtypes
from graphc.ir.dims import Dim
from graphc.ops.core import Builder
from tests.fuzz.scripts import SIZE_NAMES, Script, extents

_SIZES = (2, 3, 4, 5, 8, 1, 2, 3, 4, 6, 7, 8, 12, 16, 17, 24, 32, 33, 64, 100, 130, 260)
_LONG_SIZES = (128, 256, 300, 1024, 1030, 2048, 4100, 20_000)
_ROOM = 1200  # elements of a leaf. Other values may have ten times as many.
_FLOATS = ("float32",) * 6 + ("float16", "bfloat16", "float64")
_LARGEST_LEAF = 1 << 24  # elements. A square matrix for a long vector would fill the memory
_BATCH = Dim.named("batch")
_FILLINGS = ("halves",) * 5 + ("normal", "normal", "positive", "special")


def has_abbreviated_size(text):
    """A size with a long formula prints as a digest, which no script can evaluate."""
    return bool(re.search(r"\.\.\.[0-9a-f]{24}>", text))


class Misfit(Exception):
    """This move cannot be made with the values at hand."""


class Crash(Exception):
    """The last line raised something other than `graphc.Error`, which is a finding already."""


class Term:
    """A variable of the script, with its value."""

    def __init__(self, name, value):
        self.name, self.value = name, value
        self.shape, self.ndim, self.dtype = value.shape, value.ndim, value.dtype.name
        self.is_float = value.dtype in dtypes.FLOATS
        self.is_fixed = all(isinstance(size, int) for size in value.shape)

    def __repr__(self):
        return self.name


class Writer:
    def __init__(self, rng, trial):
        self.rng, self.trial = rng, trial
        self.script = Script(Builder(), plain=True)
        self.lines, self.terms, self.params = [], [], []
        self._room = _ROOM * 20 if self.chance(5) else _ROOM
        self._favourite = rng.choice(_SIZES[:14])  # equal sizes hide a wrong axis from type rules
        self.depth = 0  # of scans
        self._numbers, self._indent = itertools.count(), ""
        self._types = []  # of the nodes, at the trial's sizes

    def chance(self, percent):
        return self.rng.randrange(100) < percent

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def size(self):
        if self._room > _ROOM and self.chance(40):
            return self.rng.choice(_LONG_SIZES)
        if self.chance(25):
            return self._favourite
        return 0 if self.chance(2) else self.rng.choice(_SIZES)

    def shape(self, rank=None):
        rank = self.one_of(2, 2, 2, 1, 1, 3, 3, 4, 0) if rank is None else rank
        shape = [self.size() for _ in range(rank)]
        if shape and self.chance(70 if self.trial.layout == "data" else 15):
            shape[0 if self.chance(80) else -1] = Dim.named(SIZE_NAMES[self.chance(15)])
        for axis in range(rank if self.trial.dynamic else 0):
            if self.chance(30):
                shape[axis] = Dim.named(self.rng.choice(SIZE_NAMES))
        while self.count(shape) > self._room:
            if (largest := max([0, *(x for x in shape if isinstance(x, int))])) < 4:
                return tuple(shape[1:])
            shape[shape.index(largest)] = largest // 4
        return tuple(shape)

    def count(self, shape):
        return math.prod(extents(shape, self.trial.sizes))

    def extent(self, x, axis):
        return self.count([x.shape[axis]])

    def axis(self, x):
        if not x.ndim:
            raise Misfit
        return self.rng.randrange(x.ndim)

    def float_type(self):
        return self.rng.choice(_FLOATS)

    def any_type(self):
        return self.rng.choice(dtypes.ALL).name if self.chance(30) else self.float_type()

    def leaf(self, shape=None, dtype=None, filling=None, kind=None):
        shape = self.shape() if shape is None else tuple(shape)
        dtype, filling = dtype or self.any_type(), filling or self.rng.choice(_FILLINGS)
        if self.count(shape) > _LARGEST_LEAF:
            raise Misfit
        simple = tuple(1 if isinstance(x, Dim) and not x.is_name else x for x in shape)
        if self.trial.rows:  # ranks can pass an input only if one axis has their rows
            simple = tuple(
                1 if x == _BATCH and x in simple[:n] else x for n, x in enumerate(simple)
            )
        if simple != shape:
            return self.let(f"graphc.broadcast_to({self.leaf(simple, dtype, filling)}, {shape})")
        if kind is None and not isinstance(filling, range) and self.chance(4):
            return self.let(f"g.full({shape}, {self.one_of(1, 0)}, {dtype!r})")
        kind = kind or self.one_of(*["given"] * 6, "param", "param", "constant")
        kind = "given" if any(isinstance(size, Dim) for size in shape) else kind
        name = self.name("x")
        x = self.let(f"{kind}('${name}', {shape}, {dtype!r}, {filling!r})", name)
        if kind == "param" and not self.depth and not isinstance(filling, range):
            self.params.append(x)  # but not indices, which an update would put out of range
        if self.trial.layout == "hints" and x.ndim and self.chance(50):
            return self.let(f"shard({x}, {self.axis(x)})")
        return x

    def param(self, shape, dtype):
        """A new one, with a number for each named size."""
        self.leaf(extents(shape, self.trial.sizes), dtype, kind="param")
        return self.params[-1]

    def pick(self, fits=lambda x: True, **leaf):
        """Most often the latest value that fits, which makes chains. If none does, a new leaf."""
        if not (found := list(filter(fits, self.terms))) or self.chance(5):
            return self.leaf(**leaf)
        return self.rng.choice(found) if self.chance(35) else found[-1]

    def floats(self, least_rank=0):
        shape = self.shape(self.rng.randint(max(least_rank, 1), max(least_rank, 3)))
        return self.pick(
            lambda x: x.is_float and x.ndim >= least_rank, shape=shape, dtype=self.float_type()
        )

    def array(self):
        return self.pick(lambda x: x.ndim, shape=self.shape(self.rng.randint(1, 3)))

    def like(self, shape, dtype):
        """A value of this type: an earlier one, a view of a new leaf, or a new leaf."""
        shape = tuple(shape)
        found = [
            x
            for x in self.terms
            if self.count(x.shape) == self.count(shape) and (x.shape == shape or x.is_fixed)
        ]
        if found and self.chance(50):
            return self.fitted(self.rng.choice(found), shape, dtype)
        if len(shape) > 1 and self.chance(20):
            return self.let(f"{self.leaf((*shape[:-2], shape[-1], shape[-2]), dtype)}.mT")
        if shape and isinstance(shape[-1], int) and self.chance(15):
            margin = self.one_of(1, 3, 8)
            return self.let(
                f"{self.leaf((*shape[:-1], shape[-1] + margin), dtype)}[..., {margin}:]"
            )
        return self.leaf(shape, dtype)

    def fitted(self, x, shape, dtype):
        """Something of this type that depends on x."""
        text = f"{x}"
        if x.shape != shape:
            have, want = self.count(x.shape), self.count(shape)
            if x.is_fixed and all(isinstance(size, int) for size in shape) and have >= want:
                text = f"{x}.reshape({have})[:{want}].reshape({shape})"
            else:
                text = f"graphc.broadcast_to(graphc.sum({x}), {shape})"
        return x if (x.shape, x.dtype) == (shape, dtype) else self.let(f"{text}.astype({dtype!r})")

    def let(self, expression, name=None):
        name = name or self.name("v")
        self.say(f"{name} = {expression}")
        return self.adopt(name)

    def adopt(self, name):
        self.terms.append(Term(name, self.script.names[name]))
        return self.terms[-1]

    def say(self, *lines):
        """Add a statement, unless graphc refuses it, now or at the trial's sizes."""
        if any(map(has_abbreviated_size, lines)):
            raise Misfit
        first = len(self.script.graph.dag)
        self.lines += (self._indent + line for line in lines)
        try:
            self.script.run("\n".join(lines))
            self._check_sizes(first)
        except (graphc.Error, Misfit):
            del self.lines[-len(lines) :]
            raise Misfit from None
        except Exception as error:
            raise Crash from error

    @contextmanager
    def block(self, header):
        start, outer = len(self.lines), self._indent
        self.lines.append(f"{outer}{header}:")
        self._indent += "    "
        try:
            yield
        finally:
            self._indent = outer
            if len(self.lines) == start + 1:
                self.lines.pop()

    @contextmanager
    def step(self, variables):
        """Collects the lines of a scan's step, whose `variables` are inputs for the time being."""
        outer, body = (self.lines, self.terms, self._indent), []
        taken, declarations = set(self.script.graph.names), []
        self.lines, self.terms, self._indent = body, list(self.terms), ""
        self.depth += 1
        try:
            for name, (shape, dtype) in variables.items():
                self.let(f"given('${name}', {shape}, {dtype!r}, 'halves')", name)
                declarations.append(body.pop())
            yield body
        except Crash:
            outer[0].extend(outer[2] + line for line in declarations + body)
            raise
        finally:
            self.lines, self.terms, self._indent = outer
            self.depth -= 1
            for name in set(self.script.graph.names) - taken:  # the real step declares them again
                del self.script.graph.names[name]

    def _check_sizes(self, first):
        dag, sizes = self.script.graph.dag, self.trial.sizes
        self._types += [None] * (first - len(self._types))
        for node in range(first, len(dag)):
            op = dag[node].op.bound(sizes)
            self._types.append(op.infer(*(self._types[x] for x in dag.operands(node))))
            if self._types[-1].count > 10 * self._room and op.name != "slide":
                raise Misfit
