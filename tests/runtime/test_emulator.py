"""The emulator catches the faults that it exists to catch."""

import re

import pytest

import graphc
from tests.helpers import assert_close, normal
from tests.schedule.ways import running_loops

X = normal(8, 2048)


def run_with(edit):
    """The row sums of a product, from kernels whose source has been tampered with."""
    x = graphc.Graph().input("x", X.shape)
    program = graphc.compile(
        graphc.sum(x[:, :128].T @ x[:, :128], axis=1), on="emulator", precision="fma"
    )
    code = program.plan().kernels[0].code
    code.source = edit(code.source)
    return program(x=X).numpy()


def replace(old, new):
    def edit(source):
        assert old in source
        return source.replace(old, new)

    return edit


def test_untouched_kernels_are_right():
    assert_close(run_with(lambda source: source), (X[:, :128].T @ X[:, :128]).sum(1))


def test_a_missing_barrier_gives_a_wrong_result():
    with pytest.raises(AssertionError):
        assert_close(run_with(replace("__syncthreads();", "")), (X[:, :128].T @ X[:, :128]).sum(1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("&x_in[", "&x_in[1 + ", "misaligned"),
        ("_out[row * 128", "_out[4 + row * 128", "wrote outside its buffers"),
        ("_out[row * 128", "_out[-4 + row * 128", "wrote outside its buffers"),
        ("_out[row * 128", "_out[100000 + row * 128", "wrote outside its buffers"),
        ("&x_in[", "&x_in[2048 + ", "read or wrote outside its buffers"),
        ("int stage = 0;", "int stage = 0; if (threadIdx.x == 0) __syncwarp();", "for ever"),
    ],
)
def test_faults_are_reported(old, new, message):
    with pytest.raises(graphc.Error, match=message):
        run_with(replace(old, new))


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("number", range(3))
def test_an_overrun_of_an_intermediate_is_reported(number, shift):
    """These all lie side by side in one region of scratch memory."""
    x = graphc.Graph().input("x", (64,))
    sums = [graphc.cumulative_sum(x + n) for n in range(3)]
    program = graphc.compile(graphc.sum(sums[0] * sums[1][::-1] * sums[2]), on="emulator")
    plan = program.plan()
    assert plan.scratch_bytes == 3 * 256
    code = plan.kernels[0].code
    pointer = re.findall(r"(\w+_out)\)", code.source.partition("__global__")[2])[-3:][number]
    code.source = re.sub(rf"\b{pointer}\);", f"{pointer} + {shift * 4});", code.source)
    with pytest.raises(graphc.Error, match="outside its buffers"):
        program(x=normal(64)).numpy()


@pytest.mark.parametrize("way", ["block", "grid"])
def test_an_overrun_within_a_persistent_kernel_is_reported(way):
    g = graphc.Graph()
    xs, w = g.input("xs", (3, 8, 32)), g.input("w", (32, 32))
    last, _ = graphc.scan(
        lambda h, x: (graphc.softmax(graphc.tanh(h @ w + x) @ w), None), xs[0], xs
    )
    program = graphc.compile(last, on="emulator")
    with running_loops(way):
        code = program.plan().kernels[-1].code
    first_own = r"(\* const \w+ = gc::place<float>\([^;]+, 256\));"
    code.source, count = re.subn(first_own, r"\1 + 4;", code.source, count=1)
    assert count
    with pytest.raises(graphc.Error, match="outside its buffers"):
        program(xs=normal(3, 8, 32), w=normal(32, 32)).numpy()
