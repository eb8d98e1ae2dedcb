"""The smallest program: add two vectors, and show the CUDA that does it."""

import numpy as np

import graphc

g = graphc.Graph()
add = graphc.compile(g.input("a", ("n",)) + g.input("b", ("n",)))

print(add.plan(n=1000).kernels[0].source)
print(add(a=np.arange(1000), b=np.ones(1000))[:5], "on", add.contexts[0])
