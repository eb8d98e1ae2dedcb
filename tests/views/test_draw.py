import itertools
import sys
from xml.etree import ElementTree

import pytest

import graphc
from graphc import nn, optim
from graphc.cli.main import main
from graphc.views import drawing
from tests.helpers import EXAMPLES
from tests.schedule.ways import running_loops

SVG = "{http://www.w3.org/2000/svg}"


def groups(picture, kind):
    """The rectangle and the text of each."""
    found = ElementTree.fromstring(picture.svg).iterfind(f".//{SVG}g[@class='{kind}']")
    return [
        (each.findall(f"{SVG}rect")[-1].attrib, " ".join(x.text for x in each.iter(f"{SVG}text")))
        for each in found
    ]


def texts(picture, kind):
    return [text for _, text in groups(picture, kind)]


def sides(rectangle):
    x, y, width, height = (float(rectangle[key]) for key in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def test_each_fused_group_is_a_box_in_its_contexts_colour():
    g = graphc.Graph()
    with g.context("left"):
        hidden = nn.dense(g.input("x", ("batch", 8)), 32, activation="relu", name="hidden")
    with g.context("right"):
        out = nn.dense(hidden, 4, name="out")
    picture = graphc.draw(graphc.compile(out, on="cpu/2"), batch=16)
    (above, first), (below, second) = groups(picture, "kernel")
    assert first.startswith("hidden matmul 16 x 8 x 32, add, relu → float32[16, 32] hidden.weight")
    assert second.startswith("out matmul 16 x 32 x 4") and "test_draw.py:" in second
    assert above["fill"] != below["fill"] and sides(above)[3] < sides(below)[1]
    assert texts(picture, "end") == ["x input float32[16, 8]", "out output float32[16, 4]"]
    assert picture.svg.count("<polygon") == 3 and "transfer" in picture.svg
    assert picture._repr_svg_() == picture.svg


def gpt_step(layers):
    g = graphc.load(EXAMPLES / "gpt.yaml", args={"layers": layers, "width": 32, "heads": 2})
    return graphc.compile(g["loss"], updates=optim.SGD(0.1).minimize(g["loss"]), on="cpu")


def test_more_layers_add_no_boxes_and_none_is_lost():
    plans = [gpt_step(layers).plan(batch=2, time=8) for layers in (4, 6)]
    small, large = map(graphc.draw, plans)
    boxes, frames = groups(large, "kernel"), groups(large, "frame")
    assert len(boxes) == len(groups(small, "kernel"))
    assert any("h.[1-5].attn.c_attn" in text for _, text in boxes)

    def copies(box):
        around = (text for frame, text in frames if lies_in(sides(box), sides(frame)))
        return int(next(around, "1").split()[0])

    parts = sum(len(kernel.bodies) for kernel in plans[1].kernels)
    assert sum(copies(box) for box, _ in boxes) == parts
    assert len(groups(graphc.draw(plans[1], fold=False), "kernel")) == parts
    for a, b in itertools.combinations([sides(box) for box, _ in boxes], 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def lies_in(a, b):
    return b[0] <= a[0] and b[1] <= a[1] and a[2] <= b[2] and a[3] <= b[3]


@pytest.mark.parametrize("way", ["replayed", None])
def test_a_loop_is_a_frame_around_its_body(way):
    g = graphc.Graph()
    w, xs = g.param("w", shape=(16, 16)), g.input("xs", (9, 4, 16))
    last, _ = graphc.scan(lambda h, x: (graphc.tanh(h @ w + x), h), g.zeros((4, 16)), xs)
    with running_loops(way):
        picture = graphc.draw(graphc.compile(last, on="emulator"))
    ((frame, title),) = groups(picture, "frame")
    assert "loop of 9 steps" in title and ("replayed" in title) == bool(way)
    (cell,) = (box for box, text in groups(picture, "kernel") if "tanh" in text)
    assert lies_in(sides(cell), sides(frame))
    assert "stroke-dasharray" in picture.svg


@pytest.mark.parametrize(
    "name",
    ["</text><script>alert(1)</script>", '"];a->b //', "&x; \\N ]]>", "a\0\x1b\uffff", "名前"],
)
def test_a_name_is_only_ever_text(name, tmp_path):
    def drawn(name):
        g = graphc.Graph()
        y = graphc.exp(g.input(f"{name}.", (4,)) * g.param(f"{name},", shape=(4,))).named(name)
        graphc.draw(graphc.compile(y, on="cpu")).save(tmp_path / "picture.svg")
        return list(ElementTree.parse(tmp_path / "picture.svg").iter())

    def markup(elements):
        return [(x.tag, list(x.attrib)) for x in elements if x.tag != f"{SVG}text"]

    elements = drawn(name)
    assert markup(elements) == markup(drawn("plain"))
    assert (name if name.isprintable() else repr(name)[1:-1]) in [x.text for x in elements]


def test_a_program_without_kernels_has_a_picture():
    picture = graphc.draw(graphc.compile(graphc.Graph().input("x", (0,)) + 1, on="cpu"))
    assert "0 kernels" in picture.svg and not groups(picture, "kernel")


def test_what_cannot_be_drawn_is_refused(monkeypatch):
    program = graphc.compile(-graphc.Graph().input("x", ("n",)), on="cpu")
    with pytest.raises(graphc.Error, match="nothing gives the size 'n'"):
        graphc.draw(program)
    with pytest.raises(graphc.Error, match="draw takes a program"):
        graphc.draw(program.graph)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(graphc.Error, match="pip install 'pygraphviz"):
        graphc.draw(program, n=1)
    monkeypatch.setattr(drawing, "MOST_BOXES", 2)
    with pytest.raises(graphc.Error, match="would have 3 boxes"):
        graphc.draw(program, n=1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libcgraph.so.6: cannot open shared object file')", "libcgraph.so.6"),
        ("import _graphviz_extension", "No module named '_graphviz_extension'"),
    ],
)
def test_a_broken_pygraphviz_is_reported_with_its_cause(source, cause, tmp_path, monkeypatch):
    (tmp_path / "pygraphviz.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pygraphviz", raising=False)
    with pytest.raises(graphc.Error, match=f"fails to import: {cause}"):
        graphc.draw(graphc.compile(-graphc.Graph().input("x", (2,)), on="cpu"))


def test_the_command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    command = ["draw", str(EXAMPLES / "mnist.yaml"), "--on", "cpu/2", "--parallel", "data"]
    assert main(command) == 0
    assert capfd.readouterr() == ("wrote mnist.svg\n", "")
    assert "all-reduce" in (tmp_path / "mnist.svg").read_text()
    assert main([*command, "--out", "mnist.png"]) == 2
    assert "must end in .svg" in capfd.readouterr().err


def test_text_stays_in_its_box_whatever_the_font():
    """Hinting rounds a letter of 6.62 pixels to 7, and `textLength` binds other fonts."""
    x = graphc.Graph().input("名前", (4, 8))
    picture = graphc.draw(graphc.compile(nn.dense(x, 8, name="W" * 100), on="cpu"))
    boxes = ElementTree.fromstring(picture.svg).findall(f".//{SVG}g[@class]")
    assert len(boxes) == 3
    for box in boxes:
        *_, right, _ = sides(box.find(f"{SVG}rect").attrib)
        for line in box.iter(f"{SVG}text"):
            assert (
                float(line.get("x")) + max(7 * len(line.text), float(line.get("textLength")))
                < right
            )
