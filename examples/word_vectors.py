"""Learns word vectors from a text file, by skip-gram with negative sampling, and prints neighbours.

python examples/word_vectors.py TEXT [WORD...]
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import graphc
from graphc import nn, optim

WIDTH, WINDOW, NEGATIVES, BATCH, STEPS_A_CALL = 64, 4, 5, 1024, 50

if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
    sys.exit(__doc__)
text = re.findall(r"[^\W\d_]+", Path(sys.argv[1]).read_text("utf-8-sig", "replace").casefold())
counts = {word: count for word, count in Counter(text).most_common() if count >= 3}
if len(counts) < 2:
    sys.exit(f"{sys.argv[1]} has too few words that occur three times or more")
words, numbers = list(counts), {word: number for number, word in enumerate(counts)}
tokens = np.array([numbers[word] for word in text if word in numbers])

g = graphc.Graph()
centre = g.input("centre", (BATCH,), "int32")
others = g.input("others", (BATCH, 1 + NEGATIVES), "int32")
vectors = nn.embedding(centre, len(words), WIDTH, init={"op": "normal", "std": 0.01}, name="words")
contexts = nn.embedding(others, len(words), WIDTH, init="zeros", name="contexts")
scores = graphc.sum(vectors[:, None] * contexts, -1)
is_neighbour = graphc.broadcast_to(g.arange(1 + NEGATIVES) == 0, scores.shape)
loss = nn.binary_cross_entropy_with_logits(scores, is_neighbour)
step = graphc.compile(loss, updates=optim.Adagrad(0.1).minimize(loss))  # touches only the rows seen

# Frequent words say little, so they are drawn less often than they occur.
rng, shares = np.random.default_rng(0), np.array(list(counts.values())) / len(tokens)
noise, shape = shares**0.75 / np.sum(shares**0.75), (STEPS_A_CALL, BATCH)
for _ in range(4 + 20 * len(tokens) // (STEPS_A_CALL * BATCH)):
    kept = tokens[rng.random(len(tokens)) ** 2 * shares[tokens] < max(1e-3, shares.min())]
    places = rng.integers(len(kept), size=shape)
    near = (places + rng.choice([-1, 1], shape) * rng.integers(1, WINDOW + 1, shape)) % len(kept)
    drawn = rng.choice(len(words), (*shape, NEGATIVES), p=noise)
    losses = step.loop(centre=kept[places], others=np.concatenate([kept[near, None], drawn], -1))
print(f"{len(words)} words, loss {losses.numpy().mean():.3f}", file=sys.stderr)

table = g.params["words.weight"].numpy()
table /= np.linalg.norm(table, axis=1, keepdims=True)
for word in [word.casefold() for word in sys.argv[2:]] or words[len(words) // 20 :][:10]:
    if word in numbers:
        nearest = np.argsort(-table @ table[numbers[word]])[1:6]
        print(f"{word}: {' '.join(words[number] for number in nearest)}")
    else:
        print(f"{word}: not among the words that occur three times or more")
