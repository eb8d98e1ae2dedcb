"""runtime/cuda, with the real PyCUDA and cuda-bindings on a stand-in driver. No kernel runs."""

import gc
import re
import threading
from collections import Counter

import numpy as np
import pytest

import graphc
from benchmarks import models
from graphc import nn
from graphc.runtime.cuda import compiler, interop
from graphc.runtime.cuda.conditional import CONTROL, COPY
from graphc.runtime.worker import Worker
from tests.helpers import normal
from tests.model.test_control_flow import collatz
from tests.passes.test_shard import WIDE, wide_layers
from tests.schedule.test_loops import invented_cell, persistent_in
from tests.schedule.test_unrolling import UNITS, recurrent
from tests.schedule.ways import running_loops

pytestmark = pytest.mark.slow
machine = pytest.mark.machine
two_cards = machine("12.4", "a100", "rtx3090")
OUT_OF_MEMORY, NOT_READY, ILLEGAL_ADDRESS, LAUNCH_TIMEOUT, NOT_SUPPORTED = 2, 600, 700, 702, 801


def doubling(on):
    return graphc.compile(graphc.Graph().input("x", (64,)) * 2, on=on)


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def zeros_for(program):
    return {name: np.zeros(x.shape, x.dtype) for name, x in program.graph.inputs.items()}


@two_cards
def test_work_on_one_card_never_touches_the_other_and_leaves_no_context_pushed(driver):
    doubling("cuda:1")(x=normal(64)).numpy()
    calls = driver.calls()
    assert [call.arguments for call in calls if call.name == "retain"] == [["1"]]
    assert {call.card for call in calls if call.name != "retain"} == {1}
    assert "kernel" in {call.name for call in calls}
    assert driver.pushed_contexts == 0


@pytest.mark.parametrize(
    "links",
    [
        pytest.param([0, 1], marks=two_cards),
        pytest.param([], marks=machine("12.4", "a100", "rtx3090", STAND_IN_NO_PEERS="1")),
    ],
    ids=["peers", "through the host"],
)
def test_a_copy_between_cards_names_the_context_of_each_end(links, driver):
    data = normal(1000)
    there = graphc.array(data, on="cuda:1").to("cuda:0")
    back = there.to("cuda:1")
    np.testing.assert_array_equal(back.to("cuda:0"), data)
    calls = driver.calls()
    assert [x.card for x in calls if x.name == "cuMemcpyPeerAsync"] == [0, 1, 0]
    assert [x.card for x in calls if x.name == "cuCtxEnablePeerAccess"] == links


def split_over_cards(function, *types):
    g = graphc.Graph()
    inputs = [graphc.shard(g.input(f"x{n}", *type_), 0) for n, type_ in enumerate(types)]
    return graphc.compile(function(*inputs), on="cuda:all")


def layers(q, xs):
    w = q.graph.param("w", shape=(256, 256), init="lecun_normal", dtype="float16")

    def step(h, x):
        y = nn.attention(h + x, q, q)
        return (y.reshape(-1, 256) @ w).reshape(y.shape), None

    attended, _ = graphc.scan(step, q, q[None] * q.graph.ones((2, 1, 1, 1, 1), "float16"))
    last, _ = graphc.scan(
        lambda h, x: (graphc.tanh(h + x)[:, ::-1], None), xs[:, 0], graphc.swapaxes(xs, 0, 1)
    )
    return attended, last


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(pair, marks=machine("12.8", *pair.split()))
        for pair in ("a100 rtx3090", "h100 rtx5090", "h100 t4")
    ],
)
def test_unlike_cards_each_get_kernels_that_they_can_load(pair, driver):
    # The second scan's carries would fit the shared memory of only the larger card.
    program = split_over_cards(layers, [(2, 4, 512, 64), "float16"], [(2, 5, 15_000)])
    for result in program(zeros_for(program)):
        result.numpy()
    kernels = [x for x in driver.calls("kernel") if x.arguments[0] not in (CONTROL, COPY)]
    assert {call.card for call in kernels} == {0, 1}
    assert all(driver.owner(x) == call.card for call in kernels for x in call.arguments[1:])


@two_cards
def test_a_call_from_another_thread_finds_its_context(driver):
    program, results = doubling("cuda:1"), []
    thread = threading.Thread(target=lambda: results.append(program(x=normal(64)).numpy()))
    thread.start(), thread.join()
    assert len(results) == 1
    assert [call.card for call in driver.calls("kernel")] == [1]


@two_cards
def test_steady_calls_take_everything_from_the_pools(driver):
    program = doubling("cuda:0")
    for _ in range(20):
        program(x=normal(64)).numpy()
    driver.calls()
    for _ in range(50):
        program(x=normal(64)).numpy()
    made = "cuMemAlloc_v2", "cuMemHostAlloc", "cuEventCreate", "cuGraphInstantiateWithFlags"
    assert driver.calls(*made, "cuGraphExecKernelNodeSetParams_v2") == []


@two_cards
def test_pinned_buffers_grow_with_the_depth_of_the_queue_and_no_further(driver):
    program = doubling("cuda:0")
    program(x=normal(64)).sync()
    for depth, added in ((10, 10), (30, 20), (30, 0), (5, 0)):
        driver.calls()
        # The card is held back: once the idle buffers are used up, the oldest is still in flight.
        idle = sum(map(len, program.contexts[0]._uploads[0]._used.values()))
        driver.fail("cuEventQuery", NOT_READY, after=idle, times=max(depth + 1 - idle, 0))
        for _ in range(depth + 1):
            program(x=normal(64))
        assert len(driver.calls("cuMemHostAlloc")) == added


@two_cards
def test_pinned_memory_that_outlives_a_trim_is_freed_by_the_next(driver):
    (context,) = graphc.contexts("cuda:1")
    held = [context.allocate_visible()]
    context.trim()
    (thread := threading.Thread(target=held.clear)).start()  # where PyCUDA could not free it
    thread.join()
    context.trim()
    expected = ["cuMemHostAlloc", "cuMemFreeHost"]
    assert [call.name for call in driver.calls(*expected)] == expected


@two_cards
def test_closing_gives_everything_back_in_the_right_context(driver):
    with doubling("cuda:1") as program:
        program(x=normal(64)).numpy()
    gc.collect()
    program.contexts[0].trim()
    names = [call.name for call in driver.calls()]
    for made, freed in [
        ("cuMemAlloc_v2", "cuMemFree_v2"),
        ("cuMemHostAlloc", "cuMemFreeHost"),
        ("cuGraphInstantiateWithFlags", "cuGraphExecDestroy"),
        ("cuModuleLoadDataEx", "cuModuleUnload"),
    ]:
        assert names.count(made) == names.count(freed) > 0, made


@two_cards
def test_a_full_card_frees_its_pool_before_it_refuses(driver):
    graphc.array(np.zeros(160 << 20, "uint8"), on="cuda:0")  # of 256 MiB
    held = graphc.array(np.zeros(200 << 20, "uint8"), on="cuda:0")
    assert len(driver.calls("cuMemFree_v2")) == 1
    with pytest.raises(graphc.Error, match=r"cuda:0 has no room for 100.0 MiB: 56.0 MiB is free"):
        graphc.array(np.zeros(100 << 20, "uint8"), on="cuda:0")
    assert driver.owner(address_of(held)) == 0


@two_cards
def test_every_launch_is_patched_to_the_buffers_of_its_call(driver):
    program, rng = doubling("cuda:0"), np.random.default_rng(0)
    inputs = [graphc.array(normal(64), on="cuda:0") for _ in range(7)]  # more than it has instances
    results = []
    for x in (inputs[n] for n in rng.integers(0, 7, 200)):
        results = [*results[-int(rng.integers(1, 4)) :], program(x=x)]
        (kernel,) = driver.calls("kernel")
        assert list(map(int, kernel.arguments[1:])) == [address_of(x), address_of(results[-1])]


@pytest.mark.parametrize(
    "release", [pytest.param(x, marks=machine(x, "h100")) for x in ("12.0", "13.0")]
)
@pytest.mark.parametrize("terms", [0, 4])
def test_tensor_maps_follow_their_operands_on_any_driver(terms, release, driver):
    """The count of pointers decides the padding before the maps."""
    g = graphc.Graph()
    a, b, *more = (g.input(f"x{n}", (1024, 1024), "float16") for n in range(2 + terms))
    program = graphc.compile(sum(more, a @ b), on="cuda:0")
    feeds = [{k: graphc.array(x, on="cuda:0") for k, x in zeros_for(program).items()} for _ in "ab"]
    for feed in feeds:
        program(feed)
        (kernel,) = driver.calls("kernel")
        assert list(map(int, kernel.arguments[-2:])) == [address_of(feed[x]) for x in ("x0", "x1")]


@pytest.mark.parametrize(
    "edges",
    [
        pytest.param(2, marks=machine("12.4", "h100"), id="Hopper"),
        pytest.param(0, marks=machine("12.0", "h100"), id="an old driver"),
        pytest.param(0, marks=machine("12.4", "a100"), id="an old card"),
    ],
)
def test_kernels_depend_programmatically_where_card_and_driver_allow(edges, driver):
    x = graphc.Graph().input("x", (1024, 1024), "float16")
    program = graphc.compile(x @ x @ x @ x, on="cuda:0")
    program(zeros_for(program)).sync()
    assert len(driver.calls("cuStreamUpdateCaptureDependencies_v2")) == edges


@machine("12.0", "t4")
def test_the_oldest_driver_takes_a_training_loop_and_a_grid_wide_kernel(driver):
    step = models.mlp_step("cuda:0")
    step.loop({name: np.stack([x] * 3) for name, x in zeros_for(step).items()}).sync()
    cell = invented_cell(1, 700, on="cuda:0")
    cell(zeros_for(cell)).sync()
    assert driver.calls("cuLaunchCooperativeKernel")


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        pytest.param("12.4", ["cuCtxSynchronize"], marks=machine("12.4", "t4")),
        pytest.param("12.8", ["cuCtxRecordEvent", "cuCtxWaitEvent"], marks=machine("12.8", "t4")),
    ],
    ids=["12.4", "12.8"],
)
def test_without_events_of_a_context_the_host_waits_for_other_libraries(release, expected, driver):
    (context,) = graphc.contexts("cuda:0")
    interop.of(context).hold_back_all(until=interop.of(context).record_all())
    names = "cuCtxSynchronize", "cuCtxRecordEvent", "cuCtxWaitEvent"
    assert [call.name for call in driver.calls(*names)] == expected


@machine("12.2", "a100")
def test_shares_of_a_card_name_the_driver_that_they_need():
    with pytest.raises(graphc.Error, match=r"driver for CUDA 12.4, and this one is for 12.2.*550"):
        graphc.contexts("cuda:0/2")
    doubling("cuda:0")(x=normal(64)).sync()


@two_cards
def test_shares_plan_for_their_own_multiprocessors(driver):
    first, second = graphc.contexts("cuda:1/2")
    assert first.card.multiprocessors == second.card.multiprocessors == 40
    assert first.card.architecture.card == "RTX 3090"
    doubling(second)(x=normal(64)).sync()
    assert [call.card for call in driver.calls("kernel")] == [1]
    assert driver.pushed_contexts == 0


@machine("12.4", "desktop")
def test_a_card_with_a_display_gets_long_loops_in_stretches_and_explains_a_timeout(driver):
    assert len(persistent_in(invented_cell(1, 4, on="cuda:0", steps=3 * 10**6).plan())) > 1
    driver.fail("cuGraphLaunch", LAUNCH_TIMEOUT)
    with pytest.raises(graphc.Error, match=r"LAUNCH_TIMEOUT; a card that drives a display"):
        doubling("cuda:0")(x=normal(64)).numpy()


@machine("12.4", "p100", "t4")
def test_a_card_that_is_too_old_is_refused_and_is_never_the_free_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_LOCK_DIR", str(tmp_path))
    with pytest.raises(graphc.Error, match="the Tesla P100-PCIE-16GB is sm_60"):
        graphc.contexts("cuda:0")
    assert graphc.contexts("cuda:free") == ["cuda:1"]


@two_cards
def test_any_one_failing_call_is_our_error_and_leaves_the_context_usable(driver):
    def work():
        with doubling("cuda:1") as program:
            return program(x=graphc.array(normal(64), on="cuda:0")).numpy()

    work()
    driver.calls()
    work()
    releases = "Destroy", "Free", "Unload"  # PyCUDA only warns of those
    names = {x.name for x in driver.calls() if x.name[:2] == "cu"}
    names = sorted(name for name in names if not any(each in name for each in releases))
    assert len(names) > 15
    for name in names:
        driver.fail(name, ILLEGAL_ADDRESS)
        with pytest.raises(graphc.Error):
            print(name, work())
        assert driver.pushed_contexts == 0, name
        driver.calls()
        work()
        assert len(driver.calls("kernel")) == 1, name


@two_cards
def test_a_host_without_pinned_memory_is_an_error_that_passes(driver):
    driver.fail("cuMemHostAlloc", OUT_OF_MEMORY)
    with pytest.raises(graphc.Error, match="cuMemHostAlloc failed"):
        graphc.array(normal(8), on="cuda:0")
    np.testing.assert_array_equal(graphc.array(normal(8), on="cuda:0"), normal(8))


@machine("12.4", "a100")
def test_a_program_compiles_only_the_kernels_that_no_other_has(driver, tmp_path, monkeypatch):
    def counting(source, *arguments):
        compiled.extend(re.findall(r"__global__ .* (\w+)\(", source))
        return real(source, *arguments)

    def run(*functions):
        g = graphc.Graph()
        outputs = [f(g.input(f.__name__, (1024, 2048 + len(f.__name__)))) for f in functions]
        program, before = graphc.compile(outputs, on="cuda:0"), len(driver.calls())
        compiled.clear()
        program(zeros_for(program))[0].sync()
        launches = [call for call in driver.calls()[before:] if call.name == "kernel"]
        return sorted(compiled), sorted(call.arguments[0] for call in launches)

    real, compiled = compiler._compile, []
    monkeypatch.setattr(compiler, "_compile", counting)
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    assert run(graphc.tanh, graphc.exp) == (["exp_k1", "tanh_k0"],) * 2
    assert run(graphc.exp, graphc.floor) == (["floor_k1"], ["exp_k1", "floor_k1"])
    assert run(graphc.floor, graphc.tanh, graphc.exp) == ([], ["exp_k1", "floor_k1", "tanh_k0"])
    for path in tmp_path.iterdir():
        if path.read_bytes()[32:36] == b"\x7fELF":
            path.unlink()  # as if evicted before the entries that point to it
    assert run(graphc.exp) == (["exp_k0"],) * 2


@machine("12.4", "h100")
def test_a_kernel_that_was_started_ahead_is_compiled_once(monkeypatch, tmp_path):
    def counting(source, *arguments):
        compiled.append((threading.current_thread().name, source.count("__global__")))
        return real(source, *arguments)

    real, compiled = compiler._compile, []
    monkeypatch.setattr(compiler, "_compile", counting)
    monkeypatch.setattr(compiler, "_MOST_AHEAD", 1)
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    g = graphc.Graph()
    program = graphc.compile(graphc.softmax(g.input("a", (9, 9)) @ g["a"]), on="cuda:0")
    program(zeros_for(program))
    assert sum(count for _, count in compiled) == len(program.plan().codes) > 1
    assert sum("compiling" in thread for thread, _ in compiled) == 1
    assert not compiler._started


@machine("12.4", "h100")
def test_a_prepared_program_compiles_nothing_at_its_first_call(driver, monkeypatch, tmp_path):
    def counting(source, *arguments):
        compiled.append(source)
        return real(source, *arguments)

    real, compiled = compiler._compile, []
    monkeypatch.setattr(compiler, "_compile", counting)
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    (program := doubling("cuda:0")).prepare()
    for worker in Worker.all():
        worker.mark().wait()
    assert len(compiled) == 1
    program(zeros_for(program)).sync()
    assert len(compiled) == 1


@machine("12.4", "h100")
def test_nested_while_loops_are_part_of_one_graph(driver):
    n = graphc.Graph().input("n", (), "int32")
    total = graphc.while_loop(lambda n: n < 99, lambda n: n + collatz(n).astype("int32"), n)
    program = graphc.compile(total, on="cuda:0")
    results = [program(n=n) for n in (3, 4, 3, 4, 3)]
    results[-1].sync()
    calls = driver.calls()
    assert [x.arguments[0] for x in calls if x.name == "kernel"].count("control_loop") == 5 * 4
    counts = Counter(call.name for call in calls)
    assert (counts["cuGraphLaunch"], counts["cuGraphInstantiateWithFlags"]) == (5, 1)


@pytest.mark.parametrize(
    ("way", "is_nested", "is_one_graph"),
    [
        pytest.param("replayed", False, True, marks=machine("12.4", "a100", "a100")),
        pytest.param("replayed", False, False, marks=machine("12.0", "a100", "a100"), id="old"),
        pytest.param("grid", True, True, marks=machine("12.4", "a100", "a100")),
        pytest.param(
            "grid", True, False, marks=machine("12.4", "a100", "a100", STAND_IN_MPS="1"), id="MPS"
        ),
    ],
)
def test_a_loop_of_scans_on_two_cards_is_one_graph_where_the_driver_allows(
    way, is_nested, is_one_graph, driver
):
    with running_loops(way):
        recurrent("cuda:all", is_nested).loop(x=normal(4, 6, 5, UNITS)).sync()
    calls = driver.calls("kernel", "cuGraphLaunch")
    assert ([x.name for x in calls].count("cuGraphLaunch") == 1) == is_one_graph
    assert any("control_loop" in x.arguments for x in calls) == is_one_graph


@pytest.mark.parametrize(
    "parallel",
    [pytest.param(x, marks=machine("12.4", "a100", "a100")) for x in ("data", "fully_sharded")],
)
def test_a_sharded_call_is_one_graph_whose_large_transfers_use_the_copy_engines(parallel, driver):
    step = wide_layers("cuda:all", parallel)
    for _ in range(2):
        driver.calls()
        step(x=normal(4, WIDE)).sync()
    calls = driver.calls("memcpy", "cuGraphLaunch", "cuMemcpyPeerAsync")
    assert [x.name for x in calls if x.name != "memcpy"] == ["cuGraphLaunch"]
    copies = [(x.card, *map(int, x.arguments)) for x in calls if x.name == "memcpy"]
    assert all(driver.owner(to) == card for card, to, _, _ in copies)
    crossing = [nbytes for card, _, source, nbytes in copies if driver.owner(source) == 1 - card]
    sizes = [x.reads[0].nbytes for x in step.plan(batch=4).joined.transfers]
    assert sorted(crossing) == sorted(x for x in sizes if x >= 256 << 10) != []


@machine("12.4", "a100")
def test_a_graph_that_the_driver_refuses_on_one_card_is_an_error(driver):
    driver.fail("cuGraphInstantiateWithFlags", NOT_SUPPORTED)
    with pytest.raises(graphc.Error, match="NOT_SUPPORTED"):
        wide_layers("cuda:0/2", "data")(x=normal(4, WIDE))


@pytest.mark.filterwarnings("error")
@machine("12.4", "a100", "a100")
def test_a_graph_across_cards_that_the_driver_refuses_runs_in_parts(driver):
    driver.fail("cuGraphInstantiateWithFlags", NOT_SUPPORTED)
    with running_loops("replayed"):
        recurrent("cuda:all").loop(x=normal(4, 6, 5, UNITS)).sync()
    assert {call.card for call in driver.calls("cuGraphLaunch")} == {0, 1}


@pytest.mark.filterwarnings("error")
@machine("12.4", "a100", "a100")
def test_graphs_across_cards_are_made_and_destroyed_without_a_leak(driver):
    for length in (5, 6):  # the second one's loading destroys the first
        with running_loops("replayed"):
            recurrent("cuda:all").loop(x=normal(4, 6, length, UNITS)).sync()
        gc.collect()
    assert {call.card for call in driver.calls("cuModuleUnload")} == {0, 1}


@machine("12.0", "a100")
def test_an_old_driver_refuses_while_loops():
    program = graphc.compile(collatz(graphc.Graph().input("n", (), "int32")), on="cuda:0")
    with pytest.raises(graphc.Error, match=r"needs a driver for CUDA 12\.4 or later, not 12\.0"):
        program(n=3)
