"""The moves that add layers to a script."""

from graphc.ir.dims import Dim
from graphc.ir.dtypes import as_dtype
from graphc.ops.quantization import Dequantize
from tests.fuzz import moves
from tests.fuzz.writer import Misfit


def _batch(w):
    return (
        Dim.named("batch")
        if w.chance(80 if w.trial.layout == "data" else 20)
        else w.one_of(2, 1, 3)
    )


def _image(w):
    space = [w.one_of(4, 5, 6, 8, 3, 1) for _ in range(w.one_of(2, 2, 2, 1, 1, 3))]
    shape = _batch(w), w.one_of(2, 4, 3, 1, 8, 16, 64), *space
    return w.pick(
        lambda x: x.is_float and x.ndim in (3, 4, 5) and w.count(x.shape),
        shape=shape,
        dtype=w.float_type(),
    )


def _sizes(w, x, *choices):
    return tuple(w.rng.choice(choices) for _ in x.shape[2:])


def _layer(w, call, suffix=""):
    """Its params can be updated and differentiated like any other."""
    graph, name = w.script.graph, w.name("layer")
    y = w.let(f"nn.{call}, name='${name}'){suffix}")
    for key in graph.states:
        if key.startswith(f"{name}.") and graph.variables[key].trainable and not w.depth:
            w.params.append(w.let(f"g.states['${key}']"))
            w.terms.pop()
    return y


def _afterwards(w):
    """Views and maps, which is where an image's order in memory has to be kept track of."""
    for _ in range(w.rng.randint(0, 2)):
        w.one_of(
            moves.transpose,
            moves.reshape,
            moves.reshape,
            moves.binary,
            moves.subscript,
            moves.join,
            moves.reduction,
        )(w)


def convolution(w):
    x = _image(w)
    groups = w.rng.choice([n for n in (1, 1, 2, w.extent(x, 1)) if n and w.extent(x, 1) % n == 0])
    kind = w.one_of("conv", "conv", "conv_transpose")
    options = f"stride={_sizes(w, x, 1, 1, 2, 3)}, padding={_sizes(w, x, 1, 0, 2)}"
    options += f", dilation={_sizes(w, x, 1, 1, 2)}, groups={groups}, bias={w.chance(50)}"
    options += ", init=filled('halves'), bias_init=filled('halves')"
    channels = groups * w.one_of(2, 1, 3, 8) if groups < 64 else groups
    taps = _sizes(w, x, 3, 1, 2, 3, 5)
    _layer(w, f"{kind}{x.ndim - 2}d({x}, {channels}, {taps}, {options}")
    _afterwards(w)


def pool(w):
    x = _image(w)
    options = (
        f"stride={_sizes(w, x, 2, 1, 3)}, padding={_sizes(w, x, 0, 1)}, ceil_mode={w.chance(30)}"
    )
    w.let(f"nn.{w.one_of('max', 'avg')}_pool{x.ndim - 2}d({x}, {_sizes(w, x, 2, 3)}, {options})")
    _afterwards(w)


def resize(w):
    x = _image(w)
    to = w.one_of(f"size={_sizes(w, x, 1, 4, 7)}", f"scale_factor={_sizes(w, x, 2, 1, 1.5)}")
    w.let(f"nn.interpolate({x}, {to}, mode={w.one_of('nearest', 'linear')!r})")
    _afterwards(w)


def norm(w):
    x = _image(w) if w.chance(70) else w.floats(2)
    calls = [f"layer_norm({x}", f"rms_norm({x}", f"group_norm({x}, {w.one_of(1, 2)}"]
    _layer(w, w.rng.choice(calls + [f"batch_norm({x}"] * 2 * (not w.depth)))
    _afterwards(w)


def dense(w):
    x = w.floats(1)
    activation = w.one_of(None, "relu", "tanh")
    _layer(
        w,
        w.one_of(
            *[f"dense({x}, {w.size()}, activation={activation!r}, init=filled('halves')"] * 3,
            f"dropout({x}, 0.5",
        ),
    )


def dequantized(w):
    x, bits = w.floats(1), w.one_of(4, 8)
    if not isinstance(x.shape[-1], int) or not x.shape[-1] or x.dtype == "float64":
        raise Misfit
    op = Dequantize((x.shape[-1], w.one_of(1, 5, 24)), bits, 32, as_dtype(x.dtype))
    codes, scales = op.packed_types
    words = w.leaf(codes.shape, "int32", range(-(2**31), 2**31))
    options = f"{op.shape}, {bits}, 32, {x.dtype!r}"
    w.let(f"{x} @ dequantize({words}, {w.like(scales.shape, scales.dtype.name)} / 64, {options})")


def attention(w):
    batch, dtype = _batch(w), w.one_of("float32", "float16", "bfloat16", w.float_type())
    heads, size = w.one_of(1, 2), w.one_of(8, 16, 4, 3, 24)
    queries, keys = (w.one_of(5, 8, 17, 1, 33, 70) for _ in range(2))

    def operand(heads, time, size):
        if w.chance(40):
            return w.let(f"graphc.swapaxes({w.like((batch, time, heads, size), dtype)}, 1, 2)")
        return w.like((batch, heads, time, size), dtype)

    q, k = operand(heads * w.one_of(1, 1, 2), queries, size), operand(heads, keys, size)
    v = w.one_of(lambda: operand(heads, keys, w.one_of(size, size, 8)), lambda: k)()
    options = f"is_causal={w.chance(40)}"
    if w.chance(35):
        shape = w.one_of((queries, keys), (batch, 1, 1, keys), (*q.shape[:3], keys))
        options += f", attn_mask={w.leaf(shape, w.one_of('bool', dtype))}"
    if w.chance(25):
        options += f", lengths={w.leaf((batch,), 'int32', range(keys + 1))}"
    w.let(f"nn.attention({q}, {k}, {v}, {options})")


def written_out(w):
    """Attention, GELU or a norm from plain ops, spelled as users and exporters do."""
    dtype, size = w.float_type(), w.one_of(8, 16, 4, 3)
    batch, queries, keys = _batch(w), w.one_of(5, 8, 17), w.one_of(5, 8, 33)
    # docs/numerics.md says what becomes of extreme values, and of NaN under dropout.
    drops = w.chance(25) and not w.depth
    shapes = [(batch, 2, time, size) for time in (queries, keys)]
    scales_first = w.chance(33)
    is_tame = drops or scales_first
    q, k = (w.leaf(shape, dtype, "normal") if is_tame else w.like(shape, dtype) for shape in shapes)
    v = w.leaf(k.shape, dtype, "normal")
    shape = w.one_of((queries, keys), (batch, 1, 1, keys), (1, 2, queries, keys))
    scores = w.one_of(f"{q} @ {k}.mT / 4", f"{q} @ {k}.mT")
    scores = f"({q} * 0.5) @ ({k}.mT * 0.5)" if scales_first else scores
    hidden = w.one_of("-float('inf')", -1e4)
    scores = w.one_of(
        lambda: scores,
        lambda: f"{scores} + {w.leaf(shape, dtype, w.one_of('masks', 'halves'))}",
        lambda: f"graphc.where({w.leaf(shape, 'bool')}, {scores}, {hidden})",
    )()
    weights = f"graphc.softmax({scores})"
    guarded = f"(lambda p: graphc.where(graphc.isnan(p), 0, p))({weights})"
    if drops:
        w.let(f"nn.dropout({guarded}, 0.5, name='${w.name('layer')}') @ {v}")
        return
    centred = f"({q} - {q}.mean(-1, keepdims=True))"
    w.let(
        w.one_of(
            *[f"{weights} @ {v}", f"{guarded} @ {v}"] * 2,
            f"{q} * 0.5 * (1 + graphc.erf({q} / 2**0.5))",
            f"0.5 * {q} * (1 + graphc.tanh(0.7978845608028654 * ({q} + 0.044715 * {q} ** 3)))",
            f"{centred} / graphc.sqrt(({centred} ** 2).mean(-1, keepdims=True) + 1e-5)",
            f"{q} * graphc.rsqrt(({q} * {q}).mean(-1, keepdims=True) + 1e-6)",
        )
    )


def independent_rows(w):
    """A state-space scan, whose gradient sums across the rows."""
    if w.depth:
        raise Misfit
    dtype, steps, rows, states = w.float_type(), w.one_of(3, 1, 6), w.one_of(70, 5), w.one_of(8, 3)
    batch = _batch(w)
    u, b = (w.like((steps, batch, size), dtype) for size in (rows, states))
    decay = w.leaf((rows, states), dtype, "halves")
    new = f"{decay} * h + x[0][..., None] * x[1][:, None]"
    step = f"lambda h, x: (lambda h: (h, (h * x[1][:, None]).sum(-1)))({new})"
    start = w.like((batch, rows, states), dtype)
    y = w.let(f"graphc.scan({step}, {start}, ({u}, {b}), reverse={w.chance(30)})[1]")
    w.say(f"output(graphc.grad(graphc.sum({y}), [{w.one_of(u, b, b, decay, start)}])[0])")


def attention_at_extremes(w):
    """Finite masks that hide whole rows, or scores in the millions; and the gradients."""
    dtype, size = w.one_of("float32", "float32", "bfloat16", "float16"), w.one_of(4, 16)
    batch, queries, keys = _batch(w), w.one_of(5, 8, 17), w.one_of(5, 8, 33, 70)
    q, k, v = (w.leaf((batch, 2, time, size), dtype, "halves") for time in (queries, keys, keys))
    options = f"is_causal={w.chance(30)}"
    if is_masked := w.chance(70):
        shape = w.one_of((queries, keys), (batch, 1, 1, keys))
        options += f", attn_mask={w.leaf(shape, w.one_of('float32', dtype), 'masks')}"
    if not is_masked or w.chance(20):
        options += f", scale={2.0 ** w.one_of(6, 12, 24)}"
    y = w.let(f"nn.attention({q}, {k}, {v}, {options})")
    loss = w.let(f"graphc.sum({y} * {w.leaf(y.shape, dtype, 'halves')})")
    w.say(f"output({y})", f"output(graphc.grad({loss}, [{w.one_of(q, k, v, v)}])[0])")


def embedding(w):
    rows, kind = w.one_of(5, 2, 17, 1, 40), w.one_of("embedding", "embedding", "embedding_bag")
    ids = w.leaf(w.shape(w.one_of(1, 2)), w.one_of("int32", "int64"), range(rows))
    options = (
        f"padding_idx={w.one_of(None, None, 0)}, dtype={w.float_type()!r}, init=filled('halves')"
    )
    options += f", sharded={w.trial.layout in ('hints', 'data') and w.chance(50)}"
    _layer(w, f"{kind}({ids}, {rows}, {w.one_of(4, 1, 3, 8, 33)}, {options}")


def recurrent(w):
    x = w.like((_batch(w), w.one_of(3, 1, 2), w.one_of(4, 3, 8)), "float32")
    options = f"bidirectional={w.chance(20)}"
    if w.chance(30):
        options += f", lengths={w.leaf(x.shape[:1], 'int32', range(x.shape[1] + 1))}"
    _layer(w, f"{w.one_of('rnn', 'gru', 'lstm')}({x}, {w.one_of(4, 3, 8)}, {options}", "[0]")


def classification(w):
    x = w.floats(1)
    if classes := w.extent(x, -1):
        labels = w.leaf(x.shape[:-1], "int32", range(classes))
        w.let(f"nn.cross_entropy({x}, {labels}, reduction={w.one_of('mean', 'none')!r})")


LAYER_MOVES = {
    convolution: 6,
    pool: 3,
    resize: 1,
    norm: 4,
    dense: 3,
    dequantized: 2,
    attention: 3,
    written_out: 3,
    independent_rows: 1,
    embedding: 4,
    classification: 1,
    recurrent: 1,
}
