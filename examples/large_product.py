"""Fill two matrices with normal numbers on the device, and multiply them.

python examples/large_product.py [ROWS INNER]
"""

import sys
import time

import graphc

rows, inner = map(int, sys.argv[1:] or (2000, 40000))
g = graphc.Graph()
fill = graphc.compile(
    {"a": graphc.random.normal(g, (rows, inner)), "b": graphc.random.normal(g, (inner, rows))}
)
multiply = graphc.compile(g.input("a", (rows, inner)) @ g.input("b", (inner, rows)))

matrices = fill()
multiply(matrices).sync()  # the first call compiles
start = time.perf_counter()
product = multiply(matrices).sync()
seconds = time.perf_counter() - start

exact = matrices["a"][0].numpy().astype("float64") @ matrices["b"].numpy()
error = ((product[0].numpy() - exact) ** 2).sum() ** 0.5 / (exact**2).sum() ** 0.5
teraflops = 2e-12 * rows**2 * inner / seconds
print(f"{seconds * 1e3:.2f} ms on {multiply.contexts[0]}: {teraflops:.2f} TFLOP/s")
print(f"relative error of the first row: {error:.1e}")
