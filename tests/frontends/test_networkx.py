import networkx as nx
import numpy as np
import pytest

import graphc


def declared(kind=nx.DiGraph):
    G = kind()
    G.add_node("y", op="matmul")
    G.add_node("x", op="input", shape=("batch", 2), dtype="float32")
    G.add_node("w", op="param", shape=(2, 1), init="ones")
    G.add_edge("w", "y", slot=1)
    G.add_edge("x", "y", slot=0)
    return G


def value(G, name):
    return graphc.compile(graphc.from_networkx(G)[name], on="cpu")(x=[[1, 2]]).numpy()


def test_slots_single_operands_and_numbers():
    G = declared(nx.MultiDiGraph)
    G.add_node("squared", op="multiply")
    G.add_edges_from([("y", "squared", {"slot": 0}), ("y", "squared", {"slot": 1})])
    G.add_node("byte", op="astype", dtype="int8")
    G.add_edge("squared", "byte")
    G.add_node("two", op="constant", value=2)
    G.add_node("less", op="subtract")
    G.add_edges_from([("byte", "less", {"slot": 1}), ("two", "less", {"slot": 0})])
    G.add_node("half", op="divide", **{"in": ["less", 2]})
    np.testing.assert_array_equal(value(G, "less"), np.int8([[-7]]), strict=True)
    assert value(G, "half") == -3.5


def test_an_export_holds_plain_attributes_and_the_present_weights():
    g = graphc.from_networkx(declared(), seed=5)
    g.params["w"] = [[3], [4]]
    noisy = (g["y"] + graphc.random.uniform(g, ())).named("noisy").named("again")
    G = g.to_networkx()
    assert G.nodes["x"] == {"op": "input", "shape": ("batch", 2), "dtype": "float32"}
    assert list(G.in_edges("y", data="slot")) == [("x", "y", 0), ("w", "y", 1)]
    assert 11 < value(G, "again") == graphc.compile(noisy, on="cpu")(x=[[1, 2]]).numpy()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda G: G.edges["w", "y"].clear(),
            r"node 'y' \(matmul\): its edges need the slots \[0, 1\]",
        ),
        (lambda G: G.remove_edge("w", "y"), "node 'y' .* missing a required argument"),
        (lambda G: G.add_edge("y", "x"), "cycle: y -> x -> y"),
        (lambda G: G.add_edge("y", "z"), "node 'z' .* needs an op"),
        (lambda G: G.add_node("y", op="matmull"), "did you mean 'matmul'"),
        (lambda G: G.add_node("x", shpae=()), "did you mean 'shape'"),
        (lambda G: G.add_node("w", shape=(3, 1)), "node 'y' .* inner sizes differ"),
    ],
)
def test_mistakes(spoil, message):
    spoil(G := declared())
    with pytest.raises(graphc.Error, match=rf"test_networkx.py:\d+: .*{message}"):
        graphc.from_networkx(G)


def test_the_internal_ops_of_an_optimizer_are_left_out():
    g = graphc.Graph()
    table = g.param("table", np.arange(8, dtype="float32").reshape(4, 2))
    loss = table[g.input("ids", ("batch",), "int32")].sum().named("loss")
    graphc.optim.SGD(0.1, momentum=0.9).minimize(loss)
    copy = graphc.from_networkx(g.to_networkx())
    assert float(graphc.compile(copy["loss"], on="cpu")(ids=[0, 3, 3])) == 27
    graphc.optim.SGD().minimize(loss)[table].named("new table")
    with pytest.raises(graphc.Error, match="needs an internal op"):
        g.to_networkx()
