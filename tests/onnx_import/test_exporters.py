"""What exporters write, and what users then do with it."""

import numpy as np
import onnx
import pytest

import graphc
from graphc import optim
from tests.helpers import assert_close, normal, to_numpy
from tests.onnx_import.models import assert_agrees, parse, saved

INF = np.inf


@pytest.fixture
def load(tmp_path):
    return lambda *text, **initializers: graphc.load(saved(parse(*text, **initializers), tmp_path))


def slopes(g, x, on):
    gradients = [graphc.grad(graphc.sum(y), [g["x"]])[0] for y in g.outputs.values()]
    return to_numpy(graphc.compile(gradients, on=on)(x=x))


def test_a_guard_on_an_empty_row_passes_no_gradient(load, device):
    text = """(float[2, 2] x) => (float a, float b, float c) {
        zero = Constant<value_float = 0.0>()
        scores = Add(x, mask)
        w = Softmax(scores)
        is_nan = IsNaN(w)
        guarded = Where(is_nan, zero, w)
        a = MatMul(guarded, v)
        is_masked = IsInf(scores)
        masked = Where(is_masked, zero, w)
        b = MatMul(masked, v)
        half = Cast<to = 10>(w)
        is_number = Equal(half, half)
        kept = Where(is_number, w, zero)
        c = MatMul(kept, v)
    }"""
    g = load(text, mask=np.float32([[-INF, -INF], [0, 0]]), v=np.float32([[1], [5]]))
    np.testing.assert_equal(slopes(g, np.zeros((2, 2)), device), [[[0, 0], [-1, 1]]] * 3)


def test_norms_have_a_slope_of_zero_at_zero(load, device):
    text = """(float[2, 2] x) => (float l2, float written, float std, float unit, float mvn) {
        axes = Constant<value_ints = [1]>()
        two = Constant<value_float = 2.0>()
        half = Constant<value_float = 0.5>()
        l2 = ReduceL2(x, axes)
        size = Abs(x)
        powers = Pow(size, two)
        total = ReduceSum(powers, axes)
        written = Pow(total, half)
        mean = ReduceMean(x, axes)
        centred = Sub(x, mean)
        squares = Mul(centred, centred)
        biased = ReduceMean(squares, axes)
        variance = Mul(biased, two)
        std = Sqrt(variance)
        unit = LpNormalization(x)
        mvn = MeanVarianceNormalization<axes = [1]>(x)
    }"""
    l2, written, std, *others = slopes(load(text), [[0, 0], [3, 4]], device)
    assert_close([l2, written], [[[0, 0], [0.6, 0.8]]] * 2)
    assert_close(std, [[0, 0], [-(0.5**0.5), 0.5**0.5]])
    assert np.isfinite(others).all()


def test_impossible_terms_of_a_log_sum_have_no_share(load, device):
    text = """(float[2, 2] x) => (float a, float b) {
        axes = Constant<value_ints = [1]>()
        a = ReduceLogSumExp(x, axes)
        powers = Exp(x)
        b = ReduceLogSum(powers, axes)
    }"""
    assert_close(slopes(load(text), [[-INF, -INF], [-INF, 3]], device), [[[0, 0], [0, 1]]] * 2)


def test_mixed_precision_keeps_positions(load, device):
    text = """(int64[1, 3] ids, float[2, 3] points) => (float a, float b, float c, float d) {
        positions = Cast<to = 1>(ids)
        angles = MatMul(rate, positions)
        a = Cos(angles)
        turns = MatMul(rates, points)
        b = Cos(turns)
        both = Concat<axis = 0>(positions, positions)
        c = MatMul(rates, both)
        d = MatMul(others, points)
    }"""
    one = np.float32([[1, 0]])
    g, ids = load(text, rate=one[:, :1], rates=one, others=one), [[1000, 1001, 1002]]
    program = graphc.compile(list(g.outputs.values()), on=device, precision="bfloat16")
    expected = [np.cos(ids), np.cos(ids), ids, [[1000] * 3]]
    assert_close(to_numpy(program(ids=ids, points=ids * 2)), expected)


def test_size_formulas_stay_short(tmp_path):
    halving = "less{0} = Sub(s{0}, one) part{0} = Div(less{0}, two) s{1} = Add(part{0}, one)"
    text = f"""(float[h, w] x) => (float y) {{
        one = Constant<value_int = 1>()
        two = Constant<value_int = 2>()
        s0 = Shape(x)
        {" ".join(halving.format(n, n + 1) for n in range(3))}
        count = ReduceProd(s3)
        ones = ConstantOfShape(s3)
        y = Reshape(ones, count)
    }}"""
    feeds = [{"x": normal(*shape)} for shape in ((17, 8), (1, 25), (0, 9))]
    g = assert_agrees(saved(parse(text), tmp_path), feeds)
    assert len(str(g["y"].shape)) < 160


def test_an_empty_named_axis(tmp_path, device):
    text = """(float[2, n] x) => (float a, float b, float c, float d, float e) {
        axes = Constant<value_ints = [1]>()
        a = ReduceMax(x, axes)
        b = ReduceMin(x, axes)
        c = ReduceLogSumExp(x, axes)
        d = Softmax(x)
        e = LogSoftmax(x)
    }"""
    assert_agrees(saved(parse(text), tmp_path), [{"x": normal(2, 0)}], device)


@pytest.mark.parametrize("divisor", [3, -3])
def test_integers_divide_toward_zero(divisor, tmp_path, device):
    text = "(int32[9] x) => (int32[9] y) { y = Div(x, d) }"
    x = np.int32([-(2**31), -4, -3, -1, 0, 1, 3, 4, 2**31 - 1])
    assert_agrees(saved(parse(text, d=np.int32(divisor)), tmp_path), [{"x": x}], device)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Resize", 10), ("Upsample", 9)])
def test_old_resizes(op, opset, mode, tmp_path):
    text = f'(float[1, 1, 7, 10] x) => (float[1, 1, ?, ?] y) {{ y = {op}<mode = "{mode}">(x, s) }}'
    shrinking = [(0.6, 0.6), (0.3, 1.7), (0.75, 0.5)] if op == "Resize" else []
    for scales in [(1.5, 2.3), (2, 3), *shrinking]:
        path = saved(parse(text, opset, s=np.float32([1, 1, *scales])), tmp_path)
        assert_agrees(path, [{"x": normal(1, 1, 7, 10)}])


def test_one_error_asks_for_all_that_is_needed(tmp_path):
    text = """(float[?, ?] x, float[2, ?] state, int64 rate, int64[1] axes) => (float y, float z) {
        fast = Constant<value_int = 16>()
        is_fast = Equal(rate, fast)
        y = If(is_fast) <
            then_branch = a () => (float out) {
                row = Squeeze(x)
                out = MatMul(state, row)
            },
            else_branch = b () => (float out) { out = Identity(x) }
        >
        z = ReduceSum(x, axes)
    }"""
    path = saved(parse(text), tmp_path)
    wanted = "constants={'axes': ..., 'rate': ...}, sizes={'batch': ..., 'x_1': ...}"
    with pytest.raises(graphc.Error, match=wanted):
        graphc.load(path)
    g = graphc.load(path, constants={"axes": [0], "rate": 16}, sizes={"batch": 3, "x_1": 4})
    x, state = normal(3, 4), normal(2, 3)
    assert_close(graphc.compile(g["y"], on="cpu")(x=x, state=state), state @ x)


def test_unnamed_axes_match_whatever_they_meet(load):
    g = load("(float[?, 3] x, float[1, ?, 3] state) => (float y) { y = Add(x, state) }")
    program = graphc.compile(g["y"], on="cpu")
    assert program(x=np.ones((2, 3)), state=np.ones((1, 2, 3))).numpy().sum() == 12
    assert g["state"] is g.inputs["state"]
    with pytest.raises(graphc.Error, match="does not broadcast"):
        program(x=np.ones((2, 3)), state=np.ones((1, 4, 3)))
    with pytest.raises(graphc.Error, match=r"always equal, load the model with sizes={'n': 'm'}"):
        load("(float[n] a, float[m] b) => (float y) { y = Add(a, b) }")


def test_functions_may_not_nest_without_end(tmp_path):
    def nested(depth):
        header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
        calls = [f"own.f{n}" for n in range(depth)] + ["Neg"]
        functions = (f"{header} f{n} (x) => (y) {{ y = {calls[n + 1]}(x) }}" for n in range(depth))
        text = f"(float[1] x) => (float y) {{ y = own.f0(x) }} {' '.join(functions)}"
        return graphc.load(saved(parse(text), tmp_path))

    assert graphc.compile(nested(64)["y"], on="cpu")(x=[2]).numpy() == [-2]
    with pytest.raises(graphc.Error, match="nested over 64 deep"):
        nested(2000)


def test_types_that_clash_are_warned_of_once(load):
    text = """(float16[2] x, float[2] mask) => (float16[2] y) {
        masked = Add(x, mask)
        y = Mul(masked, x)
    }"""
    with pytest.warns(UserWarning, match="'x' is float16 and 'mask' is float32.*Cast") as caught:
        assert load(text)["y"].dtype == "float32"
    assert [each.filename for each in caught] == [__file__]


def compile_for(mode, g):
    loss = graphc.sum(g["y"] * g.param(f"head {len(g.dag)}", 1.0))
    updates = optim.SGD(0.1).minimize(loss) if mode == "training" else None
    graphc.compile(loss, updates=updates, on="cpu")


@pytest.mark.parametrize(
    ("node", "mode", "problem"),
    [
        ("y = BatchNormalization(x, s, b, m, v)", "training", "is frozen"),
        ("y, p, q = BatchNormalization<training_mode = 1>(x, s, b, m, v)", "evaluation", "rest of"),
        ('y = Conv(x, w, "onnx::Conv_7")', "training", "has folded"),
        ("y = Conv(x, w)", "training", "has folded"),
        ("h = Mul(x, s) y = Dropout(h, ratio, on)", "evaluation", "is fixed on"),
    ],
)
def test_a_mode_that_the_file_has_fixed_is_warned_of_once(node, mode, problem, tmp_path, recwarn):
    weights = {name: np.ones(2, "float32") for name in ("s", "b", "m", "v", "onnx::Conv_7")}
    weights |= {"w": normal(2, 2, 1), "ratio": np.float32(0.5), "on": True}
    model = parse(f"(float[3, 2, 2] x) => (float y) {{ {node} }}", **weights)
    if node == "y = Conv(x, w)":
        note = {"pkg.onnxscript.rewriter.rule_name": "FuseBatchNormIntoConv"}
        onnx.helper.set_metadata_props(model.graph.node[0], note)
    g = graphc.load(saved(model, tmp_path))
    compile_for("evaluation" if mode == "training" else "training", g)
    g.param("scale", 1.0)
    graphc.compile(g["y"], updates={"scale": 2.0}, on="cpu")  # which trains nothing before it
    assert not recwarn
    for _ in range(2):
        compile_for(mode, g)
    (warning,) = recwarn
    assert problem in str(warning.message)
    assert "export the model" in str(warning.message)


def test_a_group_norm_keeps_an_images_channels_last(load, device):
    text = """(float[2, 4, 6, 6] x) => (float y) {
        h = Conv(x, w)
        groups = Constant<value_ints = [0, 2, -1]>()
        merged = Reshape(h, groups)
        normed = InstanceNormalization(merged, scale, bias)
        shape = Shape(h)
        image = Reshape(normed, shape)
        y = Conv(image, v)
    }"""
    x, w, v, (scale, bias) = (
        normal(2, 4, 6, 6),
        normal(8, 4, 1, 1),
        normal(3, 8, 1, 1),
        normal(2, 2),
    )
    program = graphc.compile(load(text, w=w, v=v, scale=scale, bias=bias)["y"], on=device)
    h = np.einsum("nchw,oc->nohw", x, w[..., 0, 0], dtype="float64").reshape(2, 2, -1)
    h = (h - h.mean(2, keepdims=True)) / np.sqrt(h.var(2, keepdims=True) + 1e-5)
    h = (h * scale[:, None] + bias[:, None]).reshape(2, 8, 6, 6)
    assert_close(program(x=x).numpy(), np.einsum("nchw,oc->nohw", h, v[..., 0, 0]))
    fusions = (body.fusion for kernel in program.plan().kernels for body in kernel.bodies)
    sums = [x for x in fusions if x.group.reduce_shape]
    assert sums and all(
        x.dag[n].op.name != "permute_dims"
        for x in sums
        for n in x.nodes
        if x.dag[n].type.count == h.size
    )
