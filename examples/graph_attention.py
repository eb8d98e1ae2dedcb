"""A graph attention network that finds the communities of a graph from a few labelled nodes."""

import networkx as nx
import numpy as np

import graphc
from graphc import nn, optim

GROUPS, MEMBERS, HEADS = 4, 100, 4
NODES = GROUPS * MEMBERS


def attend(x, source, target, units):
    """Each node takes a weighted mean of its neighbours, by a softmax over its incoming edges."""
    h = nn.dense(x, HEADS * units, bias=False).reshape(NODES, HEADS, units)
    scores = graphc.leaky_relu(nn.dense(h, 1)[source] + nn.dense(h, 1)[target], 0.2)
    nothing = x.graph.zeros((NODES, HEADS, 1))
    peaks = graphc.stop_gradient((nothing - np.inf).at[target].max(scores))
    weights = graphc.exp(scores - peaks[target])
    return graphc.zeros_like(h).at[target].add(weights * h[source]) / nothing.at[target].add(
        weights
    )


rng, group = np.random.default_rng(0), np.arange(NODES) // MEMBERS
links = nx.planted_partition_graph(GROUPS, MEMBERS, 0.1, 0.005, seed=0).to_directed()
edges = np.array([*links.edges, *((node, node) for node in links)])
features = rng.normal(size=(NODES, 16)) + np.eye(16)[group]  # too noisy to tell a node by
is_known = rng.random(NODES) < 0.2

g = graphc.Graph()
x = g.input("features", (NODES, 16))
source, target = graphc.unstack(g.input("edges", ("edges", 2), "int32"), 1)
hidden = graphc.elu(attend(x, source, target, 8)).reshape(NODES, -1)
logits = attend(hidden, source, target, GROUPS).mean(1)
loss = nn.cross_entropy(logits, np.where(is_known, group, -1), ignore_index=-1)

step = graphc.compile(loss, updates=optim.Adam(0.01).minimize(loss))
step.loop(50, features=features, edges=edges)
guesses = graphc.argmax(logits, 1).eval(features=features, edges=edges)
print(f"accuracy on the other nodes: {(guesses == group)[~is_known].mean():.3f}")
