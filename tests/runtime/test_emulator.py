"""The emulator catches the faults that it exists to catch."""

import pytest

import graphc
from tests.helpers import assert_close, normal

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
        ("int stage = 0;", "int stage = 0; if (threadIdx.x == 0) __syncwarp();", "for ever"),
    ],
)
def test_faults_are_reported(old, new, message):
    with pytest.raises(graphc.Error, match=message):
        run_with(replace(old, new))
