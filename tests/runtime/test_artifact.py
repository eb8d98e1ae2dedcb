"""A plan's artifact survives being stored, and is all that the emulator needs."""

import json
import pickle

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.artifact import Replay
from graphc.artifact_json import FORMAT, _checksum, from_data, to_data
from graphc.ir.state import FAULT_FLAG
from graphc.model.call import CallMemory, LoadedPlan
from tests.helpers import normal, run_python
from tests.schedule.ways import running_loops

# It has neither a plan nor a graph, and binds the regions itself.
LAUNCHER = """
    import json, pathlib, pickle, sys
    import numpy as np
    from graphc.artifact_json import from_data
    from graphc.runtime.emulator import EmulatorContext
    from graphc.runtime.executor import Executable

    folder = pathlib.Path({folder!r})
    data = json.loads((folder / "artifact.json").read_text())
    artifact = from_data(data, (folder / "constants").read_bytes())
    arrays = pickle.loads((folder / "arrays").read_bytes())
    contexts = [EmulatorContext(each.name) for each in artifact.contexts]
    regions = [contexts[each.context].allocate(each.nbytes) for each in artifact.regions]
    for number, constant in artifact.constants.items():
        regions[number].host[:] = constant
    for name, (numbers, _, split) in {{**artifact.inputs, **artifact.states}}.items():
        shards = [arrays[name]] * len(numbers)
        if split:
            shards = np.split(arrays[name], np.cumsum(split[1])[:-1], split[0])
        for number, shard in zip(numbers, shards):
            regions[number].host[:] = np.frombuffer(shard.tobytes(), np.uint8)
    for event in Executable(artifact, contexts).run(regions).values():
        event.wait()
    assert not any(each.failures for each in regions)

    def whole(binding):
        numbers = binding.regions if binding.split else binding.regions[:1]
        return b"".join(regions[number].host.tobytes() for number in numbers)

    states = {{name: whole(artifact.states[name]) for name in artifact.updated}}
    (folder / "results").write_bytes(pickle.dumps((list(map(whole, artifact.outputs)), states)))
    compiler = "ir.dag ir.op ops fusion kernels passes loops schedule model".split()
    print([name for name in compiler if "graphc." + name in sys.modules])
"""


def training_step(on="emulator", **options):
    """It has state, a constant, and an index that is checked."""
    g = graphc.Graph()
    rows = g.param("table", normal(10, 8))[g.input("ids", ("batch",), "int32")]
    y = nn.dense(rows * g.constant(normal(8)), 4, activation="tanh")
    loss = graphc.mean(y**2)
    program = graphc.compile([loss, y], updates=optim.SGD(0.1).minimize(loss), on=on, **options)
    return program, {"ids": np.int32([3, 1, 4, 1, 5])}


def recurrence():
    g = graphc.Graph()
    xs, w = g.input("xs", (71, 4, 16)), g.param("w", normal(16, 16))
    results = graphc.scan(lambda h, x: (graphc.tanh(h @ w + x), h.sum(1)), xs[0], xs)
    return graphc.compile(list(results), on="emulator"), {"xs": normal(71, 4, 16)}


def large_gemm():
    g = graphc.Graph()
    arrays = {"a": normal(512, 512, dtype="float16"), "b": normal(512, 512, dtype="float16")}
    a, b = (g.input(name, x.shape, "float16") for name, x in arrays.items())
    return graphc.compile([a @ b], on="emulator"), arrays


def has_loop(artifact):
    return any(isinstance(step, Replay) and len(step.parts) == 2 for step in artifact.steps)


def has_function(feature):
    return lambda artifact: any(getattr(x, feature) for x in artifact.functions.values())


CASES = {
    "a training step": (training_step, None, lambda x: x.updated and x.faults and x.constants),
    "a replayed loop": (recurrence, "replayed", has_loop),
    "a persistent loop": (recurrence, "grid", has_function("is_cooperative")),
    "wgmma": (large_gemm, None, has_function("tensor_maps")),
    "two contexts": (
        lambda: training_step("emulator/2", parallel="data"),
        None,
        lambda artifact: artifact.transfers and artifact.outputs[1].split == (0, (3, 2)),
    ),
}


def stored(program, inputs):
    data, constants = to_data(program.plan_of(None, inputs)[0].to_artifact())
    return json.loads(json.dumps(data)), constants


@pytest.mark.parametrize("case", CASES)
def test_a_process_without_the_compiler_gets_the_same_bits(case, tmp_path):
    make, way, is_the_case = CASES[case]
    program, inputs = make()
    with running_loops(way):
        data, constants = stored(program, inputs)
    artifact, store = from_data(data, constants), program.graph.store
    assert is_the_case(artifact)
    assert to_data(artifact) == (data, constants)
    states = {name: store.read(name).numpy() for name in artifact.states}
    (tmp_path / "artifact.json").write_text(json.dumps(data))
    (tmp_path / "constants").write_bytes(constants)
    (tmp_path / "arrays").write_bytes(pickle.dumps(inputs | states))
    expected = [each.numpy() for each in program(**inputs)]
    done = run_python(script=LAUNCHER.format(folder=str(tmp_path)))
    assert (done.stdout, done.stderr) == ("[]\n", "")
    outputs, updates = pickle.loads((tmp_path / "results").read_bytes())
    assert outputs == [each.tobytes() for each in expected]
    assert updates == {name: store.read(name).numpy().tobytes() for name in artifact.updated}
    assert artifact.output_types == tuple((x.dtype.name, x.shape) for x in expected)


def test_an_artifact_updates_a_graph_and_reports_its_faults():
    (program, inputs), (twin, _) = training_step(), training_step()
    artifact, store = from_data(*stored(twin, inputs)), twin.graph.store
    assert FAULT_FLAG in artifact.updated
    loaded, scratch = LoadedPlan(artifact, twin.contexts, store, twin.plan), CallMemory()
    for _ in range(2):
        with store.lock:
            _, y = loaded.run(inputs, scratch)
        np.testing.assert_array_equal(y, program(**inputs)[1])
    with store.lock, pytest.raises(graphc.Error, match=r"test_artifact.py:\d+"):
        loaded.run({"ids": np.int32([0, 0, 10, 0, 0])}, scratch)[0].sync()


def test_cpu_refuses_an_artifact():
    program, inputs = training_step("cpu")
    artifact = from_data(*stored(program, inputs))
    with pytest.raises(graphc.Error, match="an artifact has only their CUDA"):
        LoadedPlan(artifact, program.contexts, program.graph.store, program.plan)


def test_planning_and_running_on_cpu_render_no_cuda():
    script = """
        import sys, graphc
        x = graphc.Graph().input("x", (4, 4))
        for on in ("emulator", "cpu"):
            program = graphc.compile(graphc.softmax(x @ x), on=on)
            str(program.plan())
        program(x=[[1.0] * 4] * 4).sync()
        print("jinja2" in sys.modules)
    """
    assert run_python(script=script).stdout == "False\n"


def edited(data, old, new):
    text = json.dumps(data)
    assert old in text
    return json.loads(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x, raw: (x | {"format": FORMAT + 1}, raw), f"has format {FORMAT + 1}, and this"),
        (lambda x, raw: ([x], raw), "not an artifact"),
        (lambda x, raw: ({"format": FORMAT}, raw), "damaged"),
        (lambda x, raw: (x, raw[:-1]), "checksum"),
        (lambda x, raw: (x, bytes(len(raw))), "checksum"),
        (lambda x, raw: (x, None), "damaged"),
        (lambda x, raw: (edited(x, '"offset": 0', '"offset": 4'), raw), "checksum"),
        (lambda x, raw: (edited(x, "__global__", "__device__"), raw), "checksum"),
    ],
)
def test_damage_is_refused(damage, message):
    with pytest.raises(graphc.Error, match=message):
        from_data(*damage(*stored(*training_step("cpu"))))


@pytest.mark.parametrize("kind", ["Error", "eval", "Launch"])
def test_data_that_matches_its_checksum_builds_only_the_artifacts_own_records(kind):
    data, constants = stored(*training_step("cpu"))
    data = edited(data, '"class": "Span"', f'"class": "{kind}"')
    data["checksum"] = _checksum(data["body"], constants)
    with pytest.raises(graphc.Error, match=r"damaged: (Key|Type)Error"):
        from_data(data, constants)
