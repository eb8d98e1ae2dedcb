"""python -m benchmarks.perplexity [MODEL]: what quantization costs a language model.

The text is the start of the Python Language Reference's topics, as `pydoc` has them.
"""

from __future__ import annotations

import math
import sys
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

import graphc
from examples import llama

_WINDOWS, _WINDOW = 8, 512
_FORMATS = [(None, 0), (8, 64), (4, 32), (4, 64), (4, 128)]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    folder, text = llama.fetch(name), "\n".join(topics[key] for key in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(folder).encode(" ".join(text.split()[:4000]))
    windows = np.reshape(tokens[: _WINDOWS * (_WINDOW + 1)], (_WINDOWS, 1, -1))
    for bits, group_size in _FORMATS:
        with graphc.Graph() as g:
            loss = llama.configured(folder, dtype="float32").loss(g, (1, _WINDOW))
            llama.load_weights(g, folder, bits, group_size)
            program = graphc.compile(loss)
            losses = [float(program(tokens=x[:, :-1], targets=x[:, 1:])) for x in windows]
            megabytes = sum(x.nbytes for x in g.params.values()) / 1e6
        label = f"int{bits} in groups of {group_size}" if bits else "float32"
        print(f"{label:24} {megabytes:6.0f} MB  {math.exp(np.mean(losses)):.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
