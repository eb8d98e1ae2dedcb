"""DLPack and the CUDA array interface. A race is provoked with work that is slow to finish."""

import ctypes
import gc
import os
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import graphc
from graphc.ir import dtypes
from tests.helpers import normal, run_python

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GPU = "cuda:0"
DATA = np.arange(24).reshape(2, 3, 4) % 7
SLOW_CYCLES = 400_000_000
gpu = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def doubler(shape, on, dtype="float32"):
    return graphc.compile(graphc.Graph().input("x", shape, dtype) * 2, on=on)


def slow_program(on=GPU):
    """Gives its input times 4096, late."""
    g = graphc.Graph()
    x, n = g.input("x", ()), 4096
    square = graphc.broadcast_to(x, (n, n))
    for _ in range(12):
        square = graphc.matmul(square, g.full((n, n), 1 / n), precision="fma")
    return graphc.compile(graphc.sum(square, 0), on=on)


def only(protocol, array):
    """`array`, with no other way to its data."""
    names = {"dlpack": ["__dlpack__", "__dlpack_device__"], "cuda": ["__cuda_array_interface__"]}
    return SimpleNamespace(array=array, **{name: getattr(array, name) for name in names[protocol]})


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_goes_out_and_comes_back(dtype, device):
    for data in (DATA.astype(dtype), DATA[0, 0, 1].astype(dtype), DATA[:0].astype(dtype)):
        back = graphc.array(only("dlpack", graphc.array(data, on=device)), on=device)
        np.testing.assert_array_equal(back.numpy(), data, strict=True)


def test_numpy_gets_a_view_that_it_cannot_write_or_a_copy_that_it_can():
    x = doubler(DATA.shape, "cpu")(x=DATA)
    view, copy = np.from_dlpack(x), np.from_dlpack(x, copy=True)
    assert view.ctypes.data == x.buffer.address != copy.ctypes.data
    assert (view.flags.writeable, copy.flags.writeable) == (False, True)
    np.testing.assert_array_equal([view, copy], [DATA * 2] * 2)
    assert not hasattr(x, "__cuda_array_interface__")


def test_memory_lives_exactly_as_long_as_a_consumer_holds_it():
    x = graphc.array(DATA, on="cpu")
    memory, view, unused = weakref.ref(x.buffer), np.from_dlpack(x), x.__dlpack__()
    del x, unused
    assert memory() is not None
    del view
    assert memory() is None


def test_an_exported_param_is_copied_before_its_update(torch, device):
    g = graphc.Graph()
    w = g.param("w", np.ones(4, "float32"))
    step = graphc.compile([], updates={w: w * 3}, on=device)
    step()
    held = torch.from_dlpack(g.params["w"])
    step(), step()
    assert (g.params["w"].numpy().tolist(), held.tolist()) == ([27] * 4, [3] * 4)


def test_a_spoiled_result_is_not_exported(device):
    g = graphc.Graph()
    result = graphc.compile(g.arange(3)[g.input("i", (), "int32")], on=device)(i=3)
    with pytest.raises(graphc.Error, match="out of range"):
        result.__dlpack__()


def test_a_split_array_is_gathered_unless_copies_are_forbidden(several):
    x = graphc.array(DATA, on=several(2), axis=1)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), DATA)
    np.testing.assert_array_equal(graphc.array(only("dlpack", x), on="cpu"), DATA)
    with pytest.raises(BufferError, match="without a copy"):
        x.__dlpack__(copy=False)
    with pytest.raises(BufferError, match="cannot go to the device"):
        x.__dlpack__(dl_device=(10, 0))


def words_of(capsule):
    """Of a DLManagedTensorVersioned: its version, manager, deleter, flags and data."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return (ctypes.c_uint64 * 5).from_address(pointer(capsule, b"dltensor_versioned"))


def test_a_capsules_flags_say_whose_memory_it_is(several):
    def flags(x, **request):
        capsule = x.__dlpack__(max_version=(1, 0), **request)
        return words_of(capsule)[3]

    read_only, is_copied = 1, 2
    whole, split = graphc.array(DATA, on=several(2)[0]), graphc.array(DATA, on=several(2), axis=0)
    is_on_host = whole.__dlpack_device__() == (1, 0)
    assert flags(whole) == flags(whole, copy=False) == (read_only if is_on_host else 0)
    assert flags(whole, copy=True) == flags(split) == flags(split, dl_device=(1, 0)) == is_copied
    assert flags(whole, dl_device=(1, 0)) == (read_only if is_on_host else is_copied)


def test_an_empty_array_is_exported_with_a_null_pointer(device):
    capsule = graphc.array(DATA[:0], on=device).__dlpack__(max_version=(1, 0))
    assert words_of(capsule)[4] == 0


def test_what_breaks_the_protocol_is_refused():
    x, capsule = graphc.array(DATA, on="cpu"), DATA.__dlpack__(max_version=(1, 0))
    with pytest.raises(BufferError, match="a stream must be"):
        x.__dlpack__(stream="main")
    producer = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    words_of(capsule)[0] = 2
    with pytest.raises(graphc.Error, match="speaks DLPack 2"):
        graphc.array(producer, on="cpu")
    words_of(capsule)[0] = 1
    np.testing.assert_array_equal(graphc.array(producer, on="cpu"), DATA)
    with pytest.raises(graphc.Error, match="consumed already"):
        graphc.array(producer, on="cpu")


def test_a_producer_from_before_dlpack_1():
    old = only("dlpack", DATA)
    old.__dlpack__ = lambda stream=None: DATA.__dlpack__()
    np.testing.assert_array_equal(doubler(DATA.shape, "cpu")(x=old), DATA * 2)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("on", ["cpu", pytest.param(GPU, marks=gpu)])
def test_pytorch_shares_our_memory_and_we_take_its_tensors(torch, on, dtype):
    x = graphc.array(DATA.astype(dtype), on=on)
    tensor = torch.from_dlpack(x)
    assert (tensor.data_ptr(), str(tensor.device)) == (x.buffer.address, on)
    assert torch.equal(tensor.cpu(), torch.tensor(DATA).to(getattr(torch, dtype.name)))
    expected = DATA.astype(dtype)
    views = {
        "whole": (tensor, expected),
        "unaligned": (tensor.flatten()[1:], expected.flatten()[1:]),
        "transposed": (tensor.mT, expected.mT),
        "strided": (tensor[1, :, 1::2], expected[1, :, 1::2]),
        "repeated": (tensor[:1].expand(2, 3, 4), expected[[0, 0]]),
    }
    for name, (theirs, same) in views.items():
        np.testing.assert_array_equal(graphc.array(theirs, on=on).numpy(), same, name, strict=True)


@pytest.mark.parametrize("on", ["cpu", pytest.param(GPU, marks=gpu)])
def test_tensors_are_cast_and_checked_like_any_input(torch, on):
    program = doubler(2, on, "int32")
    assert program(x=torch.tensor([1, 2], device=on)).numpy().tolist() == [2, 4]
    with pytest.raises(graphc.Error, match=r"input 'x'.*1099511627776 at \[1\] cannot be held"):
        program(x=torch.tensor([1, 1 << 40], device=on))
    with pytest.raises(graphc.Error, match="detach"):
        program(x=torch.ones(2, device=on, requires_grad=True))
    g = graphc.Graph()
    g.param("w", torch.ones(2, device=on, dtype=torch.bfloat16))
    g.params["w"] = torch.tensor([3.0, 4.0], device=on)
    np.testing.assert_array_equal(g.params["w"].numpy(), np.array([3, 4], "bfloat16"), strict=True)


@gpu
@pytest.mark.parametrize("on", [GPU, "cuda:0/2#1"])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_consumers_stream_waits_for_the_result_and_the_host_does_not(torch, on, has_own_stream):
    program = slow_program(on)
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        torch.from_dlpack(program(x=1)).clone().cpu()
        late = program(x=2)
        copy = torch.from_dlpack(late).clone()
        assert not late.ready()
        assert copy.cpu().tolist() == [8192] * 4096


@gpu
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_an_input_is_read_after_its_producer_wrote_it_and_before_it_writes_again(
    torch, has_own_stream
):
    program, slow = doubler(1 << 20, GPU), slow_program()
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        x = torch.zeros(1 << 20, device=GPU).fill_(1)
        program(x=x).sync(), slow(x=1).sync()
        torch.cuda._sleep(SLOW_CYCLES)
        first = program(x=x.fill_(2))
        assert not first.ready()
        first.sync(), slow(x=1)
        second = program(x=x.fill_(3))
        x.fill_(4)
    assert [np.unique(each).tolist() for each in (first, second)] == [[4], [6]]


@gpu
@pytest.mark.parametrize("way", ["dlpack", "cuda"])
def test_memory_is_reused_only_once_a_consumers_kernels_have_read_it(torch, way, request):
    program, (context,) = doubler(300_000, GPU), graphc.contexts(GPU)
    ones, zeros = (graphc.array(np.full(300_000, n, "float32"), on=GPU) for n in (1, 0))
    program(x=zeros).sync()
    gc.freeze()  # or the collection below could outlast the consumer's kernels
    request.addfinalizer(gc.unfreeze)
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = torch.zeros(300_000, device=GPU)
        result = program(x=ones)
        address = result.buffer.address
        tensor = (
            torch.from_dlpack(result) if way == "dlpack" else torch.as_tensor(result, device=GPU)
        )
        assert tensor.data_ptr() == address
        memory = weakref.ref(result.buffer)
        torch.cuda._sleep(SLOW_CYCLES)
        copy.copy_(tensor)
        read = torch.cuda.current_stream().record_event()
        del tensor, result
        gc.collect()
        for _ in range(3):  # on a busy card the consumer may be through by now
            assert program(x=zeros).buffer.address != address or read.query()
        assert copy.unique().tolist() == [2]
    context.trim()
    assert memory() is None


@gpu
def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    late = slow_program()(x=1)
    theirs = jnp.from_dlpack(late)
    assert np.unique(theirs + 1).tolist() == [4097]
    assert theirs.unsafe_buffer_pointer() == late.buffer.address
    assert np.unique(doubler(4096, GPU)(x=theirs + 2)).tolist() == [8196]
    halves = graphc.array(jnp.ones(3, jnp.bfloat16), on=GPU)
    assert jnp.from_dlpack(halves).dtype == halves.dtype == dtypes.BFLOAT16


@gpu
@pytest.mark.parametrize("protocol", ["dlpack", "cuda"])
def test_cupy(protocol):
    cupy = pytest.importorskip("cupy")
    take = cupy.from_dlpack if protocol == "dlpack" else cupy.asarray
    program, slow = doubler(4096, GPU), slow_program()
    with cupy.cuda.Stream(non_blocking=True):
        for number in (1, 2):
            late = slow(x=number)
            theirs = take(only(protocol, late))
            result = program(x=only(protocol, theirs + 1))
            assert theirs.data.ptr == late.buffer.address
            assert np.unique(result).tolist() == [8192 * number + 2]
        backwards = cupy.asarray(normal(3, 4))[::-1, ::-2]
        back = graphc.array(only(protocol, backwards), on=GPU)
    np.testing.assert_array_equal(back, normal(3, 4)[::-1, ::-2])


@gpu
@pytest.mark.parametrize("module", ["autoprimaryctx", "autoinit"])
def test_pycudas_arrays_in_our_cuda_context_or_in_their_own(module):
    script = f"""
        import pycuda.{module}, numpy as np, graphc
        from pycuda import gpuarray
        theirs = gpuarray.to_gpu(np.arange(6, dtype="float32").reshape(2, 3))
        x = graphc.Graph().input("x", ("rows", "columns"))
        program = graphc.compile(x * 2, on="cuda:0")
        ours = program(x=theirs)
        address, _ = ours.__cuda_array_interface__["data"]
        view = gpuarray.GPUArray(ours.shape, ours.dtype, gpudata=address, base=ours)
        print(view.get().tolist(), program(x=theirs.T).numpy().tolist())
    """
    done = run_python(script=script)
    expected = np.arange(6.0).reshape(2, 3) * 2
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"{expected.tolist()} {expected.T.tolist()}\n"


@pytest.mark.parametrize("first", ["graphc", "torch"])
@pytest.mark.parametrize(
    "on", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param(GPU, marks=gpu)]
)
def test_either_library_may_start_first_and_exit_with_the_others_memory(torch, on, first):
    starts = {"graphc": f"graphc.array([1], on={on!r})", "torch": f"torch.ones(1, device={on!r})"}
    script = f"""
        import {first}
        {starts[first]}
        import graphc, torch
        program = graphc.compile(graphc.Graph().input("x", (2,)) * 2, on={on!r})
        kept = torch.from_dlpack(program(x=torch.ones(2, device={on!r})))
        print((kept + 1).tolist())
        in_flight = program(x=kept)
    """
    done = run_python(script=script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[3.0, 3.0]\n", "")
