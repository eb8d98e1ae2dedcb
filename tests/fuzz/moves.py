"""The moves that add array operations to a script."""

from graphc.ir import dtypes
from graphc.ir.types import with_axis
from tests.fuzz.writer import Misfit

_EXACT_UNARY = "abs negative relu square sign floor round positive".split()
_SMOOTH_UNARY = "tanh sigmoid sin exp gelu silu softplus leaky_relu elu".split()
_OTHER_UNARY = """acos acosh asin asinh atan atanh bitwise_invert ceil cos cosh erf expm1 isfinite
    isinf isnan log log10 log1p log2 logical_not reciprocal rsqrt signbit sinh sqrt tan trunc
    stop_gradient zeros_like ones_like here lgamma""".split()
_COMMON_BINARY = "add add subtract multiply multiply maximum minimum divide".split()
_OTHER_BINARY = """atan2 copysign equal floor_divide greater greater_equal hypot less less_equal
    logaddexp logical_and logical_or logical_xor nextafter not_equal pow remainder""".split()
_BITWISE = [f"bitwise_{each}" for each in ("and", "or", "xor", "left_shift", "right_shift")]
_NUMBERS = "2 1 0 -1 3 0.5 0.0 -0.0 0.1 1.0 4.0 -2.5 inf -inf nan".split()


def unary(w):
    names = w.one_of(_EXACT_UNARY, _SMOOTH_UNARY, _OTHER_UNARY)
    w.let(f"graphc.{w.rng.choice(names)}({w.pick()})")


def binary(w):
    x = w.pick()
    operands = [x, w.rng.choice(_NUMBERS) if w.chance(25) else _partner(w, x)]
    name = w.rng.choice(_OTHER_BINARY if w.chance(25) else _COMMON_BINARY)
    name = w.rng.choice(_BITWISE) if not x.is_float and w.chance(25) else name
    w.let("graphc.{}({}, {})".format(name, *operands[:: w.one_of(1, -1)]))


def _partner(w, x):
    """Something that broadcasts against x."""
    dtype = w.any_type() if w.chance(15) else x.dtype
    if w.chance(50):
        return w.like(x.shape, dtype)
    if w.chance(15):
        return w.leaf((w.one_of(2, 3), *(w.one_of(size, 1) for size in x.shape)), dtype)
    return w.like([w.one_of(size, 1) for size in x.shape[w.rng.randint(0, x.ndim) :]], dtype)


def choice(w):
    x = w.pick()
    condition = w.one_of("{} > 0", "{} <= 1", "{} != 0").format(_partner(w, x))
    other = w.rng.choice(_NUMBERS) if w.chance(40) else _partner(w, x)
    w.let(
        w.one_of(
            f"graphc.where({condition}, {x}, {other})",
            f"graphc.where({condition}, {other}, {x})",
            f"graphc.clip({x}, -1, {other})",
        )
    )


def cast(w):
    w.let(
        f"{w.pick()}.astype({w.rng.choice(dtypes.ALL).name if w.chance(60) else w.float_type()!r})"
    )


def creation(w):
    x = w.array()
    size, dtype = x.shape[-1], x.dtype
    made = w.one_of(
        f"g.arange({size}, dtype={dtype!r})",
        f"g.arange({size}) % 3",
        f"g.full({x.shape}, {w.rng.choice(_NUMBERS)}, {dtype!r})",
        f"g.linspace(-1, 2, {size}, dtype={w.float_type()!r})",
        f"graphc.random.randint(g, {x.shape}, -2, 5, name='${w.name('r')}')",
        f"g.eye({x.shape[-2:][0]}, {size}, {w.one_of(0, 1, -1)}, {dtype!r})",
        f"graphc.random.uniform(g, {x.shape}, dtype={w.float_type()!r}, name='${w.name('r')}')",
        f"graphc.random.normal(g, {x.shape[-1:]}, name='${w.name('r')}')",
    )
    w.let(f"{x} {w.one_of('+', '*')} {w.let(made)}")


def reshape(w):
    x = w.array()
    axis = w.axis(x)
    factors = [n for n in (2, 3, 4, 8) if isinstance(x.shape[axis], int) and x.shape[axis] % n == 0]
    if factors and w.chance(50):
        factor = w.rng.choice(factors)
        shape = with_axis(x.shape, axis, *[factor, x.shape[axis] // factor][:: w.one_of(1, -1)])
    elif axis and w.chance(75):
        shape = (*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :])
    else:
        shape = w.one_of(x.shape[::-1], with_axis(x.shape, axis, 1, x.shape[axis]), (x.value.size,))
    w.let(f"{x}.reshape({shape})")


def transpose(w):
    x = w.pick(lambda x: x.ndim > 1, shape=w.shape(3))
    w.let(f"graphc.permute_dims({x}, {w.rng.sample(range(x.ndim), x.ndim)})")


def _slice(w, extent):
    if w.chance(15) and extent:
        return str(w.rng.randrange(-extent, extent))
    start = w.one_of("", "", 1, 2, extent // 2, -(extent // 3) - 1)
    stop = w.one_of("", "", -1, extent // 2 + 1, extent + 2)
    return (
        f"{stop}:{start}:{w.one_of(-1, -2)}"
        if w.chance(20)
        else f"{start}:{stop}:{w.one_of('', '', 2, 3)}"
    )


def _subscript(w, x):
    return ", ".join(
        _slice(w, w.extent(x, n)) if w.chance(60) else ":" for n in range(w.axis(x) + 1)
    )


def subscript(w):
    x = w.array()
    w.let(f"{x}[{_subscript(w, x)}]")


def overlay(w):
    x = w.array()
    part = w.let(f"{x}[{(key := _subscript(w, x))}]")
    new = w.one_of(lambda: w.like(part.shape, x.dtype), lambda: f"{part} * {part}", lambda: 1)()
    return w.let(f"{x}.at[{key}].{w.one_of('set', 'add')}({new})")


def rearrange(w):
    x = w.array()
    axis, count = w.axis(x), w.rng.randint(1, 3)
    widths = with_axis([(0, 0)] * x.ndim, axis, (w.rng.randint(0, 3), count))
    spread = with_axis(x.shape, axis, count + 1, x.shape[axis])
    call = w.one_of(
        f"flip({x}, {axis})",
        f"roll({x}, {w.one_of(1, -2, 5)}, {axis})",
        f"pad({x}, {widths}, {w.one_of('constant', 'edge', 'reflect', 'wrap')!r})",
        f"pad({x}, {count}, constant_values={w.one_of(0, 1)})",
        f"repeat({x}, {count}, {axis})",
        f"tile({x}, {with_axis([1] * x.ndim, axis, count)})",
        f"broadcast_to(graphc.expand_dims({x}, {axis}), {spread})",
        f"{w.one_of('tril', 'triu')}({x}, {count - 2})",
    )
    w.let(f"graphc.{call}")


def join(w):
    x = w.array()
    axis, name = w.axis(x), w.one_of("concat", "concat", "stack")
    parts = [x]
    for _ in range(w.one_of(1, 1, 2)):
        size = x.shape[axis] if name == "stack" or w.chance(40) else w.size()
        parts.append(w.like(with_axis(x.shape, axis, size), x.dtype))
    w.let(f"graphc.{name}({(parts * w.one_of(1, 1, 1, 5))[:: w.one_of(1, -1)]}, {axis})")


def reduction(w):
    x = w.array()
    name = w.rng.choice(
        "sum sum sum max min mean mean var std prod any all logsumexp argmax argmin".split()
    )
    axes = w.axis(x)
    if w.chance(35):
        axes = None if name.startswith("arg") else tuple(w.rng.sample(range(x.ndim), w.axis(x) + 1))
    keeps = w.chance(50)
    y = w.let(f"graphc.{name}({x}, {axes}, keepdims={keeps})")
    if keeps and w.chance(70):
        w.let(f"{x} {w.one_of('-', '*', '+')} {y}")


def along_axis(w):
    x = w.array()
    w.let(f"graphc.{w.one_of('cumulative_sum', 'softmax', 'log_softmax')}({x}, {w.axis(x)})")


def product(w):
    x = w.array()
    batch = w.one_of((), x.shape[:-2], tuple(w.one_of(size, 1) for size in x.shape[:-2]))
    is_left = x.ndim == 1 or w.chance(70)
    shape = (*batch, x.shape[-1], w.size()) if is_left else (*batch, w.size(), x.shape[-2])
    other = w.like(x.shape[-1:] if is_left and w.chance(12) else shape, x.dtype)
    if w.chance(10) and x.ndim > 1:
        w.let(w.one_of(f"{x} @ {x}.mT", f"{x}.mT @ {x}"))
    else:
        w.let(f"{x} @ {other}" if is_left else f"{other} @ {x}")


def contraction(w):
    x = w.array()
    axis, labels = w.axis(x), "abcdefghijklmnop"[: x.ndim]
    matrix = w.like((w.size(), x.shape[axis]), x.dtype)
    output = "".join(w.rng.sample(labels + "z", w.rng.randint(0, x.ndim)))
    call = w.one_of(
        f"einsum('{labels},z{labels[axis]}->{output}', {x}, {matrix})",
        f"einsum('...{labels[axis:]},z{labels[axis]},zy', {x}, {matrix}, {matrix})",
        f"tensordot({x}, {matrix}, ({axis}, 1))",
        f"vecdot({x}, {x}, axis={axis})",
        f"outer({matrix}[:2], {matrix}[:, :2])",
    )
    w.let(f"graphc.{call}")


def composition(w):
    x = w.array()
    axis = w.axis(x)
    table = f"g.arange({x.shape[axis]}) - 2"
    call = w.one_of(
        f"cumulative_prod({x}, {axis})",
        f"diff({x}, {w.one_of(1, 2)}, {axis})",
        f"count_nonzero({x}, {axis})",
        f"vector_norm({x}, {axis}, ord={w.one_of(2, 2, 1, 3, 'inf')})",
        f"searchsorted({table}, {x}, side={w.one_of('left', 'right')!r})",
        f"meshgrid({table}, g.arange(3))[0]",
        f"broadcast_arrays({x}, g.zeros({(2, *[1] * x.ndim)}))[0]",
        f"random.categorical({x}, name='${w.name('r')}')",
    )
    w.let(f"graphc.{call}")


def ordering(w):
    x = w.array()
    axis, flag = w.axis(x), w.chance(50)
    k = w.one_of(1, 2, 9, 50, f"{x}.shape[{axis}]")
    call = w.one_of(
        f"sort({x}, {axis}, descending={flag})",
        f"argsort({x}, {axis}, descending={flag})",
        f"top_k({x}, {k}, {axis}, largest={flag})[{w.one_of(0, 0, 1)}]",
    )
    w.let(f"graphc.{call}")


def indices(w, x, axis, shape=None):
    """In range for an axis of x: given, or computed from another value."""
    if not (extent := w.extent(x, axis)):
        raise Misfit
    if shape is None and w.chance(20):
        source = w.pick(lambda x: x.ndim < 3 and w.count(x.shape) < 100, shape=(3,))
        return w.let(f"{source}.astype('int32') % {extent}")
    shape = w.shape(w.one_of(1, 1, 1, 0, 2)) if shape is None else shape
    dtype = w.one_of("int32", "int64", *["int8", "int16"] * (extent < 128))
    return w.leaf(
        shape, dtype, range(w.one_of(0, -extent), w.one_of(extent, extent, min(extent, 2)))
    )


def gather(w):
    x = w.array()
    axis = w.axis(x)
    if w.chance(25):
        at = indices(w, x, axis, with_axis(x.shape, axis, w.one_of(1, 3)))
        w.let(f"graphc.take_along_axis({x}, {at}, {axis})")
    elif x.ndim > 1 and w.chance(20):
        rows = indices(w, x, 0)
        w.let(f"{x}[{rows}, ..., {indices(w, x, x.ndim - 1, rows.shape)}]")
    else:
        w.let(f"graphc.take({x}, {indices(w, x, axis)}, {axis})")


def cache_update(w):
    """A param's update by a key that parts its index arrays, or cuts beside them."""
    shape = w.one_of(2, 3), w.one_of(2, 4), w.one_of(5, 8), w.one_of(1, 4)
    x = w.leaf(shape, w.float_type(), kind="param")
    rows, places = (indices(w, x, axis, (3,)) for axis in (0, 2))
    key = w.one_of(
        f"{rows}, :, {places}", f"{rows}, 1:, {places}, :1", f"1, :, {places}", ":, :, 2"
    )
    new = w.like(w.let(f"{x}[{key}]").shape, x.dtype)
    return w.let(f"{x}.at[{key}].{w.one_of('set', 'set', 'add', 'max')}({new})")


def scatter(w, x=None):
    x = x or w.array()
    axis = w.axis(x) if w.chance(40) else 0
    at = indices(w, x, axis)
    shape = with_axis(x.shape, axis, *at.shape)
    if w.chance(30):
        source = w.one_of(at, indices(w, x, axis, at.shape))
        new = w.let(f"graphc.take({x}, {source}, {axis}) * {w.like(shape[-1:], x.dtype)}")
    else:
        new = w.like(w.one_of(shape, shape, shape, ()), x.dtype)
    if w.chance(25):
        method = w.one_of("max", "min", "multiply")
        return w.let(f"{x}.at[{':, ' * axis}{at}].{method}({new})")
    return w.let(f"graphc.{w.one_of('scatter', 'scatter_add')}({x}, {at}, {new}, {axis})")


def hint(w):
    if w.trial.layout not in ("hints", "data"):
        raise Misfit
    x = w.array()
    w.let(f"replicate({x})" if w.chance(20) else f"shard({x}, {w.axis(x)})")


VIEWS = {reshape: 4, transpose: 4, subscript: 4, rearrange: 3, join: 2, overlay: 1, cache_update: 1}
MAPS = {binary: 10, unary: 6, choice: 2, cast: 2, creation: 1}
ARRAY_MOVES = (
    MAPS | VIEWS | {reduction: 7, along_axis: 2, product: 5, gather: 3, scatter: 3, hint: 2}
) | {contraction: 2, composition: 3, ordering: 3}
