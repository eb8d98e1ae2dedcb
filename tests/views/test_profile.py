import itertools
import json
import time

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.artifact import Transfer
from graphc.cli.main import main
from graphc.codegen import templates
from graphc.kernels.family import Unit
from graphc.ops.linalg import MatMul
from graphc.runtime import timing
from graphc.runtime.cuda import nvcc
from graphc.views import measuring
from graphc.views.ceilings import Ceilings
from tests.helpers import EXAMPLES, integers, normal
from tests.schedule.ways import running_loops

FEED = {"x": normal(8, 16), "label": integers(0, 4, 8)}


def classifier(**options):
    g = graphc.Graph()
    x, label = g.input("x", ("batch", 16)), g.input("label", ("batch",), "int32")
    hidden = nn.dropout(nn.dense(x, 32, activation="tanh", name="hidden"), 0.5)
    loss = nn.cross_entropy(nn.dense(hidden, 4, name="out"), label)
    return graphc.compile(loss, updates=optim.Adam().minimize(loss), **options)


def slices_in(profile, folder):
    profile.save_trace(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    return [x | {"context": names[x["pid"]]} for x in events if x["ph"] == "X"]


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_SAMPLES", 2)


def test_every_kernel_is_measured_and_training_goes_on_as_if_it_had_not_been(device):
    step, undisturbed = classifier(on=device), classifier(on=device)
    for each in (step, undisturbed):
        each(FEED)
    profile = graphc.profile(step, FEED)
    assert {row.name for row in profile.kernels} == {x.name for x in step.plan(batch=8).kernels}
    assert min(profile.seconds, *(row.seconds for row in profile.kernels)) > 0
    assert sum(row.share for row in profile.kernels) == pytest.approx(1)
    assert all(line.startswith(__file__) for row in profile.kernels for line in row.lines)
    assert "test_profile.py:" in str(profile)
    assert all((row.of_ceiling is None) != device.startswith("cuda") for row in profile.kernels)
    for _ in range(2):  # which tests the optimizer's state and the random stream too
        assert float(step(FEED)) == float(undisturbed(FEED))


def test_the_time_goes_to_the_kernel_that_takes_it(monkeypatch):
    now = [0.0]

    def reference(self, a, b):
        now[0] += 3.0
        return a @ b

    x = graphc.Graph().input("x", (32, 32))
    program = graphc.compile(graphc.softmax((x @ x).named("slow"), 0), on="cpu")
    (product,) = (
        b.fusion.anchor for k in program.plan().kernels for b in k.bodies if b.fusion.anchors
    )
    assert isinstance(product, MatMul)
    monkeypatch.setattr(type(product), "reference", reference)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + 1e-9 * next(ticks))
    ticks = itertools.count()
    profile = graphc.profile(program, x=normal(32, 32))
    slowest = profile.kernels[0]
    assert "slow" in slowest.nodes
    assert [profile.seconds, slowest.seconds, slowest.share] == pytest.approx([3, 3, 1])


def test_work_is_counted_and_set_against_the_ceiling_that_bounds_it(monkeypatch):
    ceilings = Ceilings(1e9, dict.fromkeys(Unit, 2e9))
    monkeypatch.setattr(measuring.Ceilings, "of", lambda context: ceilings)
    g = graphc.Graph()
    a, b, ids = g.input("a", (64, 32)), g.input("b", (32, 48)), g.arange(10) * 7
    feed = {"a": normal(64, 32), "b": normal(32, 48)}
    (row,) = graphc.profile(graphc.compile(a @ b, on="cpu"), feed).kernels
    assert (row.bytes, row.flops) == (4 * (64 * 32 + 32 * 48 + 64 * 48), 2 * 64 * 32 * 48)
    assert row.bound_by == "arithmetic"
    assert row.of_ceiling == pytest.approx(row.flops / 2e9 / row.seconds)
    rows = graphc.profile(graphc.compile(a[ids], on="cpu"), feed).kernels
    assert max(row.bytes for row in rows) == pytest.approx(2 * 4 * 10 * 32, abs=32)
    assert {row.bound_by for row in rows} == {"bandwidth"}


@pytest.mark.parametrize("way", ["replayed", None])
def test_a_loop_counts_all_its_steps(device, way, tmp_path):
    g = graphc.Graph()
    xs, w = g.input("xs", (70, 4, 16)), g.param("w", normal(16, 16))
    last, _ = graphc.scan(lambda h, x: (graphc.tanh(h @ w + x), h), g.zeros((4, 16)), xs)
    with running_loops(way):
        profile = graphc.profile(graphc.compile(last, on=device), xs=normal(70, 4, 16))
    assert sum(row.flops for row in profile.kernels) == 70 * 2 * 4 * 16 * 16
    assert max(row.runs for row in profile.kernels) == (70 if way else 1)
    assert sum("replayed" in x["name"] for x in slices_in(profile, tmp_path)) == bool(way)


def test_inputs_with_an_axis_more_profile_the_loop():
    step = classifier(on="cpu")
    with running_loops("replayed"):
        profile = graphc.profile(step, x=normal(5, 8, 16), label=FEED["label"])
    assert max(row.runs for row in profile.kernels) == 5


@pytest.mark.parametrize(
    "on",
    [
        "cpu/2",
        "emulator,cpu",
        *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cuda:0/2", "cuda:0,cpu")),
    ],
)
def test_the_trace_has_every_step_of_every_context_in_an_order_that_the_plan_allows(on, tmp_path):
    step = classifier(on=on, parallel="data")
    plan, slices = step.plan(batch=8), slices_in(graphc.profile(step, FEED), tmp_path)
    assert len(slices) == len(plan.kernels) + sum(isinstance(x, Transfer) for x in plan.steps)
    assert {each["context"] for each in slices} == {each.name for each in step.contexts}
    by_step = {each["args"]["step"]: each for each in slices}
    for number, each in by_step.items():
        for earlier in (by_step[x] for x in plan.steps[number].waits if x in by_step):
            if earlier["pid"] == each["pid"] or "cuda" not in on:  # each GPU context has a clock
                assert earlier["ts"] + earlier["dur"] <= each["ts"] + 0.1


def test_bad_inputs_are_refused():
    step = classifier(on="cpu")
    with pytest.raises(graphc.Error, match=r"'label'.*missing"):
        graphc.profile(step, x=FEED["x"])
    with pytest.raises(graphc.Error, match="out of range"):
        graphc.profile(step, FEED, label=np.full(8, 4))
    assert float(step(FEED)) == float(classifier(on="cpu")(FEED))
    with pytest.raises(graphc.Error, match="takes a program"):
        graphc.profile(step.graph)


@pytest.mark.parametrize("data", [[], ["--data", str(EXAMPLES / "data" / "mnist_5k.npz")]])
def test_the_command(data, tmp_path, capsys):
    model, trace = str(EXAMPLES / "mnist.yaml"), tmp_path / "trace.json"
    options = ["--on", "cpu", "--size", "batch=4", "--trace", str(trace), "--json"]
    assert main(["profile", model, *options, *data]) == 0
    rows = json.loads(capsys.readouterr().out)["kernels"]
    assert 2 * 4 * 784 * 1024 in [row["flops"] for row in rows if "hidden" in row["nodes"]]
    assert f"{model}:9" in [line for row in rows for line in row["lines"]]
    assert json.loads(trace.read_text())["traceEvents"]


def test_the_kernel_that_holds_a_stream_compiles():
    source = (templates.DIRECTORY / "hold.cu").read_text()
    assert nvcc.choose("sm_75").cubin(source, "sm_75").startswith(b"\x7fELF")


@pytest.mark.gpu
def test_no_large_kernel_beats_the_cards_ceiling():
    g = graphc.Graph()
    x = g.param("x", shape=(8192, 8192), init=1, dtype="bfloat16")
    rows = [graphc.profile(graphc.compile(y, on="cuda:0")).kernels[0] for y in (x @ x, x + 1)]
    assert [row.bound_by for row in rows] == ["arithmetic", "bandwidth"]
    assert all(0 < row.of_ceiling < 1.1 for row in rows)  # the cache takes some of the writes
