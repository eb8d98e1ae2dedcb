"""Restoring from shards, mappings and other types; checksums; and the memory that it all takes."""

import io
import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import graphc
from graphc.model import checkpoint, tensor_file
from graphc.model.store import Store
from graphc.runtime.context import NoRoom
from tests.helpers import ROOT, normal, run_python, to_numpy

pytestmark = pytest.mark.filterwarnings("error")

WEIGHTS = {"a": normal(2, 3), "b": normal(4)}
ZEROS = {name: np.zeros_like(x) for name, x in WEIGHTS.items()}


def graph(dtype="float32"):
    g = graphc.Graph()
    for name, zeros in ZEROS.items():
        g.param(name, zeros.astype(dtype))
    return g


def assert_params(g, expected):
    np.testing.assert_equal(to_numpy(dict(g.params)), expected)


def as_type(dtype, weights=WEIGHTS):
    return {name: x.astype(dtype) for name, x in weights.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def index(tmp_path):
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(WEIGHTS, 1)}
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: WEIGHTS[name]}, tmp_path / shard, {"format": "pt"})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 40}, "weight_map": shards}))
    return index


def test_a_sharded_checkpoint_loads_by_its_index_or_its_folder(index):
    for source in (index, index.parent, bytes(index)):
        (g := graph()).restore(source)
        assert_params(g, WEIGHTS)


def test_a_folder_with_one_file(path):
    with pytest.raises(graphc.Error, match=r"folder without a \.safetensors file"):
        graph().restore(path.parent)
    safetensors.numpy.save_file(WEIGHTS, path)
    (g := graph()).restore(path.parent)
    assert_params(g, WEIGHTS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("00002-of", "00003-of", "00003-of-00002.safetensors: there is no such file"),
        ("00002-of", "00001-of", "says that model-00001-of-00002.safetensors has 'b'"),
        ("model-00002", "../model-00002", "outside its folder"),
        ("weight_map", "weights", "not JSON with a `weight_map`"),
    ],
)
def test_a_faulty_index_changes_nothing(index, old, new, message):
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(graphc.Error, match=message):
        (g := graph()).restore(index, strict=False)
    assert_params(g, ZEROS)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64"), ("int8", "int32")],
)
def test_widening_loads_and_narrowing_when_asked_for(path, narrow, wide):
    safetensors.numpy.save_file(as_type(narrow), path)
    (g := graph(wide)).restore(path)
    assert_params(g, as_type(wide, as_type(narrow)))
    safetensors.numpy.save_file(as_type(wide), path)
    with pytest.raises(graphc.Error, match=rf"is {wide}\[4\] in the file, .*`cast=True`"):
        (g := graph(narrow)).restore(path)
    assert g.restore(path, cast=True) == []
    assert_params(g, as_type(narrow, as_type(wide)))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("float32", "float16", "'b' has the value 99999.0, which cannot be held in float16"),
        ("bfloat16", "float16", "'b' has the value 99840.0, which cannot be held in float16"),
        ("int32", "int16", "'b' has the value 99999, which cannot be held in int16"),
        ("int32", "float32", r"'b' is int32\[4\] in the mapping, but float32\[4\]"),
    ],
)
def test_a_cast_neither_overflows_nor_makes_floats_of_integers(source, target, message):
    weights = as_type(source, {"a": np.ones((2, 3)), "b": np.array([1, 2, 99999, 3])})
    with pytest.raises(graphc.Error, match=message):
        (g := graph(target)).restore(weights, cast=True)
    assert_params(g, as_type(target, ZEROS))


@pytest.mark.parametrize(("code", "name"), [("F8_E4M3",) * 2, ("Q4_NEW",) * 2, ("U16", "uint16")])
def test_the_rest_loads_beside_a_type_that_we_lack(path, code, name):
    entries = {
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": code, "shape": [4], "data_offsets": [24, 32]},
    }
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + WEIGHTS["a"].tobytes() + bytes(8))
    message = f"'b' is {name} in the file, a type that graphc does not have"
    with pytest.raises(graphc.Error, match=message):
        (g := graph()).restore(path)
    with pytest.warns(UserWarning, match=message):
        assert g.restore(path, strict=False) == ["b"]
    assert_params(g, ZEROS | {"a": WEIGHTS["a"]})


def test_that_nothing_matches_is_said():
    with pytest.warns(UserWarning, match=r"(?s)nothing in the mapping matches.*'model.a'.*'a'"):
        graph().restore({f"model.{name}": x for name, x in WEIGHTS.items()}, strict=False)


def test_any_flipped_bit_in_the_tensors_is_caught(path):
    (g := graph()).restore(WEIGHTS)
    g.save(path)
    whole, fresh = path.read_bytes(), graph()
    for bit in range(8 * 40):
        damaged = bytearray(whole)
        damaged[-1 - bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(graphc.Error, match=f"tensor '{'ba'[bit >= 128]}' does not match its"):
            fresh.restore(path, strict=False)
    assert_params(fresh, ZEROS)


def test_a_flipped_bit_in_the_header_is_caught_or_harmless(path):
    (g := graph()).restore(WEIGHTS)
    g.store.notes[checkpoint.ENCODING] = '{"means": {"x": [1.5]}}'
    g.save(path)
    whole = path.read_bytes()
    for offset in range(len(whole) - 40):
        damaged = bytearray(whole)
        damaged[offset] ^= 1 << offset % 8
        path.write_bytes(damaged)
        try:
            (fresh := graph()).restore(path)
        except graphc.Error:
            assert_params(fresh, ZEROS)
        else:
            assert_params(fresh, WEIGHTS)
            assert fresh.store.notes in (g.store.notes, {})


def test_a_tool_may_convert_the_tensors_and_keep_the_notes(path):
    graph().save(path)
    with safetensors.safe_open(path, "numpy") as file:
        notes = file.metadata()
    safetensors.numpy.save_file(as_type("float16"), path, notes)
    assert graph().restore(path) == []


def test_a_mapping_restores_like_a_file(device):
    g = graph()
    program = graphc.compile(g["a"].sum() + g["b"].sum(), on=device)
    before = dict(g.params)
    g.restore({"a": graphc.array(WEIGHTS["a"], on=device), "b": WEIGHTS["b"].tolist()})
    assert float(program()) == pytest.approx(sum(x.sum() for x in WEIGHTS.values()))
    (other := graph()).restore(g.params)
    assert_params(other, WEIGHTS)
    g.restore(before)
    assert float(program()) == 0


@pytest.mark.parametrize(
    "wrong", [None, 3, io.BytesIO(), ["a"], "nul\0", "\ud800", graph(), {1: 2}, {"a": "text"}]
)
def test_wrong_types_raise_our_error(wrong):
    for method in (graph().save, graph().restore):
        with pytest.raises(graphc.Error):
            method(wrong)


def test_an_interrupt_leaves_no_mix_of_old_and_new(monkeypatch):
    take, names = Store.take, []

    def interrupted(store, name, *rest):
        names.append(name)
        if len(names) == 2:
            raise KeyboardInterrupt
        take(store, name, *rest)

    monkeypatch.setattr(Store, "take", interrupted)
    with pytest.raises(KeyboardInterrupt):
        (g := graph()).restore(WEIGHTS)
    assert_params(g, WEIGHTS)


def test_state_goes_to_the_programs_device_or_if_that_is_full_stays_on_the_host(
    cuda_device, monkeypatch
):
    g = graph()
    program = graphc.compile(g["a"].sum() + g["b"].sum(), on=cuda_device)
    (context,), allocate = program.contexts, program.contexts[0].allocate

    def nearly_full(nbytes):
        if nbytes == WEIGHTS["b"].nbytes:
            raise NoRoom(context, nbytes)
        return allocate(nbytes)

    with monkeypatch.context() as patch:
        patch.setattr(context, "allocate", nearly_full)
        g.restore(WEIGHTS)
    assert [x.context for x in g.params.values()] == [cuda_device, "cpu"]
    assert float(program()) == pytest.approx(sum(x.sum() for x in WEIGHTS.values()))


def test_the_host_holds_one_tensor_at_a_time(device, path):
    count, size = 12, 2 * tensor_file.CHUNK_BYTES + 12
    tracemalloc.start()
    try:
        g = graphc.Graph()
        for number in range(count):
            g.param(f"p{number}", shape=size // 4)
            g.params[f"p{number}"] = graphc.array(np.full(size // 4, number, "f"), on=device)
        g.params["p0"].context.sync()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        g.save(path)
        g.restore(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The emulator's own memory is the host's.
    assert peak - held < (3.2 if device == "emulator" else 2.2) * size
    assert [(x.context, float(x[-1])) for x in g.params.values()] == [
        (device, number) for number in range(count)
    ]


@pytest.mark.slow
def test_the_peak_resident_memory_is_little_above_the_params(path):
    script = """
        import re, sys, graphc, numpy as np
        peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) << 10
        g = graphc.Graph()
        for number in range(10):
            g.param(f"p{number}", shape=16_000_000)
        empty = peak()
        for name in g.params:
            g.params[name] = np.broadcast_to(np.float32(1), 16_000_000)
        g.save(sys.argv[1]), g.restore(sys.argv[1])
        print((peak() - empty) / 640e6)
    """
    assert 0.9 < float(run_python(path, script=script, cwd=ROOT).stdout) < 1.2
