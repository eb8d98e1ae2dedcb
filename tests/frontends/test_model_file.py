import json
import re
import tracemalloc

import pytest
import yaml

import graphc
from graphc.frontends import model_file
from tests.helpers import run_python

MODEL = """\
graphc: 1
inputs:
  x: {shape: [batch, 4], dtype: float32}
params:
  gain: {shape: [2], init: 0.5}
nodes:
  y: {op: add, in: [on, 1]}
  on: {op: multiply, in: [halves.1, gain]}
  halves: {op: split, in: [layer], indices_or_sections: 2, axis: 1}
  layer: {op: dense, in: [x], units: 4, init: ones}
  loss: {op: mean, in: y}
outputs: [y]
train:
  minimize: loss
  optimizer: {op: adam, lr: 1e-3}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="model.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return graphc.load(tmp_path / name)

    return load


def output(g):
    return graphc.compile(g.outputs, on="cpu")(x=[[1, 2, 3, 4]])["y"].numpy().tolist()


def test_nodes_in_any_order_with_several_outputs_and_words_as_names(load):
    g = load(MODEL)
    assert output(g) == [[6, 6]]
    assert list(g.params) == ["gain", "layer.weight", "layer.bias"]
    assert g.train_options["optimizer"].lr == 0.001


def test_a_layers_param_is_an_operand(load):
    g = load(MODEL.replace("{op: mean, in: y}", "{op: sum, in: layer.weight}"))
    assert float(graphc.compile(g["loss"], on="cpu")()) == 16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    assert output(load(MODEL.replace("\n", "\r\n"), encoding=encoding)) == [[6, 6]]


def test_text_from_a_web_page_and_keys_left_empty(load):
    assert output(load(MODEL.replace(" ", "\u00a0") + "  report:\n")) == [[6, 6]]


def test_json(load):
    model = yaml.safe_load(
        MODEL.replace("[on", "[z").replace("  on:", "  z:").replace("1e-3", "0.1")
    )
    assert output(load(json.dumps(model, indent="\t"), "model.json")) == [[6, 6]]


def test_no_name_alters_the_generated_code(load):
    g = load(
        MODEL.replace("gain", '"*/ #define 重み \\\\\\n"')
        .replace("  y:", "  int:")
        .replace("y}", "int}")
        .replace("[y]", "[int]")
    )
    program = graphc.compile(g["int"], on="emulator")
    assert program(x=[[1, 2, 3, 4]]).numpy().tolist() == [[6, 6]]
    assert not any("#define" in kernel.source for kernel in program.plan(batch=1).kernels)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("graphc: 1", "graphc: 2", 1, "format 2"),
        ("outputs:", "output:", 12, "did you mean 'outputs'"),
        (
            "op: dense",
            "op: dence",
            10,
            "node 'layer' (dence): unknown op 'dence'; did you mean 'dense'",
        ),
        ("units: 4", "unit: 4", 10, "did you mean 'units'"),
        ("units: 4", "units: four", 10, "units must be a whole number"),
        ("units: 4, ", "", 10, "missing a required argument: 'units'"),
        ("in: [x]", "in: [x, x, x]", 10, "dense takes x, units"),
        ("in: [x]", "in: [y]", 8, "cycle: on -> y -> layer -> halves -> on"),
        ("in: [layer]", "in: [lyaer]", 9, "did you mean 'layer'"),
        ("halves.1", "halves.2", 8, "unknown value 'halves.2'"),
        ("shape: [2]", "shape: [3]", 8, "node 'on' (multiply): shapes do not broadcast"),
        ("dtype: float32", "dtype: complex64", 3, "unknown dtype"),
        ("  loss:", "  y:", 11, "already given at"),
        ("  loss:", "  x:", 11, "the name is taken"),
        ("{op: mean, in: y}", "mean", 11, "expected keys and values"),
        ("minimize: loss", "minimize: los", 14, "did you mean 'loss'"),
        ("op: adam", "op: adma", 15, "did you mean 'adam'"),
        ("lr: 1e-3", "lr: -1", 15, "lr must be"),
        ("[y]", "[y", 13, "not valid YAML"),
        ("init: 0.5", "init: !!python/object/apply:os.getcwd []", 5, "tags"),
        ("init: 0.5", "init: " + "[" * 99 + "]" * 99, 5, "nested more than"),
    ],
)
def test_mistakes_name_their_line(load, old, new, line, message):
    with pytest.raises(graphc.Error, match=rf"model.yaml:{line}: .*{re.escape(message)}"):
        load(MODEL.replace(old, new))


def test_aliases_cannot_multiply_without_end(load):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
    with pytest.raises(graphc.Error, match="aliases included"):
        load("a0: &a0 1\n" + levels)


def test_what_is_no_model_file(load, tmp_path):
    for text in ("", "- 1", "a: 1"):
        with pytest.raises(graphc.Error, match="not a model file"):
            load(text)
    with pytest.raises(graphc.Error, match="cannot read"):
        graphc.load(tmp_path / "absent.yaml")


def test_merge_keys_share_options(load):
    text = MODEL.replace("layer: {", "layer: &layer {")
    g = load(text.replace("  loss:", "  wide: {units: 9, <<: *layer}\n  loss:"))
    assert g.params["wide.weight"].numpy().tolist() == [[1] * 9] * 4


def test_json_escapes_of_letters_beyond_the_first_plane(load):
    names = ["𝛼", "\\ud835\\udefc"]
    g = load(json.dumps({"graphc": 1, "inputs": {name: {"shape": []} for name in names}}))
    assert list(g.inputs) == names


def test_aliases_cannot_nest_without_end(load):
    levels = "".join(f"a{n + 1}: &a{n + 1} [[[[*a{n}]]]]\n" for n in range(500))
    with pytest.raises(graphc.Error, match=r"yaml:17: nested more than 64"):
        load("a0: &a0 1\n" + levels)


def test_one_node_cannot_make_primitives_without_end(load, monkeypatch):
    monkeypatch.setattr(model_file, "MOST_PRIMITIVES", 100)
    with pytest.raises(graphc.Error, match="more than 100 primitive ops"):
        load("graphc: 1\ninputs: {x: {shape: [1000000000]}}\nnodes: {y: {op: unstack, in: x}}")
    assert len(graphc.unstack(load(MODEL).zeros(100))) == 100


def test_reading_takes_memory_by_the_file_and_not_by_the_limit(tmp_path):
    small, huge = tmp_path / "small.yaml", tmp_path / "huge.yaml"
    small.write_text(MODEL)
    with huge.open("wb") as file:
        file.truncate(65 << 20)
    graphc.load(small)  # so that its imports are not counted
    tracemalloc.start()
    try:
        graphc.load(small)
        with pytest.raises(graphc.Error, match="larger than the 64 MiB"):
            graphc.load(huge)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


def test_a_file_without_an_end_is_refused():
    with pytest.raises(graphc.Error, match="larger than the 64 MiB"):
        graphc.load("/dev/zero")


@pytest.mark.slow
def test_what_would_fill_the_memory_is_refused_under_a_cap(tmp_path):
    blocks = "".join(
        f"  b{n + 1}: {{in: x, args: {{a: 1}}, nodes: {{y: {{op: b{n}, in: x, %s}}}}}}\n"
        for n in range(30)
    )
    head = "graphc: 1\ninputs: {x: {shape: []}}\nnodes: {y: {op: b30, in: x}}\nblocks:\n"
    head += "  b0: {in: x, args: {a: 1}, out: x}\n"
    files = {
        "more than 100,000 nodes": head + blocks.replace("%s", "repeat: 1000"),
        "more than 2,000,000 values": head + blocks.replace("%s", f"a: [{'$a, ' * 999}]"),
        "not enough memory": "graphc: 1\nnodes: {y: {op: arange, stop: 1e10}}",
        "more than 4,096 letters": "graphc: " + "x" * 5000,
        "larger than the 64 MiB": "#" * (65 << 20),
    }
    for number, text in enumerate(files.values()):
        (tmp_path / str(number)).write_text(text)
    script = """
        import resource, sys
        from graphc import Error, load
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (140 << 20),) * 2)
        for path in sys.argv[1:]:
            try:
                load(path)
            except Error as error:
                print(error)
    """
    done = run_python(*sorted(tmp_path.iterdir()), script=script)
    for message, line in zip(files, done.stdout.splitlines(), strict=True):
        assert message in line
