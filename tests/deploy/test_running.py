"""An export gives the bits that its program gives."""

import ctypes
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
from examples import llama
from graphc import nn, optim, trees
from graphc.runtime import toolchain
from tests.deploy.calling import SHARE_WEIGHTS, Buffer, Failure
from tests.helpers import integers, normal
from tests.schedule.ways import running_loops


def assert_same_bits(actual, expected):
    expected = [each.numpy() for each in trees.leaves(expected)]
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    np.testing.assert_equal(*([x.ravel().view("u1") for x in each] for each in (actual, expected)))


def network(g, batch="batch"):
    hidden = nn.gelu(nn.dense(g.input("x", (batch, 24)), 32, name="hidden"))
    return nn.dense(nn.dropout(hidden, 0.25), 5, name="out")


def test_any_memory_gives_the_programs_bits(cuda_device, exported, memory):
    logits = network(graphc.Graph())
    outputs = {"p": nn.softmax(logits), "best": (graphc.argmax(logits, -1), logits.sum() > 0)}
    program = graphc.compile(outputs, on=cuda_device)
    instance = (export := exported(program, batch=6)).open()
    assert list(export.outputs) == ["p", "best.0", "best.1"]
    for seed, (where, offset) in enumerate([(None, 0), (memory, 0), (memory, 4), (None, 0)]):
        feed, memory.offset = {"x": normal(6, 24, seed=seed)}, offset
        assert_same_bits(instance(feed, where), program(feed))


def test_device_memory_is_used_in_place(exported, memory, driver):
    program = graphc.compile(network(graphc.Graph(), 4), on="emulator")
    instance, x, y = exported(program).open(), *map(memory.upload, (normal(4, 24), normal(4, 5)))
    instance.run([x], [y])
    work = (
        b"cuMemcpyAsync",
        b"cuMemAlloc_v2",
        b"cuGraphExecKernelNodeSetParams_v2",
        b"cuGraphLaunch",
    )
    before = np.array(list(map(driver.test_count, work)))
    instance.run([x], [y])
    assert (list(map(driver.test_count, work)) - before).tolist() == [0, 0, 0, 1]


def test_an_output_may_lie_over_an_input(cuda_device, exported, memory):
    x = graphc.Graph().input("x", (70, 70))
    instance, data = exported(graphc.compile(x.T + 1, on=cuda_device)).open(), normal(70, 70)
    instance.run([both := memory.upload(data)], [both])
    instance.call("wait")
    np.testing.assert_array_equal(memory.download(both, "f4").reshape(70, 70), data.T + 1)


def test_tensor_maps_follow_their_buffers(cuda_device, exported, memory):
    g = graphc.Graph()
    y = nn.conv2d(g.input("image", (2, 64, 16, 16), "bfloat16"), 64, 3, padding=1, name="conv")
    a, b = (g.input(name, (256, 256), "bfloat16") for name in "ab")
    program = graphc.compile([y, a @ b], on=cuda_device)
    plan = program.plan()
    maps = [x for each in plan.functions_of(plan.steps) for x in each.tensor_maps]
    assert {bool(each.im2col) for each in maps} == {True, False}
    instance = exported(program).open()
    for seed, where in enumerate([memory, None]):
        feed = {name: normal(*x.shape, seed=seed) for name, x in g.inputs.items()}
        assert_same_bits(instance(feed, where), program(feed))


def test_dynamic_sizes_on_every_axis(cuda_device, exported, memory):
    x = graphc.Graph().input("x", ("a", "b", 2, "c", "d"))
    outputs = x * 2, x.mean((1, 4)), x.reshape(-1)[1::2], x[..., 1:].sum(0)
    program = graphc.compile(outputs, dynamic={"a": 3, "b": 4, "c": 2, "d": 5}, on=cuda_device)
    instance = exported(program).open()
    for a, b, c, d in [(3, 4, 2, 5), (2, 3, 1, 3), (1, 4, 2, 5), (3, 2, 2, 4), (0, 1, 1, 1)]:
        feed = {"x": normal(a, b, 2, c, d)}
        for where in (None, memory):
            assert_same_bits(instance(feed, where, a=a, b=b, c=c, d=d), program(feed))


def test_a_size_without_a_bound_gets_one(cuda_device, exported):
    program = graphc.compile(network(graphc.Graph()), dynamic=True, on=cuda_device)
    export, feed = exported(program, batch=16), {"x": normal(5, 24)}
    assert export.sizes["batch"].bound == 16
    assert_same_bits(export.open()(feed, batch=5), program(feed))


def training_step(on, **options):
    g = graphc.Graph()
    loss = nn.cross_entropy(network(g), g.input("labels", ("batch",), "int64"))
    return graphc.compile(loss, updates=optim.Adam(0.01).minimize(loss), on=on, **options)


def test_training_goes_on_from_where_it_was(cuda_device, exported):
    step, feed = training_step(cuda_device), {"x": normal(8, 24), "labels": integers(0, 5, 8)}
    step(feed)
    instance = exported(step, batch=8).open()
    for _ in range(3):
        assert_same_bits(instance(feed), step(feed))
    params = step.graph.params
    assert_same_bits(list(map(instance.read, params)), list(params.values()))


@pytest.mark.parametrize("dynamic", [None, {"batch": 8, "steps": 6}])
def test_a_loop_of_calls(cuda_device, exported, dynamic):
    step = training_step(cuda_device, dynamic=dynamic)
    instance = exported(step, batch=8, steps=6).open()
    for steps, batch in [(6, 8), (3, 5)] if dynamic else [(6, 8)] * 2:
        feed = {"x": normal(steps, batch, 24), "labels": integers(0, 5, steps, batch)}
        assert_same_bits(instance(feed, batch=batch, steps=steps), step.loop(feed))


@pytest.mark.parametrize("way", ["replayed", "grid", "cluster"])
@pytest.mark.slow
def test_a_recurrent_net_of_any_length(cuda_device, exported, way):
    x = graphc.Graph().input("x", (3, "time", 8))
    states, _ = nn.lstm(x, 16, name="lstm")
    with running_loops(way):
        outputs = states, graphc.grad((states**2).sum(), [x])
        program = graphc.compile(outputs, dynamic={"time": 37}, on=cuda_device)
        instance = exported(program).open()
        for time in (37, 0, 1, 12):
            feed = {"x": normal(3, time, 8)}
            assert_same_bits(instance(feed, time=time), program(feed))


def test_nested_loops_that_the_host_repeats(cuda_device, exported):
    def outer(carry, rows):
        carry, _ = graphc.scan(lambda c, row: (graphc.tanh(c + row.sum()), None), carry, rows)
        return carry, carry

    x = graphc.Graph().input("x", (5, 67, 4))
    with running_loops("replayed"):
        program = graphc.compile(graphc.scan(outer, x[0, 0], x), on=cuda_device)
        feed = {"x": normal(5, 67, 4)}
        assert_same_bits(exported(program).open()(feed), program(feed))


def test_nested_control_flow(cuda_device, exported):
    def halved(state):
        x, count = state
        x = graphc.while_loop(lambda y: y.sum() > x.sum() / 2, lambda y: y * 0.9, x)
        return graphc.cond(count % 2 == 0, lambda y: y + 0.01, graphc.abs, x), count + 1

    g = graphc.Graph()
    first = g.input("x", (40,)), g.zeros((), "int32")
    with running_loops("replayed"):
        loop = graphc.while_loop(lambda state: state[0].sum() > 2, halved, first)
        program = graphc.compile(loop, on=cuda_device)
        instance = exported(program).open()
        for scale in (1, 0, 9):
            feed = {"x": scale * np.abs(normal(40))}
            assert_same_bits(instance(feed), program(feed))


def test_an_endless_loop_can_be_stopped(cuda_device, exported):
    x = graphc.Graph().input("x", ())
    program = graphc.compile(graphc.while_loop(lambda y: y > 0, lambda y: y - 1, x), on=cuda_device)
    instance, has_ended = (export := exported(program)).open(), threading.Event()

    def stop():
        while not has_ended.wait(0.05):
            export.function("stop", None)(instance.handle)

    with ThreadPoolExecutor() as pool, pytest.raises(Failure, match=r"FAULT: .*interrupted"):
        pool.submit(stop)
        try:
            instance({"x": np.inf})
        finally:
            has_ended.set()
    assert instance({"x": 99.5}) == [-0.5]


def test_generation_streams_its_tokens(cuda_device, exported):
    g, model = graphc.Graph(), llama.Llama(64, 32, 64, 1, 2, 1)
    lengths = model.generation(g, 2, 16, [7], temperature=1.0)
    program = graphc.compile(lengths, dynamic={"time": 16}, on=cuda_device)
    instance = exported(program).open()
    assert not list(instance.rows())
    for time, most in [(3, 6), (5, 2)]:
        feed = {"prompts": integers(0, 64, 2, time), "lengths": [time, 2], "most": most}
        expected = program.stream(feed)
        assert_same_bits(instance(feed, time=time), expected.results)
        np.testing.assert_array_equal(list(instance.rows()), list(expected), strict=True)


def test_two_programs_share_their_weights(cuda_device, exported):
    g = graphc.Graph()
    logits, feed = network(g, 8), {"x": normal(8, 24)}
    loss = (logits**2).mean()
    step = graphc.compile(loss, updates=optim.SGD(0.1).minimize(loss), on=cuda_device)
    predict = graphc.compile(logits, precision="bfloat16", on=cuda_device)
    assert predict.plan().transform
    training = exported(step, "train").open()
    inference = exported(predict, "predict").open(None, sharing=training)
    for _ in range(2):
        assert_same_bits(inference(feed), predict(feed))
        assert_same_bits(training(feed), step(feed))
    g.params["out.weight"] = weight = normal(*g.params["out.weight"].shape)
    training.write("out.weight", weight)
    training.close()
    assert_same_bits(inference(feed), predict(feed))


def accumulator(on):
    g = graphc.Graph()
    total = g.param("total", shape=(5,), init="zeros", trainable=False, persistent=False)
    new = total + network(g, 2).sum(0)
    return graphc.compile(new, updates={total: new}, training=False, on=on)


def test_threads_share_weights_and_keep_their_own_state(cuda_device, exported, memory):
    program = accumulator(cuda_device)
    first = (export := exported(program)).open()
    assert b"total" not in export.weights.read_bytes()

    def session(seed):
        instance = export.open(None, sharing=first, how=SHARE_WEIGHTS)
        return [instance({"x": normal(2, 24, seed=seed)}) for _ in range(20)][-1]

    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(session, range(4)))
    for seed, total in enumerate(totals):
        program.graph.params["total"] = np.zeros(5, "f4")
        assert_same_bits(total, [program(x=normal(2, 24, seed=seed)) for _ in range(20)][-1])


def test_calls_keep_their_order_across_streams(cuda_device, exported, memory):
    program, streams = accumulator(cuda_device), [ctypes.c_void_p() for _ in range(3)]
    instance, x, y = exported(program).open(), *map(memory.upload, (normal(2, 24), normal(5)))
    for stream in streams:
        memory.cu("cuStreamCreate", ctypes.byref(stream), 1)
    for stream in streams * 10:
        instance.run([x], [y], stream=stream.value)
        expected = program(x=normal(2, 24))
    assert_same_bits([instance.read("total")], expected)
    for stream in streams:
        memory.cu("cuStreamDestroy_v2", stream)


def test_unused_empty_and_repeated_operands(cuda_device, exported):
    g = graphc.Graph()
    x, unused, empty = g.input("x", (3,)), g.input("unused", (2,)), g.input("empty", (0, 2))
    outputs = x, x, graphc.zeros_like(unused), empty + 1, graphc.printed(x + 1, "x"), g.arange(3)
    program = graphc.compile(outputs, on=cuda_device)
    instance, feed = (
        exported(program).open(),
        {"x": normal(3), "unused": normal(2), "empty": normal(0, 2)},
    )
    assert_same_bits(instance(feed), program(feed))


def test_the_example_builds_with_its_own_line(cuda_device, exported):
    program = graphc.compile(
        {"y": network(graphc.Graph()) + 3}, dynamic={"batch": 2}, on=cuda_device
    )
    folder = exported(program, "net").folder
    (line,) = (x for x in (folder / "main.c").read_text().splitlines() if "cc main.c" in x)
    line = line.removeprefix("//").replace("cc ", "cc -Wall -Wextra -Werror -pedantic -std=c99 ")
    printed = subprocess.check_output(line, shell=True, cwd=folder, text=True).split()
    expected = program(x=np.zeros((2, 24)))["y"].numpy().ravel()[:8]
    assert printed == ["y", "(float32):", *(f"{x:g}" for x in expected)]


def test_two_headers_go_in_one_cpp_file(exported, tmp_path):
    program = graphc.compile(network(graphc.Graph(), 1), on="emulator")
    headers = [exported(program, name).folder / f"{name}.h" for name in ("graphc", "stdint")]
    lines = [*(f'#include "{x}"' for x in headers), "int count = GRAPHC_INPUTS + STDINT_INPUT_X;"]
    (source := tmp_path / "both.cpp").write_text("\n".join(lines))
    assert not toolchain.run(toolchain.host_compiler(), "-fsyntax-only", "-Wall", source)


def test_a_larger_buffer_takes_the_result_at_its_front(cuda_device, exported, memory):
    program = graphc.compile(network(graphc.Graph()), dynamic={"batch": 8}, on=cuda_device)
    x, y = memory.upload(normal(8, 24)), memory.upload(normal(8, 5))
    (instance := exported(program).open()).run([x], [y], {"batch": 3})
    instance.call("wait")
    front = memory.download(Buffer(y.data, 3 * 5 * 4), "f4").reshape(3, 5)
    assert_same_bits([front], program(x=normal(8, 24)[:3]))
