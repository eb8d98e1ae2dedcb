"""An export's failures are statuses with a message, and leave nothing behind."""

import itertools
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

import graphc
from graphc import nn, optim
from graphc.deploy import library
from graphc.runtime import toolchain
from tests.deploy.calling import Buffer, Failure, buffer_of
from tests.deploy.test_running import assert_same_bits, network, training_step
from tests.helpers import integers, normal
from tests.schedule.ways import running_loops

_CARDS = {"sm_90": (90, 132, 227), "sm_80": (80, 108, 163), "sm_86": (86, 82, 99)}


def scaled(name="w"):
    g = graphc.Graph()
    return graphc.compile(g.input("x", (2, 3)) * g.param(name, normal(2, 3)), on="emulator")


def become(driver, card):
    settings = driver.settings
    settings.capability, settings.multiprocessors, settings.shared_kib = _CARDS[card]


def test_a_wrong_card_or_driver(exported, driver):
    export = exported(scaled())
    with pytest.raises(Failure, match="WRONG_CARD: there is no GPU 1: this machine has 1"):
        export.open(device=1)
    become(driver, "sm_86")
    with pytest.raises(Failure, match=r"WRONG_CARD: .*sm_90a/132.*Emulated GPU.*for sm_86/82"):
        export.open()
    driver.settings.cards = 0
    with pytest.raises(Failure, match=r"WRONG_CARD: .*cuInit"):
        export.open()
    driver.settings.release = 11080
    with pytest.raises(Failure, match=r"WRONG_DRIVER: the driver is for CUDA 11\.8"):
        export.open()
    with mock.patch.object(library, "_DRIVER", "libabsent.so"):
        export = exported(scaled())
    with pytest.raises(Failure, match="WRONG_DRIVER: NVIDIA's driver is not installed"):
        export.open()


def test_an_old_driver_lacks_only_while_loops(exported, driver):
    driver.settings.release, feed = 12000, {"x": normal(2, 24)}
    program = graphc.compile(logits := network(graphc.Graph(), 2), on="emulator")
    assert_same_bits(exported(program).open()(feed), program(feed))
    with running_loops("replayed"):
        loop = graphc.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, logits)
        export = exported(graphc.compile(loop, on="emulator"))
    with pytest.raises(Failure, match=r"WRONG_DRIVER: .*CUDA 12\.4, and this one is for 12\.0"):
        export.open()


def test_each_card_takes_its_own_plan(exported, driver):
    a = graphc.Graph().input("a", (512, 512), "bfloat16")
    program, feed = graphc.compile(a @ a, on="emulator"), {"a": integers(-2, 3, 512, 512)}
    export = exported(program, arch=["sm_80", "sm_90a", "sm_86"])
    for card in _CARDS:
        become(driver, card)
        before = driver.test_count(b"cuTensorMapEncodeTiled")
        assert_same_bits(export.open()(feed), program(feed))
        assert (driver.test_count(b"cuTensorMapEncodeTiled") > before) == (card == "sm_90")


def test_a_grid_wide_kernel_needs_all_its_multiprocessors(exported, driver):
    states, _ = nn.lstm(graphc.Graph().input("x", (3, 4, 8)), 16, name="lstm")
    program, driver.settings.multiprocessors = graphc.compile(states, on="emulator"), 114
    with running_loops("grid"):
        with pytest.raises(Failure, match="export it for sm_90/114"):
            exported(program).open()
        (actual,) = exported(program, arch="sm_90/114").open()(feed := {"x": normal(3, 4, 8)})
        np.testing.assert_allclose(actual, program(feed), atol=1e-6)


def test_any_call_to_the_driver_may_fail(exported, driver):
    g = graphc.Graph()
    logits = network(g) + g.constant(normal(5))
    with running_loops("replayed"):
        loop = graphc.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, logits)
        program = graphc.compile(loop, dynamic={"batch": 4}, precision="bfloat16", on="emulator")
        export, feed, live = exported(program), {"x": normal(3, 24)}, driver.test_live()
        expected, driver.settings.status = program(feed), 2
    for number in itertools.count():
        driver.settings.failing_call, instance = number, None
        try:
            (instance := export.open())(feed, batch=3)
            break
        except Failure as failure:
            assert str(failure).startswith("NO_MEMORY: the GPU ")
        if instance:
            assert_same_bits(instance(feed, batch=3), expected)
            instance.close()
        assert driver.test_live() == live
    assert number > 50 and driver.settings.failing_call >= 0


def test_bad_arguments(exported):
    instance = (export := exported(scaled())).open()
    x, short = buffer_of(data := normal(2, 3)), Buffer(data.ctypes.data, 20)
    for message, (function, *arguments) in {
        "input 'x' has 24 bytes, and its buffer 20": (instance.run, [short], [x]),
        "output 'output' has 24 bytes, and its buffer 0": (instance.run, [x], [Buffer(0, 24)]),
        "`inputs` is null": (instance.call, "run", None, None, None, None),
        "`instance` is null": (export.call, "wait", None),
        "no param 'v'": (instance.write, "v", data),
        "'w' has 24 bytes, and the buffer 12": (instance.write, "w", data[0]),
        "`streamed`": (instance.call, "next_row", x),
        "no number 1 among 1": (export.call, "input_shape", None, 1, None),
    }.items():
        with pytest.raises(Failure, match=f"BAD_ARGUMENT: .*{message}"):
            function(*arguments)


_MODELS = {
    "windows": lambda x, y: nn.max_pool1d(nn.conv1d(x[None, None], 2, 3, name="c"), 2),
    "halves": lambda x, y: x.reshape(-1, 2).sum(1) + y[: x.shape[0] // 2],
    "maximum": lambda x, y: x.max() + y.sum(),
    "index": lambda x, y: x[3] + y[-2],
    "top": lambda x, y: graphc.top_k(graphc.concat([x, y]), 4)[0],
    "positions": lambda x, y: graphc.concat([x, y]) + x.graph.arange(8)[: x.shape[0] + y.shape[0]],
    "padding": lambda x, y: graphc.pad(x, [(0, y.shape[0] - x.shape[0])]) * y,
    "lookup": lambda x, y: x[graphc.zeros_like(y).astype("int32")],
    "quotient": lambda x, y: x.graph.zeros((x.shape[0] // y.shape[0],)) + x.sum() + y.sum(),
}


@pytest.mark.parametrize("model", _MODELS)
@pytest.mark.slow
def test_the_sizes_that_fit_are_the_programs(exported, model):
    g = graphc.Graph()
    output = _MODELS[model](g.input("x", ("n",)), g.input("y", ("m",)))
    program = graphc.compile(output, dynamic={"n": 6, "m": 5}, on="emulator")
    instance, refused = exported(program).open(), 0
    for n, m in itertools.product(range(8), range(6)):
        feed = {"x": normal(n), "y": normal(m)}
        try:
            expected = program(feed)
        except graphc.Error:
            refused += n <= 6
            with pytest.raises(Failure, match="BAD_SIZE"):
                instance(feed, n=n, m=m)
        else:
            assert_same_bits(instance(feed, n=n, m=m), expected)
    assert 0 < refused < 42


def test_a_size_over_its_bound(exported):
    program = graphc.compile(network(graphc.Graph()), dynamic={"batch": 4}, on="emulator")
    instance = exported(program).open()
    for size in (5, -1, 2**63 - 1):
        with pytest.raises(Failure, match=f"BAD_SIZE: the size 'batch' is {size}, .* 0 to 4"):
            instance.run([Buffer()], [Buffer()], {"batch": size})


def test_a_bad_index_holds_back_the_updates(cuda_device, exported, memory):
    step, good = training_step(cuda_device), {"x": normal(4, 24), "labels": [0, 1, 2, 3]}
    instance = exported(step, batch=4).open()
    for where in (None, memory):
        with pytest.raises(Failure, match=r"FAULT: .*out of range: the valid ones are 0 to 4"):
            instance(good | {"labels": [0, 1, 2**40, 3]}, where)
        assert_same_bits(instance(good), step(good))


def test_weights_that_do_not_fit(exported, tmp_path):
    export, path = exported(scaled()), tmp_path / "other.safetensors"
    for tensors, message in [
        ({"w": normal(3, 2)}, r"has 'w' as F32\[3, 2\], but it is F32\[2, 3\]"),
        ({"w": integers(0, 9, 2, 3)}, r"has 'w' as I32\[2, 3\]"),
        ({"v": normal(2, 3)}, "the param 'w' is not in"),
        ({}, "the param 'w' is not in"),
    ]:
        save_file(tensors, path)
        with pytest.raises(Failure, match=f"BAD_WEIGHTS: .*{message}"):
            export.open(path)
    whole = export.weights.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(Failure, match=r"BAD_WEIGHTS: .*other\.safetensors is cut short"):
            export.open(path)
    os.mkfifo(pipe := tmp_path / "pipe")
    for other in (tmp_path, tmp_path / "absent", pipe):
        with pytest.raises(Failure, match="BAD_WEIGHTS: cannot read"):
            export.open(other)
    with pytest.raises(Failure, match=r"BAD_WEIGHTS: .*`weights` is null"):
        export.open(None)
    g = graphc.Graph()
    other = exported(graphc.compile(g.param("w", normal(6)) * 2, on="emulator")).open()
    with pytest.raises(Failure, match=r"shared param 'w' is F32\[6\], but F32\[2, 3\]"):
        export.open(sharing=other)


def test_a_later_checkpoint_serves_as_the_weights(exported, tmp_path):
    logits, feed = network(graphc.Graph(), 2), {"x": normal(2, 24)}
    export = exported(program := graphc.compile(logits, on="emulator"))
    graphc.compile(logits, updates=optim.Adam().minimize(logits.sum()), on="emulator")(feed)
    logits.graph.save(path := tmp_path / "trained.safetensors")
    assert_same_bits(export.open(path)(feed), program(feed))


_NAMES = ['"); exit(1); //', "*/\n#error\\", "??/", "%n%s", "{{ x }}", "é😀\x7f", "a b", "a_b", "9"]


def test_no_name_alters_the_c(exported, tmp_path):
    g = graphc.Graph()
    outputs = {x: g.param(f"{x}.", normal(3))[g.input(x, ("größe",), "int32")] for x in _NAMES}
    program = graphc.compile(outputs, dynamic={"größe": 2}, on="emulator")
    export, feed = exported(program, "int"), dict.fromkeys(_NAMES, (2, 0))
    assert list(export.inputs) == list(export.outputs) == _NAMES
    assert not toolchain.run("cc", "-fsyntax-only", "-Wall", "-std=c99", export.folder / "main.c")
    save_file({x: y.numpy() for x, y in g.params.items()}, unescaped := tmp_path / "utf8")
    for weights in (export.weights, unescaped):
        assert_same_bits(export.open(weights)(feed, größe=2), program(feed))


@pytest.mark.slow
def test_mutated_weights_under_the_address_sanitizer(driver, tmp_path):
    sanitizing = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    strict = *library._FLAGS, *sanitizing, "-Wall", "-Wextra", "-Werror"
    g = graphc.Graph()
    params = [g.param(name, normal(2, 3)) for name in ("w", 'é😀"\n')]
    with mock.patch.object(library, "_FLAGS", strict):
        graphc.compile(sum(params), on="emulator").export(tmp_path)
    source, binary = Path(__file__).with_name("fuzz_weights.c"), tmp_path / "fuzz"
    linking = f"-I{tmp_path}", tmp_path / "libmodel.so", f"-Wl,-rpath,{tmp_path}"
    toolchain.run("cc", *sanitizing, source, *linking, "-o", binary)
    # The emulator's driver keeps its functions and nodes for good.
    (ignored := tmp_path / "leaks").write_text("leak:libemulated\nleak:facts\n")
    variables = os.environ | {"LSAN_OPTIONS": f"suppressions={ignored}"}
    command = binary, "model.safetensors", "4000"
    assert 40 < int(subprocess.check_output(command, cwd=tmp_path, env=variables)) < 2000
