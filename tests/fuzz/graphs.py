"""Whole random graphs: moves in a row, with scans, gradients and updates around them."""

import random
from collections import Counter
from contextlib import nullcontext, suppress

import hypothesis
from hypothesis import strategies as st

from graphc.ir.types import with_axis
from tests.fuzz import moves
from tests.fuzz.edges import EDGES
from tests.fuzz.layers import LAYER_MOVES, attention_at_extremes, embedding
from tests.fuzz.mixes import MIXES
from tests.fuzz.moves import ARRAY_MOVES
from tests.fuzz.writer import Crash, Misfit, Writer

_OPTIMIZERS = (
    "SGD(0.5",
    "SGD(0.25, momentum=0.5",
    "SGD(0.25, momentum=0.5, weight_decay=0.125, nesterov=True",
    "Adagrad(0.5",
    "Adam(0.125",
    "AdamW(0.125",
)


def draw_scripts(trial, seed, count):
    """Hypothesis draws each script's moves, and the seed fills in their operands and arguments.

    All are drawn before any runs, because one program will hold them all.
    """
    recipes = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.one_of(*map(_lists_of, _STYLES)), st.sampled_from(_ENDINGS))
    def collect(body, ending):
        recipes.append([*body, *ending])

    collect()
    rng = random.Random(f"{seed} details")
    return [written(Writer(rng, trial), recipe) for recipe in recipes]


def _lists_of(weights):
    return st.lists(st.sampled_from(list(Counter(weights).elements())), min_size=2, max_size=6)


def written(w, recipe):
    with suppress(Crash):
        for move in recipe:
            _make(w, move)
        while not w.terms:
            _make(w, moves.binary)
        dag = w.script.graph.dag
        used = {node for x in w.terms for node in dag.needed_by(dag.operands(x.value.node))}
        ends = [x for x in w.terms if x.value.node not in used and x.value.operands]
        for x in ends[-2:] + [w.rng.choice(w.terms)] * (not ends or w.chance(30)):
            w.say(f"output({x})")
    return "\n".join(w.lines)


def _make(w, move):
    is_pinned = w.trial.layout == "pins" and not w.depth and w.chance(50)
    pin = w.block(f"with context('c{w.rng.randrange(3)}')") if is_pinned else nullcontext()
    with suppress(Misfit), pin:
        move(w)


def _play(w, weights, count):
    for move in w.rng.choices(list(weights), list(weights.values()), k=count):
        _make(w, move)


def recomputed(w):
    with w.block("with recompute()"):
        _play(w, _NETWORK, w.rng.randint(1, 3))


def scan(w, inits=None, xs=None, weights=None):
    if w.depth > 1:
        raise Misfit
    if xs is None:
        shape = w.one_of(3, 1, 2, 5), *w.shape(w.one_of(2, 1, 0))
        xs = [w.pick(lambda x: x.ndim and w.extent(x, 0) < 7, shape=shape)]
        xs += [w.leaf((xs[0].shape[0], *w.shape(1))) for _ in range(w.chance(25))]
    inits = inits or [
        w.like(xs[0].shape[1:], xs[0].dtype) if w.chance(60) else w.pick()
        for _ in range(w.one_of(1, 1, 2))
    ]
    carries, slices = [w.name("c") for _ in inits], [w.name("s") for _ in xs]
    variables = {name: (x.shape[1:], x.dtype) for name, x in zip(slices, xs, strict=True)}
    variables |= {name: (x.shape, x.dtype) for name, x in zip(carries, inits, strict=True)}
    with w.step(variables) as body:
        own = w.terms[-len(variables) :]
        if w.chance(60):
            with suppress(Misfit):
                w.let(f"{own[-1]} {w.one_of('+', '*', '-')} {own[0]}")
        _play(w, weights or _STEP, w.rng.randint(1, 4))
        made = w.terms[w.terms.index(own[0]) :]
        nexts = []
        for carry in own[len(xs) :]:
            new = w.fitted(w.one_of(made[-1], w.rng.choice(made)), carry.shape, carry.dtype)
            nexts.append(w.let(f"{carry} + {new}") if w.chance(35) else new)
        y = w.one_of(made[-1], w.rng.choice(made))
    step, results = w.name("step"), [w.name("v") for _ in range(len(inits) + 1)]
    body = [
        f"{_listed(carries)}, {_listed(slices)} = carries, slices",
        *body,
        f"return {nexts}, {y}",
    ]
    call = f"graphc.scan({step}, {inits}, {xs}, reverse={w.chance(30)})"
    w.say(
        f"def {step}(carries, slices):",
        *(f"    {line}" for line in body),
        f"{_listed(results[1:])}, {results[0]} = {call}",
    )
    adopted = {name: w.adopt(name) for name in results[:: w.one_of(1, -1)]}
    return [adopted[name] for name in results[1:]]


def _truth(w):
    x = w.pick()
    return w.one_of(f"graphc.sum({x}) > 0", f"graphc.any({x} < 0)", w.leaf((), "bool"))


def _define(function, variables, body, returned):
    lines = [*body, f"return {returned}"]
    return [f"def {function}({variables}):", *(f"    {line}" for line in lines)]


def branches(w):
    if w.depth > 1:
        raise Misfit
    predicate, sides, lines, like = _truth(w), [w.name("side") for _ in range(2)], [], None
    for side in sides:
        with w.step({}) as body:
            _play(w, w.one_of(_STEP, MIXES), w.rng.randint(like is None, 3))
            like = w.terms[-1] if like is None else w.fitted(w.terms[-1], like.shape, like.dtype)
        lines += _define(side, "", body, like)
    result = w.name("v")
    w.say(*lines, f"{result} = graphc.cond({predicate}, {', '.join(sides)})")
    w.adopt(result)


def repeated(w):
    """A while loop. It is bounded, since the oracle takes all the steps."""
    if w.depth > 1:
        raise Misfit
    init, name, goes_on = w.pick(), w.name("c"), _truth(w)
    left = w.let(f"({goes_on}).astype('int32') + {w.one_of(0, 1, 2)}")
    with w.step({name: (init.shape, init.dtype)}) as body:
        _play(w, w.one_of(_STEP, MIXES), w.rng.randint(1, 3))
        new = w.fitted(w.terms[-1], init.shape, init.dtype)
    step, result = w.name("step"), w.name("v")
    call = f"while_loop(lambda s: s[0] > 0, {step}, ({left}, {init}), max_steps={w.one_of(4, 2)})"
    lines = _define(step, "state", [f"{name} = state[1]", *body], f"state[0] - 1, {new}")
    w.say(*lines, f"{result} = graphc.{call}[1]")
    w.adopt(result)


def scan_of_params(w):
    """Their last carries replace them, perhaps crosswise."""
    shape, dtype = w.shape(w.one_of(1, 2)), w.float_type()
    params = [w.param(shape, dtype) for _ in range(w.one_of(1, 2))]
    lasts = scan(w, params, weights=w.one_of(MIXES, None))[:: w.one_of(1, 1, -1)]
    w.say(f"update({dict(zip(params, lasts, strict=True))})")


def mapped(w):
    """Gradients are taken within it. Through the plain script's loop they would know more zeros."""
    if w.depth > 1:
        raise Misfit
    first = w.pick(lambda x: x.ndim and w.extent(x, 0) < 7, shape=(3, *w.shape(w.one_of(2, 1, 0))))
    axes = [w.rng.choice([n for n in range(first.ndim) if w.extent(first, n) < 7] or [0])]
    xs, count = [first], first.shape[axes[0]]
    for _ in range(w.one_of(0, 1, 1, 2)):
        shape = w.one_of(with_axis(first.shape, axes[0]), w.shape(w.one_of(2, 1, 0)))
        axes.append(w.rng.randint(0, len(shape)))
        xs.append(w.leaf((*shape[: axes[-1]], count, *shape[axes[-1] :]), first.dtype))
    pairs = zip(xs, axes, strict=True)
    variables = {w.name("s"): (with_axis(x.shape, axis), x.dtype) for x, axis in pairs}
    with w.step(variables) as body:
        if w.chance(30):
            _make(w, _indexed_by_example)
        _play(w, w.one_of(_EXAMPLE, _EXAMPLE, _NETWORK, MIXES), w.rng.randint(1, 4))
        for move in w.one_of((), (gradient,), (gradient,), (tangent,)):
            _make(w, move)
        y = w.terms[-1]
    function, result, out_axis = w.name("example"), w.name("v"), w.rng.randint(-1, y.ndim)
    w.say(
        f"def {function}({', '.join(variables)}):",
        *(f"    {line}" for line in [*body, f"return {y}"]),
        f"{result} = graphc.stop_gradient(vmap({function}, {axes}, {out_axis})(*{xs}))",
    )
    w.adopt(result)


def _indexed_by_example(w):
    """Other moves mostly index by new leaves, which the examples would share."""
    source, x = w.terms[-1], w.array()
    if not (extent := w.extent(x, axis := w.axis(x))):
        raise Misfit
    at = w.let(f"{source}.reshape({source.value.size})[:3].astype('int32') % {extent}")
    rows = w.let(f"graphc.take({x}, {at}, {axis})")
    if w.chance(50):
        w.let(f"graphc.{w.one_of('scatter', 'scatter_add')}({x}, {at}[::-1], {rows}, {axis})")


def _listed(names):
    return f"[{', '.join(names)}]"


def _loss(w):
    y = w.pick(lambda x: x.is_float and x.value.operands, dtype="float32")
    weighted = w.one_of(
        lambda: f"{y} * {w.leaf(y.shape, y.dtype)}", lambda: f"{y} * {y}", lambda: y
    )
    return w.let(f"graphc.sum({weighted()})")


def _reaching(w, loss, terms):
    needed = set(w.script.graph.dag.needed_by([loss.value.node]))
    return [x for x in terms if x.is_float and x.value.node in needed and x is not loss]


def gradient(w):
    loss = _loss(w)
    found = _reaching(w, loss, list(dict.fromkeys(w.terms + w.params)))
    leaves = [x for x in found if not x.value.operands]
    if not (found := leaves if leaves and w.chance(80) else found):
        raise Misfit
    chosen = w.rng.sample(found, min(len(found), w.one_of(1, 2, 3)))
    names = [w.name("v") for _ in chosen]
    w.say(f"{_listed(names)} = graphc.grad({loss}, {chosen})")
    for name in names:
        w.adopt(name)


def tangent(w):
    y = w.pick(lambda x: x.is_float and x.value.operands, dtype="float32")
    if not (found := _reaching(w, y, list(dict.fromkeys(w.terms + w.params)))):
        raise Misfit
    chosen = w.rng.sample(found, min(len(found), w.one_of(1, 2, 3)))
    w.let(f"jvp({y}, {chosen}, {[w.leaf(x.shape, x.dtype, 'halves') for x in chosen]})")


def train(w):
    if not any(x.is_float for x in w.params):
        x = w.floats(1)
        w.let(f"{x} * {w.leaf(x.shape[-1:], x.dtype, kind='param')}")
    loss = _loss(w)
    options = f"lazy={w.chance(50)}, max_grad_norm={w.one_of(None, None, None, 1.0)}"
    params = _reaching(w, loss, w.params)
    w.say(f"update(optim.{w.rng.choice(_OPTIMIZERS)}, {options}).minimize({loss}, {params}))")


def cell(w):
    """A scan whose carries and slices are all alike, and are mixed freely."""
    shape, dtype = w.shape(w.one_of(2, 2, 2, 1)), w.float_type()
    inits = [w.like(shape, dtype) for _ in range(w.one_of(1, 2, 2, 3))]
    scan(w, inits, [w.leaf((w.one_of(3, 2, 4, 5), *shape), dtype)], MIXES)


def crossed_params(w):
    """Each is updated from the others, which leaves few orders in which it can be done in place."""
    shape, dtype = w.shape(w.one_of(2, 2, 1)), w.float_type()
    params = [w.param(shape, dtype) for _ in range(w.one_of(1, 2, 3))]
    _play(w, MIXES, w.rng.randint(2, 5))
    alike = [x for x in w.terms if (x.shape, x.dtype) == (params[0].shape, dtype)]
    w.say(f"update({ {param: w.rng.choice(alike[-4:]) for param in params} })")


def lookups(w):
    """Of rows of one table, whose gradient is then sparse."""
    table, shape = w.leaf(w.shape(w.one_of(2, 2, 1, 3)), w.float_type(), kind="param"), w.shape(1)
    rows = [w.let(f"{table}[{moves.indices(w, table, 0, shape)}]") for _ in range(w.one_of(1, 2))]
    w.let(f"{rows[0]} * {w.one_of(rows[-1], w.like(rows[0].shape, table.dtype))}")


def update(w):
    """Of a param that others read, or of a new one, which takes in what has been computed."""
    last = w.pick()
    is_old = w.params and w.chance(70)
    param = w.rng.choice(w.params) if is_old else w.param(last.shape, last.dtype)
    if param.ndim and w.chance(45):
        new = moves.scatter(w, param)
        _play(w, ARRAY_MOVES, w.one_of(0, 0, 1))
    else:
        new = w.fitted(last, param.shape, param.dtype)
        new = w.let(f"{param} {w.one_of('+', '*')} {new}") if w.chance(50) else new
    w.say(f"update({{{param}: {new}}})")
    if new is not param and w.chance(60):
        w.terms.remove(new)  # so that it is not always an output too


def more(w):
    _play(w, ARRAY_MOVES, w.rng.randint(1, 2))


_NETWORK = LAYER_MOVES | {moves.unary: 4, moves.binary: 5, moves.product: 2, moves.gather: 2}
_STEP = ARRAY_MOVES | {moves.product: 14, scan: 2, gradient: 1, mapped: 1, branches: 2, repeated: 1}
_EXAMPLE = _STEP | {moves.gather: 10, moves.scatter: 10, scan: 8, mapped: 4, recomputed: 2}
_STYLES = (
    ARRAY_MOVES,
    ARRAY_MOVES | {recomputed: 3},
    moves.VIEWS | {moves.binary: 4, moves.reduction: 3},
    ARRAY_MOVES | {moves.gather: 20, moves.scatter: 20},
    ARRAY_MOVES | {scan: 20},
    _NETWORK | {recomputed: 3},
    ARRAY_MOVES | {branches: 20, repeated: 12},
    MIXES | {moves.hint: 2, recomputed: 1},
    {cell: 1, moves.binary: 2, moves.unary: 1, moves.subscript: 1, moves.hint: 1},
    {lookups: 5, embedding: 3, moves.binary: 3, moves.hint: 1, moves.reduction: 1, scan: 1},
    ARRAY_MOVES | LAYER_MOVES,
    EDGES | {attention_at_extremes: 3},
    {mapped: 3, moves.binary: 1, moves.hint: 1},
)
_ENDINGS = (
    (),
    (gradient,),
    (train,),
    (train,),
    (scan_of_params,),
    (crossed_params,),
    (update,),
    (update, update),
    (gradient, more),
    (gradient, gradient),
    (gradient, update),
    (tangent,),
    (gradient, tangent),
)
