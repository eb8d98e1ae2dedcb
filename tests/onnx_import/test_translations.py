"""What the standard's tests leave out, against ONNX Runtime."""

import numpy as np
import pytest

import graphc
from graphc import onnx_backend
from tests.helpers import integers, normal
from tests.onnx_import.models import assert_agrees, parse, saved


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, "clip = 0.8"),
        ("LSTM", 4, "input_forget = 1"),
        ("GRU", 3, "linear_before_reset = 0"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("RNN", 1, 'activations = ["LeakyRelu", "Elu"], activation_alpha = [0.3, 0.6]'),
    ],
)
def test_recurrent_layers_both_ways_with_lengths(op, gates, attributes, tmp_path):
    more = ", first, peep" if op == "LSTM" else ""
    text = f"""(float[T, 3, 4] x, int32[3] lengths) => (y, h) {{
        y, h = {op} <hidden_size = 5, direction = "bidirectional", {attributes}>
            (x, w, r, b, lengths, first{more})
    }}"""
    shapes = {
        "w": (5 * gates, 4),
        "r": (5 * gates, 5),
        "b": (10 * gates,),
        "first": (3, 5),
        "peep": (15,),
    }
    model = parse(text, **{name: normal(2, *shape) / 2 for name, shape in shapes.items()})
    assert_agrees(saved(model, tmp_path), [{"x": normal(6, 3, 4), "lengths": np.int32([6, 1, 4])}])


@pytest.mark.parametrize(
    "equation", ["ij,jk,kl", "...j,jk,...l->l...k", "ii,ij,jk->k", "ab,cd,de->", "ij,ij,ij->ji"]
)
def test_einsum(equation):
    text = f"""(float[] a, float[] b, float[] c) => (y) {{
        y = Einsum <equation = "{equation}"> (a, b, c)
    }}"""
    operands = [normal(3, 3, seed=seed) for seed in range(3)]
    (result,) = onnx_backend.run_model(parse(text), operands)
    np.testing.assert_allclose(result, np.einsum(equation, *operands), 1e-5, 1e-6)


def test_softmax_before_opset_13_spans_the_later_axes(tmp_path):
    model = parse("(float[2, 3, 4] x) => (y, z) { y = Softmax(x) z = LogSoftmax(x) }", 11)
    assert_agrees(saved(model, tmp_path), [{"x": normal(2, 3, 4)}])


def test_the_gradient_of_log_softmax_with_ties(tmp_path):
    g = graphc.load(saved(parse("(float[4] x) => (y) { y = LogSoftmax(x) }"), tmp_path))
    slopes = [graphc.grad(y[0], [g["x"]])[0] for y in (g["y"], graphc.log_softmax(g["x"]))]
    ours, usual = graphc.compile(slopes, on="cpu")(x=[2, 0, 2, 1])
    np.testing.assert_allclose(ours, usual, 1e-6)


def test_integers_divide_toward_zero(tmp_path, device):
    model = parse("(int32[N] a, int32[N] b) => (q, r) { q = Div(a, b) r = Mod <fmod = 1> (a, b) }")
    feed = {"a": np.int32([7, -7, 7, -7, 0, -(2**31)]), "b": np.int32([2, 2, -2, -2, -3, 3])}
    assert_agrees(saved(model, tmp_path), [feed], device)


def test_elements_are_gathered_and_scattered_by_smaller_indices(tmp_path):
    text = """(float[4, 5] x, int64[2, 3] i) => (y, z) {
        y = GatherElements <axis = 1> (x, i) z = ScatterElements <reduction = "add"> (x, i, y)
    }"""
    assert_agrees(
        saved(parse(text), tmp_path),
        [{"x": normal(4, 5), "i": integers(-4, 4, 2, 3, dtype="int64")}],
    )


def test_a_scale_is_multiplied_in_float32(tmp_path):
    model = parse('(float[1, 10] x) => (y) { y = Resize(x, "", s) }', s=np.float32([1, 0.7]))
    assert assert_agrees(saved(model, tmp_path), [{"x": normal(1, 10)}])["y"].shape == (1, 7)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric", "align_corners"])
def test_nearest_neighbours_at_ties(mode, rounding, tmp_path):
    text = f"""(float[A] x, float[B] like) => (y) {{
        s = Shape(like)
        y = Resize <coordinate_transformation_mode = "{mode}", nearest_mode = "{rounding}">
            (x, "", "", s)
    }}"""
    pairs = [(2, 3), (3, 2), (10, 7), (14, 6), (6, 22), (4, 1)]
    feeds = [{"x": normal(old), "like": normal(new)} for old, new in pairs]
    assert_agrees(saved(parse(text), tmp_path), feeds)


def test_a_models_own_functions_with_references_and_defaults(tmp_path):
    text = """(float[N] x) => (y) { a = own.Twice <slope = 0.5> (x) y = own.Twice(a) }
    <domain: "own", opset_import: ["": 18, "own": 1]>
    Twice <slope: float = 0.25> (x) => (y) { a = own.Leak <by: float = @slope> (x) y = Add(a, a) }
    <domain: "own", opset_import: ["": 18]>
    Leak <by> (x) => (y) { y = LeakyRelu <alpha: float = @by> (x) }"""
    g = graphc.load(saved(parse(text), tmp_path))
    assert graphc.compile(g["y"], on="cpu")(x=[-8, 1]).numpy().tolist() == [-4, 4]


def test_a_function_that_calls_itself_is_refused():
    text = """(float[1] x) => (y) { y = own.Again(x) }
    <domain: "own", opset_import: ["own": 1]> Again (x) => (y) { y = own.Again(x) }"""
    with pytest.raises(graphc.Error, match=r"own\.Again calls itself"):
        onnx_backend.prepare(parse(text))


def test_a_choice_by_data_needs_branches_of_one_shape(tmp_path):
    def choice(otherwise):
        text = f"""(float[3] x, bool c) => (y) {{ y = If(c) <
            then_branch = a () => (z) {{ z = Neg(x) }},
            else_branch = b () => (z) {{ z = {otherwise}(x) }}
        > }}"""
        return saved(parse(text), tmp_path)

    feeds = [{"x": np.float32([1, 2, 3]), "c": np.array(c)} for c in (True, False)]
    assert_agrees(choice("Exp"), feeds)
    with pytest.raises(graphc.Error, match="the content of 'c'"):
        graphc.load(choice("ReduceSum"))
    assert onnx_backend.run_model(choice("ReduceSum"), feeds[1])[0].tolist() == [6]


def test_a_loop_that_ends_by_data_is_unrolled_for_that_data():
    text = """(float x, bool go) => (y, seen) {
        y, seen = Loop("", go, x) <body = b (i, c, old) => (more, new, kept) {
            new = Add(old, old) more = Less(new, limit) kept = Identity(old)
        }>
    }"""
    prepared = onnx_backend.prepare(parse(text, limit=np.float32(10)))
    assert [each.tolist() for each in prepared.run([2, True])] == [16, [2, 4, 8]]
    assert [each.tolist() for each in prepared.run([2, False])] == [2, []]
    with pytest.raises(graphc.Error, match="over 1024 steps"):
        prepared.run([0, True])


def test_a_scan_backwards_along_another_axis(tmp_path):
    text = """(float[2] first, float[2, T] x) => (last, y) {
        last, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_output_axes = [-1], scan_input_directions = [1],
            body = b (float[2] old, float[2] each) => (float[2] new, float[2] seen) {
                new = Sub(each, old) seen = Identity(new)
            }>
    }"""
    assert_agrees(saved(parse(text), tmp_path), [{"first": normal(2), "x": normal(2, 5)}])


def test_sequences_inside_a_model(tmp_path):
    text = """(float[N, 5] x) => (y, count) {
        parts = SplitToSequence <axis = 1> (x, two)
        last = SequenceAt(parts, back) rest = SequenceErase(parts)
        turned = SequenceInsert(rest, last, back)
        y = ConcatFromSequence <axis = 1> (turned) count = SequenceLength(turned)
    }"""
    model = parse(text, two=np.int64(2), back=np.int64(-1))
    assert_agrees(saved(model, tmp_path), [{"x": normal(3, 5)}])


@pytest.mark.parametrize(
    ("node", "mean", "std"),
    [
        ("RandomNormal <shape = [20000], mean = 1.0, scale = 2.0> ()", 1, 2),
        ("RandomNormalLike <scale = 3.0> (x)", 0, 3),
        ("RandomUniform <shape = [20000], low = 1.0, high = 3.0> ()", 2, 3**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Dropout(x, ratio, on)", 0.2, 0.1),
    ],
)
def test_random_numbers_have_the_right_moments(node, mean, std):
    model = parse(f"(float[20000] x) => (y) {{ y = {node} }}", ratio=np.float32(0.2), on=True)
    (y,) = onnx_backend.run_model(model, [np.full(20000, 0.2)])
    assert (y.mean(), y.std()) == pytest.approx((mean, std), abs=0.03 * std)
