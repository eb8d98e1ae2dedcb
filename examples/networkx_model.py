"""Linear regression, declared with networkx alone."""

import networkx as nx
import numpy as np

import graphc

G = nx.DiGraph()
G.add_node("x", op="input", shape=("batch", 5), dtype="float32")
G.add_node("target", op="input", shape=("batch", 1), dtype="float32")
G.add_node("w", op="param", shape=(5, 1), init="zeros")
G.add_node("y", op="matmul")
G.add_edge("x", "y", slot=0)
G.add_edge("w", "y", slot=1)
G.add_node("loss", op="half_squared_distance")
G.add_edge("y", "loss", slot=0)
G.add_edge("target", "loss", slot=1)

g = graphc.from_networkx(G)
step = graphc.compile(g["loss"], updates=graphc.optim.SGD(0.3).minimize(g["loss"]))

x = np.random.default_rng(0).integers(0, 2, (50, 5))
for _ in range(300):
    step(x=x, target=x @ [[2], [6], [5], [3], [1]])
print("weights:", g.params["w"].numpy().ravel().round(2))
