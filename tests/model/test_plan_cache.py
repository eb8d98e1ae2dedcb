"""A plan is made once for all processes, and again after any change that it depends on."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from graphc.card import H100, Card
from graphc.codegen import templates
from graphc.model import plan_cache, plans
from graphc.ops.vocabulary import VOCABULARY
from graphc.runtime.autotune_cache import AutotuneCache
from graphc.runtime.context import NoRoom
from graphc.runtime.host import HostContext
from tests.helpers import normal, run_python, to_numpy


@pytest.fixture(autouse=True)
def own_vocabulary():
    with mock.patch.dict(VOCABULARY):  # which custom ops join
        yield


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(plan_cache.SWITCH, "1")
    return tmp_path / "cache"


@pytest.fixture
def made(monkeypatch):
    """The plans that have been made."""
    make, found = plans.make_plan, []
    monkeypatch.setattr(plans, "make_plan", lambda *x: found.append(make(*x)) or found[-1])
    return found


def training_step(on, **options):
    g = graphc.Graph()
    rows = g.param("table", normal(10, 8))[g.input("ids", ("batch",), "int32")]
    y = nn.dense(nn.dropout(rows * g.constant(normal(8)), 0.5), 4, activation="tanh")
    loss = graphc.mean(y**2)
    return graphc.compile([loss, y], updates=optim.Adam().minimize(loss), on=on, **options)


def bits_of_steps(program, run):
    results = [to_numpy(run(program)) for _ in range(2)]
    states = [program.graph.store.read(name).numpy() for name in program.graph.params]
    return [x.tobytes() for x in (*results[0], *results[1], *states)]


IDS = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
RUNS = {
    "a call": (1, lambda program: program(ids=IDS[0])),
    "a loop": (1, lambda program: program.loop(ids=IDS)),
    "two contexts": (2, lambda program: program(ids=IDS[0])),
}


@pytest.mark.parametrize("case", RUNS)
def test_a_stored_plan_gives_the_same_bits(case, cuda_device, made):
    count, run = RUNS[case]
    first, second = (training_step(f"{cuda_device}/{count}", parallel="data") for _ in range(2))
    assert bits_of_steps(first, run) == bits_of_steps(second, run)
    assert len(made) == 1


SCRIPT = """
    import graphc, numpy as np
    from graphc.model import plans
    make = plans.make_plan
    plans.make_plan = lambda *arguments: print("planning") or make(*arguments)
    {more}
    @graphc.custom.elementwise("x * x")
    def squared(x):
        return x * x

    g = graphc.Graph()
    inputs = [g.input(name, (2,)) for name in "abcdefgh"]
    program = graphc.compile(graphc.sum(squared(sum(inputs))) + 1, on="emulator")
    print(program.loop(dict.fromkeys("abcdefgh", np.ones((3, 2)))))
"""
RESULT = "[129. 129. 129.]\n"


def test_a_second_process_plans_nothing_though_its_script_has_other_lines(monkeypatch):
    outputs = []
    for seed, more in enumerate(["", "\n    graphc.custom.elementwise('y')(lambda y: y)\n"]):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        outputs.append(run_python(script=SCRIPT.format(more=more)).stdout)
    assert outputs == [f"planning\n{RESULT}", RESULT]


def test_a_fault_names_the_line_of_the_program_that_runs(made):
    def build(file, blank_lines):
        text = "\n" * blank_lines + "a = x[i]\nb = x[j]"
        g = graphc.Graph()
        names = {"x": g.input("x", (4,))} | {name: g.input(name, (), "int32") for name in "ij"}
        exec(compile(text, file, "exec"), names)
        return graphc.compile([names["a"], names["b"]], on="emulator")

    for file, blank_lines in ("old: 1.py", 0), ("new.py", 1), ("old: 1.py", 9):
        program = build(file, blank_lines)
        for line, (i, j) in enumerate([(7, 0), (0, 7)], blank_lines + 1):
            with pytest.raises(graphc.Error, match=f"^{file}:{line}: .* out of range"):
                program(x=np.ones(4), i=i, j=j)[0].sync()
    assert len(made) == 1


def plan_once(scale=2.0, offsets=(1, 2, 3), axis=0, name="y", swaps=False, **options):
    """Store the plan of a small model, without compiling it."""
    g = graphc.Graph()
    dtype, sizes = options.pop("dtype", "float32"), {"n": options.pop("n", 3)}
    x, w = g.input("x", ("n", 3), dtype), g.param("w", options.pop("w", normal(3, 3)))
    y = (nn.dropout(x @ w, 0.5) * scale + g.constant(np.float32(offsets))).named(name)
    a, b = (w.T, w) if swaps else (w, w.T)
    updates = {w: a - b} if options.pop("updates", True) else {}
    outputs = [y, y.sum(axis)][:: options.pop("order", 1)]
    options = {"on": "emulator", "training": True} | options
    return graphc.compile(outputs, updates=updates, **options).predicted_seconds(sizes)


CHANGES = {
    "a literal": {"scale": 3.0},
    "a constant": {"offsets": (1, 2, 4)},
    "an attribute": {"axis": 1},
    "a name": {"name": "z"},
    "the operands' order": {"swaps": True},
    "the outputs' order": {"order": -1},
    "the updates": {"updates": False},
    "a dtype": {"dtype": "float64"},
    "a size": {"n": 4},
    "training": {"training": False},
    "precision": {"precision": "tf32"},
    "the contexts": {"on": "emulator/2"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_or_its_options_plans_again(change, made):
    seconds = [plan_once(**each) for each in ({}, CHANGES[change]) * 2]
    assert seconds == [plan.predicted_seconds for plan in made] * 2


def test_the_values_of_params_are_no_part_of_a_plan(made):
    assert plan_once() == plan_once(w=np.eye(3, dtype="float32"))
    assert len(made) == 1


def test_sharding_plans_again(made):
    for parallel in None, "data", None, "data":
        training_step("emulator/2", parallel=parallel).predicted_seconds({"batch": 4})
    assert len(made) == 2


def test_a_change_to_the_card_its_memory_or_its_tuning_plans_again(made, monkeypatch):
    (context,) = graphc.contexts("emulator")
    changes = [
        lambda: None,
        lambda: AutotuneCache(H100).remember("product", "one tile"),
        lambda: AutotuneCache(H100).remember("product", "another"),
        lambda: monkeypatch.setattr(context, "memory_limit", 1 << 30),
        lambda: monkeypatch.setattr(HostContext, "card", replace(H100, multiprocessors=114)),
        lambda: monkeypatch.setattr(HostContext, "card", Card.typical("sm_80")),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert plan_once() == plan_once()
        assert len(made) == count


def test_a_plan_from_before_tuning_is_not_stored_as_one_from_after(made):
    program = training_step("emulator")
    program.plan(batch=4)
    AutotuneCache(H100).remember("product", "tile")
    program.predicted_seconds({"batch": 4})
    assert [plan.targets[0].tuned for plan in made] == [{}, {"product": "tile"}]


def test_a_custom_op_runs_its_present_cuda_even_on_constants(made):
    def result(factor):
        @graphc.custom.elementwise(f"x * {factor}")
        def scaled(x):
            return -x

        g = graphc.Graph()
        return graphc.compile(scaled(g.constant(np.float32([1, 2]))), on="emulator")().tolist()

    assert list(map(result, [2, 3, 2])) == [[2, 4], [3, 6], [2, 4]]
    assert len(made) == 2


FILL = "if (threadIdx.x == 0) {{ out }}[blockIdx.x] = {{ value }} + {{ blocks }} + {{ threads }};"


def filled(folder, text=FILL, value=0, count=1, blocks=None, threads=32, shared_bytes=0):
    (path := folder / "fill.j2").write_text(text)

    @graphc.custom.kernel(
        path,
        result=lambda x, value: ((count,), x.dtype),
        blocks=lambda x, value: blocks or x.shape[0],
        threads=threads,
        shared_bytes=lambda x, value: shared_bytes,
    )
    def fill(x, *, value):
        return x

    y = fill(graphc.Graph().input("x", ("n",)), value=value)
    return graphc.compile(y[0], on="emulator")


def test_a_change_to_a_custom_kernel_plans_again(tmp_path, made):
    changes = [
        ({}, 33),
        ({"text": FILL.replace(";", " + 1;")}, 34),
        ({"value": 2}, 35),
        ({"count": 4}, 33),
        ({"count": 4, "blocks": 4}, 36),
        ({"threads": 64}, 65),
        ({"shared_bytes": 16}, 33),
    ]
    for change, expected in changes * 2:
        assert float(filled(tmp_path, **change)(x=[0])) == expected
    assert len(made) == len(changes)


def test_a_kernel_whose_options_cannot_be_compared_is_planned_every_time(tmp_path, made):
    class Opaque(SimpleNamespace):
        def __repr__(self):
            return "the same"

    text = FILL.replace("value", "value.number")
    programs = (filled(tmp_path, text, Opaque(number=number)) for number in (1, 2))
    assert [float(program(x=[0])) for program in programs] == [34, 35]


def test_a_custom_kernels_mistake_still_names_its_node(tmp_path):
    with pytest.raises(graphc.Error, match=r"test_plan_cache.py:\d+: fill: blocks must be"):
        filled(tmp_path, blocks=-1)(x=[0])


def test_a_lack_of_memory_names_the_buffers_of_a_stored_plan(made, monkeypatch):
    def refuse(nbytes):
        if nbytes >= 1 << 20:
            raise NoRoom(context, nbytes)
        return allocate(nbytes)

    def squares():
        x = graphc.Graph().input("x", (512,))
        return graphc.compile((x[:, None] * x).named("squares"), on="emulator")

    (context,) = graphc.contexts("emulator")
    allocate = context.allocate
    monkeypatch.setattr(context, "allocate", refuse)
    for _ in range(2):
        with pytest.raises(graphc.Error, match=r"largest buffers are:\n.*squares"):
            squares()(x=np.ones(512))
    assert len(made) == 1


def test_damaged_entries_only_cost_planning(folder, made):
    run = RUNS["a call"][1]
    expected = bits_of_steps(training_step("emulator"), run)
    (entry,) = (path for path in folder.iterdir() if b'"format"' in path.read_bytes()[:64])
    whole = entry.read_bytes()
    damages = whole[: len(whole) // 2], whole[:-1] + b"?", whole.replace(b"tanh", b"sinh"), b""
    for damaged in damages:
        entry.write_bytes(damaged)
        assert bits_of_steps(training_step("emulator"), run) == expected
        assert entry.read_bytes() == whole
    assert len(made) == 1 + len(damages)


def test_the_switch_turns_it_off(folder, made, monkeypatch):
    monkeypatch.setenv(plan_cache.SWITCH, "0")
    assert plan_once() == plan_once()
    assert (len(made), folder.exists()) == (2, False)
    monkeypatch.setenv(plan_cache.SWITCH, "no")
    with pytest.raises(graphc.Error, match="GRAPHC_CACHE_PLANS must be 0 or 1, not 'no'"):
        plan_once()


def test_a_second_training_run_plans_nothing(made):
    def losses():
        g = graphc.Graph()
        y = nn.dense(g.input("x", ("batch", 3)), 1)
        loss = graphc.mean((y - g.input("y", ("batch", 1))) ** 2)
        data = {"x": normal(22, 3), "y": normal(22, 1)}
        graphc.train(g, data, minimize=loss, batch=4, epochs=2, on="emulator")
        return [x.numpy().tobytes() for x in map(g.store.read, g.params)]

    expected = losses()
    assert made
    made.clear()
    assert (losses(), made) == (expected, [])


@pytest.mark.slow
def test_a_change_to_graphc_plans_again_even_under_a_running_process(tmp_path):
    def plans_made(more=""):
        script = "if True:" + SCRIPT.format(more=more)
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        options = {"cwd": tmp_path, "env": environment, "text": True}
        printed = subprocess.check_output([sys.executable, "-c", script], **options)
        assert printed.endswith(RESULT)
        return printed.count("planning")

    def append(path, text):
        Path(tmp_path, path).write_text(Path(tmp_path, path).read_text() + text)

    shutil.copytree(templates.PACKAGE, tmp_path / "graphc")
    shutil.copytree(templates.DIRECTORY, tmp_path / "templates")
    assert [plans_made(), plans_made()] == [1, 0]
    append("graphc/passes/simplify.py", "# changed\n")
    assert [plans_made(), plans_made()] == [1, 0]
    append("templates/kernel.cu.j2", "// changed\n")
    assert [plans_made(), plans_made()] == [1, 0]
    # That process has the old code, so its plan must not pass for the new code's.
    upgrade = "import time; time.sleep(0.1); open('graphc/pipeline.py', 'a').write('# changed')"
    assert [plans_made(upgrade), plans_made(), plans_made()] == [1, 1, 0]
