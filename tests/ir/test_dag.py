import networkx as nx
import numpy as np
import pytest

import graphc
from graphc.ir.dag import Computation
from graphc.ops.creation import Input


def square_plus_one():
    x = graphc.Graph().input("x", ("n",))
    return Computation(x.graph.dag, ((x * x + 1).node,))


def test_operands_are_edges_keyed_by_slot():
    dag = square_plus_one().dag
    assert isinstance(dag.nx, nx.MultiDiGraph)
    assert list(dag.nx.in_edges(1, keys=True)) == [(0, 1, 0), (0, 1, 1)]


def test_the_text_form():
    lines = str(square_plus_one()).splitlines()
    assert lines[1] == "%1: float32[n] = multiply(%0, %0)"
    assert lines[-2:] == ["%5: float32[n] = add(%1, %4)", "return %5"]


def test_the_verifier_sees_a_wrong_type():
    computation = square_plus_one()
    computation.verify()
    computation.dag.replace_op(0, Input("x", (3,), np.dtype("float32")))
    with pytest.raises(AssertionError, match="not float32"):
        computation.verify()
