"""Moves that keep a value's type. Their results can all meet, so the graph has many diamonds."""

from tests.fuzz import moves


def _two(w):
    last = w.array()
    alike = [x for x in w.terms if (x.shape, x.dtype) == (last.shape, last.dtype)][-5:]
    return w.rng.choice(alike), w.rng.choice(alike)


def combined(w):
    a, b = _two(w)
    choices = f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"graphc.maximum({a}, {b})"
    w.let(w.one_of(*choices, f"graphc.tanh({a}) + {b}", f"graphc.where({a} > 0, {b}, {a})"))


def moved(w):
    a, b = _two(w)
    axis = w.axis(a)
    view = w.one_of(
        f"graphc.flip({a}, {axis})",
        f"graphc.roll({a}, 1, {axis})",
        f"{a}.T.reshape({a.shape})",
        f"{a}.reshape({a.shape[::-1]}).T",
        f"graphc.concat([{a}[1:], {b}[:1]])",
        f"graphc.broadcast_to({a}[..., -1:], {a.shape})",
        f"graphc.cumulative_sum({a}, {axis})",
    )
    w.let(w.one_of(view, f"{view} + {b}"))


def normalized(w):
    a, b = _two(w)
    axis = w.one_of(-1, w.axis(a), None)
    w.let(f"{b} - graphc.{w.one_of('sum', 'max', 'mean')}({a}, {axis}, keepdims=True)")


def transformed(w):
    a, b = _two(w)
    if a.ndim > 1 and w.chance(30):
        w.let(f"{w.like((a.shape[-2],) * 2, a.dtype)} @ {a} + {b}")
    else:
        w.let(f"{a} @ {w.like((a.shape[-1],) * 2, a.dtype)}{w.one_of('', f' + {b}')}")


def gated(w):
    a, b = _two(w)
    size = a.shape[-1]
    gates = w.let(f"{a} @ {w.like((size, 2 * size), a.dtype)}")
    halves = w.one_of("graphc.split({}, 2, -1)[{}]", "{0}[..., {1} * {2} : ({1} + 1) * {2}]")
    first, second = (halves.format(gates, number, size) for number in range(2))
    w.let(f"graphc.{w.one_of('relu', 'sigmoid')}({first}) * {b} + {second}")


def indexed(w):
    a, b = _two(w)
    axis = w.one_of(0, w.axis(a))
    if w.chance(30):
        w.let(f"graphc.take({a}, {moves.indices(w, a, axis, a.shape[axis : axis + 1])}, {axis})")
        return
    to, source = (moves.indices(w, a, axis, (3,)) for _ in range(2))
    rows = f"graphc.take({b}, {w.one_of(to, source)}, {axis})"
    w.let(f"graphc.{w.one_of('scatter', 'scatter_add')}({a}, {to}, {rows}, {axis})")


MIXES = {combined: 6, moved: 4, normalized: 3, transformed: 3, gated: 1, indexed: 3}
