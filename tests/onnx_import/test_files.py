"""Reading a file: its weights, its external data, and all that may be wrong with it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphc
from graphc import nn, onnx_backend, optim
from tests.helpers import assert_close, normal, run_python
from tests.onnx_import.models import assert_agrees, parse, saved

X = {"x": normal(5, 4)}


def dense(opset=18):
    text = "(float[batch, 4] x) => (float[batch, 3] y) { h = Gemm(x, w, b) y = Tanh(h) }"
    return parse(text, opset, w=normal(4, 3), b=normal(3))


def with_external_data(folder, **entries):
    folder.mkdir(exist_ok=True)
    path = saved(dense(), folder, save_as_external_data=True, location="weights", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def test_weights_become_params_and_literals_do_not(tmp_path):
    text = """(float[1, 2, 2, 2] x) => (y) {
        normed = BatchNormalization(x, gain, shift, mean, variance)
        squared = Pow(normed, two)
        scales = Concat <axis = 0> (ones, twos)
        y = Resize(squared, empty, scales)
    }"""
    weights = dict.fromkeys(["gain", "shift", "mean", "variance"], np.float32([1, 2]))
    literals = {"two": 2, "ones": [1, 1], "twos": [2, 2], "empty": []}
    model = parse(text, **weights, **{name: np.float32(x) for name, x in literals.items()})
    g = assert_agrees(saved(model, tmp_path), [{"x": normal(1, 2, 2, 2)}])
    assert list(g.params) == list(weights)
    assert set(optim.SGD(0.1).minimize(g["y"].sum())) == {g["gain"], g["shift"]}


@pytest.mark.parametrize("options", [{"on": "cpu/2"}, {"on": "cpu/3", "parallel": "data"}], ids=str)
def test_it_is_fine_tuned_placed_and_sharded_like_any_graph(tmp_path, options):
    def trained(**options):
        g = graphc.load(saved(dense(), tmp_path))
        loss = nn.mse_loss(g["y"], g.input("target", ("batch", 3)))
        step = graphc.compile(loss, updates=optim.Adam(0.1).minimize(loss), **options)
        losses = [float(step(X, target=np.zeros((5, 3)))) for _ in range(30)]
        assert losses[-1] < losses[0] / 2
        return g.params["w"]

    assert_close(trained(**options), trained(on="cpu"), 1e-4)


def test_sizes_are_named_renamed_and_fixed(tmp_path):
    model = parse("(float[?, A, B, ?] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past + new"
    path = saved(model, tmp_path)
    assert graphc.load(path)["y"].shape == ("batch", "past_new", "B", "x_3")
    assert graphc.load(path, sizes={"B": 7, "x_3": "C"})["y"].shape[2:] == (7, "C")
    with pytest.raises(graphc.Error, match="unknown size 'bath'; did you mean 'batch'"):
        graphc.load(path, sizes={"bath": 1})


def test_an_input_that_decides_a_shape_must_be_given(tmp_path):
    path = saved(parse("(float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"), tmp_path)
    with pytest.raises(graphc.Error, match=r"'y' \(Reshape\): .*constants={'shape': ...}"):
        graphc.load(path)
    assert graphc.load(path, constants={"shape": [2, -1]})["y"].shape == (2, 3)


def test_an_old_opset_is_converted(tmp_path):
    text = "(float[5, 4] x) => (float[2, 4] y) { y = Slice <starts = [1], ends = [3]> (x) }"
    assert_agrees(saved(parse(text, 9), tmp_path), [X])


def test_a_sparse_initializer(tmp_path):
    model = parse("(float[5, 4] x) => (y) { y = MatMul(x, w) }")
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    indices = numpy_helper.from_array(np.int64([[0, 1], [3, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4, 2]))
    weight = graphc.load(saved(model, tmp_path)).params["w"]
    assert weight.numpy().tolist() == [[0, 2], [0, 0], [0, 0], [3, 0]]


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = """(float[3] x, bool c, uint32[1] n, seq(float[1]) s) => (y) {
        a = NonZero(x)
        b = NonZero(x)
        d = own.Fancy(x)
        f = Cast <to = 13> (x)
        e = own.Inner(x)
        y = If(c) <then_branch = t () => (z) { z = Det(x) },
                   else_branch = f () => (z) { z = Abs(x) }>
    }
    <domain: "own", opset_import: ["": 18]> Inner (x) => (y) { y = Unique(x) }"""
    with pytest.raises(graphc.Error) as refusal:
        graphc.load(path := saved(parse(text), tmp_path))
    assert str(refusal.value).splitlines() == [
        f"{path}: graphc does not support",
        "  sequence inputs and outputs, at 's'",
        "  the op Det, at 'z'",
        "  the op NonZero, at 'a' and 1 more",
        "  the op Unique, at 'y'",
        "  the op own.Fancy, at 'd'",
        "  the type uint32, at 'n'",
        "  the type uint64, at 'f'",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, x)", r"node 'y' \(MatMul\): inner sizes differ\n  x  float32\[5, 4\]"),
        ("y = Relu(z)", "no input, initializer or earlier node is named 'z'"),
        ("z = Relu(x)", r"'y' \(output\): no node makes"),
        ("y = Relu <slope = 1> (x)", "not as the standard requires.*'slope'"),
        ("y = Concat(x, x)", "not as the standard requires.*'axis'"),
        ("y, z = Relu(x)", "it names 2 outputs, and has 1"),
        ("y = EyeLike <dtype = 12> (x)", "the type uint32 is not supported"),
    ],
)
def test_a_faulty_node_is_named(tmp_path, body, message):
    with pytest.raises(graphc.Error, match=message):
        graphc.load(saved(parse(f"(float[5, 4] x) => (y) {{ {body} }}"), tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "lacks outputs or an opset"),
        (b"graphc: 1\n", "not an ONNX model"),
        (dense().SerializeToString()[:90], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (dense(opset=999).SerializeToString(), "opset 999"),
    ],
    ids=range(6),
)
def test_a_faulty_file_is_named(tmp_path, content, message):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(graphc.Error, match=f"model.onnx: .*{message}"):
        graphc.load(path)


def test_external_data(tmp_path):
    assert_agrees(path := with_external_data(tmp_path), [X])
    with pytest.raises(graphc.Error, match="must be given by its path"):
        onnx_backend.run_model(onnx.load(path, load_external_data=False), X)


def test_external_data_in_a_cache_of_links(tmp_path):
    with_external_data(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to(tmp_path / "blobs" / name)
    np.testing.assert_array_equal(graphc.load(snapshot / "model.onnx").params["w"], normal(4, 3))


@pytest.mark.parametrize(
    "location", ["../secret", "{}/secret", "link", "up/secret", "a/../../secret"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    path = with_external_data(tmp_path / "model", location=location.format(tmp_path))
    (tmp_path / "secret").write_bytes(bytes(100))
    (path.parent / "link").symlink_to(tmp_path / "secret")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(graphc.Error, match=r"'w'.*outside the model's folder"):
        graphc.load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone"}, "'gone', which is not a file"),
        ({"offset": 40}, "'weights' ends before byte 88"),
        ({"length": 8}, "takes 48 bytes, but its length is 8"),
    ],
)
def test_external_data_that_is_not_there(tmp_path, entries, message):
    with pytest.raises(graphc.Error, match=message):
        graphc.load(with_external_data(tmp_path, **entries))


def test_without_the_extra():
    script = """
        import sys
        sys.modules["onnx"] = None
        import graphc
        for attempt in (lambda: graphc.load("model.onnx"), lambda: graphc.onnx_backend):
            try:
                attempt()
            except graphc.Error as error:
                print("pip install '.[onnx]'" in str(error))
    """
    done = run_python(script=script)
    assert done.stdout.split() == ["True", "True"], done.stderr
