import numpy as np
import pytest

import graphc
from tests.helpers import run_python

pytestmark = pytest.mark.gpu


def slow_program():
    x = graphc.random.uniform(graphc.Graph(), (8192, 8192))
    return graphc.compile(graphc.mean(x @ x @ x @ x @ x), on="cuda:0")


def test_a_call_returns_at_once_and_a_read_waits_only_for_its_own_result():
    slow = slow_program()
    slow().sync()
    early = graphc.array([1.0, 2.0], on="cuda:0")
    late = slow()
    assert early.numpy().tolist() == [1, 2]
    assert not late.ready()
    assert float(late) == pytest.approx(8192**4 / 32, rel=0.01)


def test_close_gives_memory_back():
    (context,) = graphc.contexts("cuda:0")
    with slow_program() as program:
        program().sync()
        scratch = program.plan().scratch_bytes
        assert context.pooled_bytes >= scratch > 1 << 28
    assert context.pooled_bytes < 1 << 28


def test_running_out_of_memory_leaves_the_context_usable(monkeypatch):
    g = graphc.Graph()
    with pytest.raises(graphc.Error, match=r"needs 4096\.0 GiB on cuda:0, whose memory limit"):
        graphc.compile(g.ones(1 << 40), on="cuda:0")()
    monkeypatch.setattr(graphc.contexts("cuda:0")[0], "memory_limit", None)
    with pytest.raises(graphc.Error, match=r"has no room for 4096\.0 GiB"):
        graphc.compile(g.ones(1 << 40), on="cuda:0")()
    np.testing.assert_array_equal(graphc.compile(g.ones(3), on="cuda:0")(), [1, 1, 1])


def test_exit_is_silent_with_work_in_flight_from_other_threads():
    script = """
        import threading, numpy as np, graphc
        kept = []
        def work():
            g = graphc.Graph()
            x, i = g.param("x", np.ones((2048, 2048), "float32")), g.input("i", (), "int32")
            program = graphc.compile((x @ x)[i], updates={x: x / 2}, on="cuda:0")
            kept.extend([program, program(i=0), program(i=1)])
        thread = threading.Thread(target=work)
        thread.start(), thread.join(), work()
    """
    done = run_python(script=script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
