"""Moves that go where slopes are infinite, or expressions deep. Each leaves a gradient."""

from tests.fuzz import moves


def _differentiate(w, y, x):
    weights = w.leaf(y.shape, y.dtype, "halves")
    w.say(f"output({y})")
    w.let(f"graphc.grad(graphc.sum({y} * {weights}), [{x}])[0]")


def _rows(w, filling):
    return w.leaf((*w.shape(w.one_of(1, 1, 2)), w.one_of(2, 3, 4, 40)), w.float_type(), filling)


def sums_both_ways(w):
    shape = (*w.shape(w.one_of(0, 0, 1)), w.one_of(8, 16, 24), w.one_of(2, 8, 16, 33, 260))
    x = w.leaf(shape, w.float_type(), "normal")
    y = w.let(f"{x} - graphc.{w.one_of('mean', 'max')}({x}, -1, keepdims=True)")
    for term in w.rng.sample([x, y, f"{x} * {y}", f"-{y}"], w.one_of(1, 2, 4)):
        w.say(f"output(graphc.sum({term}, -2))")


def norm_at_zero(w):
    x = _rows(w, "flat")
    norm = w.one_of(
        f"graphc.std({x}, -1, correction={w.one_of(0, 1)})",
        f"graphc.sqrt(graphc.sum({x} * {x}, -1))",
        f"graphc.sqrt(graphc.mean(graphc.square({x}), -1, keepdims=True))",
        f"graphc.hypot({x}[..., 0], {x}[..., 1])",
    )
    _differentiate(w, w.let(norm), x)


def log_sum(w):
    x = _rows(w, "impossible")
    inner = w.one_of(f"graphc.logsumexp({x}, -1)", f"graphc.logaddexp({x}[..., 0], {x}[..., 1])")
    _differentiate(w, w.let(f"graphc.logaddexp({inner}, {w.one_of(3, 0.5)})"), x)


def _steep(w, x):
    """Finite where x is 0 or more, with an infinite slope at 0."""
    return w.one_of(f"graphc.sqrt({x})", f"graphc.acosh({x} + 1)", f"graphc.sqrt({x}) * {x}")


def left_out(w):
    """Only the first column has zeros."""
    x = _rows(w, "positive")
    y = w.let(_steep(w, w.let(f"{x} * graphc.minimum(g.arange({x.shape[-1]}), 1)")))
    if w.chance(30):
        y = w.let(f"graphc.tanh({y})")
    kept = w.one_of(
        "{}[..., 1:]", "{}[..., -1]", "graphc.take({}, [1, 1], -1)", "{}.T.at[0].set(2)"
    )
    _differentiate(w, w.let(kept.format(y)), x)


def unused_carry(w):
    """The second carry is read by nothing, or by the third, a step later."""
    x, step = _rows(w, "zeros"), w.name("step")
    first = w.one_of("3 * a", "a * a", "a + 1", "graphc.relu(a - 1)")
    carries = f"({first}, {_steep(w, 'a')}, {w.one_of('c * a', 'c + b', 'b')})"
    w.say(
        f"def {step}(carries, _):",
        "    a, b, c = carries",
        f"    return {carries}, {w.one_of('a', 'b', 'c')}",
    )
    start = w.one_of(x, f"{x} + 1")
    scan = f"graphc.scan({step}, ({start}, {x}, {x}), length={w.one_of(1, 2, 2, 3)})"
    _differentiate(w, w.let(scan + w.one_of("[0][0]", "[0][0]", "[0][1]", "[0][2]", "[1]")), x)


def deep_chain(w):
    x = w.leaf(w.shape(w.one_of(1, 2)), "float32", "halves")
    link, count = w.one_of(
        (f"h * ({x} / 4) + 0.5", 170),
        ("graphc.tanh(h)", 340),
        (f"graphc.maximum(h / 2, {x})", 200),
        ("graphc.flip(h, 0)", 340),
    )
    is_differentiated = w.chance(25)
    y = w.let(f"chain(lambda h: {link}, {x}, {count // (1 + is_differentiated)})")
    if is_differentiated:
        _differentiate(w, y, x)


EDGES = {
    norm_at_zero: 4,
    sums_both_ways: 3,
    log_sum: 4,
    left_out: 4,
    unused_carry: 4,
    deep_chain: 1,
    moves.binary: 6,
    moves.reduction: 2,
}
