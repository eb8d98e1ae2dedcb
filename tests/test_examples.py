import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import EXAMPLES, run_python

# Each runs on the default context, which on a GPU host is the GPU.
pytestmark = pytest.mark.parametrize("host", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])


def output_of(*arguments):
    done = run_python(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_mnist(host):
    on = {"any": "cpu", "gpu": "cuda:0"}[host]
    done = run_python("-m", "graphc", "train", EXAMPLES / "mnist.yaml", "--on", on, "--json")
    assert "epoch 10/10: 100%" in done.stderr
    assert json.loads(done.stdout)["holdout"]["accuracy"] >= 0.90


def test_vector_add(host):
    output = output_of(EXAMPLES / "vector_add.py")
    assert "__global__" in output
    assert f"[1. 2. 3. 4. 5.] on {'cuda' if host == 'gpu' else ''}" in output


def test_networkx_model(host):
    assert output_of(EXAMPLES / "networkx_model.py") == "weights: [2. 6. 5. 3. 1.]\n"


def test_two_contexts(host):
    output = output_of(EXAMPLES / "two_contexts.py", {"any": "cpu/2", "gpu": "cuda:0/2"}[host], 64)
    assert [float(line.split()[-1]) > 0 for line in output.splitlines()[1:]] == [True] * 6


def test_large_product(host):
    sizes = {"any": (50, 1000), "gpu": ()}[host]
    assert float(output_of(EXAMPLES / "large_product.py", *sizes).split()[-1]) <= 1e-6


def test_four_against_nine(host):
    assert float(output_of(EXAMPLES / "four_against_nine.py").split()[-1]) <= 0.08


@pytest.mark.parametrize(("name", "most"), [("digits", 0.12), ("speakers", 0.05)])
@pytest.mark.slow
def test_reservoirs(name, most, host):
    assert float(output_of(EXAMPLES / f"reservoir_{name}.py").split()[-1]) <= most


def test_deep_belief_net(host, tmp_path):
    hidden, most = {"any": (256, 0.03), "gpu": (4096, 0.012)}[host]
    output = output_of(EXAMPLES / "deep_belief_net.py", hidden, tmp_path / "filters.png")
    *layers, features = (line.partition(": ")[2] for line in output.splitlines())
    errors = [list(map(float, layer.split())) for layer in layers]
    assert errors[0][4] <= most
    assert [each[4] < each[0] for each in errors] == [True] * 3
    assert features == f"(5000, {hidden // 8})"
    with Image.open(tmp_path / "filters.png") as picture:
        assert (picture.size, picture.getextrema()[1] - picture.getextrema()[0] > 200) == (
            (280, 280),
            True,
        )


@pytest.mark.slow
def test_own_cell(host):
    output = output_of(EXAMPLES / "own_cell.py")
    assert "persistent loop of 29 steps" in output
    assert float(output.split()[-1]) >= 0.85


def test_word_vectors(host, tmp_path):
    topics = [
        ["cat", "dog", "fox", "hen", "owl", "ape"],
        ["red", "tan", "blue", "pink", "grey", "teal"],
    ]
    rng, text = np.random.default_rng(0), tmp_path / "text.txt"
    text.write_text(".\n".join(" ".join(rng.choice(topics[n % 2], 1000)) for n in range(4)))
    lines = output_of(EXAMPLES / "word_vectors.py", text, "Cat", "red", "zebra").splitlines()
    assert [set(line.replace(":", "").split()) for line in lines[:2]] == list(map(set, topics))
    assert lines[2].startswith("zebra: not among")


def test_custom_ops(host):
    *_, first, _, last = output_of(EXAMPLES / "custom_ops.py").split()
    assert float(last) < float(first) / 20


def test_graph_attention(host):
    assert float(output_of(EXAMPLES / "graph_attention.py").split()[-1]) >= 0.9


def test_mixture_of_experts(host):
    _, imbalance, _, accuracy = output_of(EXAMPLES / "mixture_of_experts.py").split()
    assert float(imbalance) < 1.5 and float(accuracy) >= 0.9  # 1 is even, and 4 two experts


@pytest.mark.slow
def test_diffusion(host, tmp_path):
    steps = {"any": 1000, "gpu": 3000}[host]
    output_of(EXAMPLES / "diffusion.py", steps, tmp_path / "digits.png")
    with Image.open(tmp_path / "digits.png") as picture:
        samples = (
            np.asarray(picture, float).reshape(10, 28, 10, 28).swapaxes(1, 2).reshape(10, 10, 784)
        )
    data = np.load(EXAMPLES / "data" / "mnist_5k.npz")
    means = np.stack([data["image"][data["digit"] == n].mean(0).ravel() for n in range(10)])
    nearest = np.square(samples[:, :, None] - means).sum(-1).argmin(-1)
    assert (nearest == np.arange(10)[:, None]).mean() >= 0.6


@pytest.mark.slow
def test_cartpole(host):
    assert int(output_of(EXAMPLES / "cartpole.py").split()[-1]) >= 200


@pytest.mark.slow
def test_pytorch_model(host):
    pytest.importorskip("torch")
    lines = output_of(EXAMPLES / "pytorch_model.py").splitlines()
    first, second = (float(line.split()[-1]) for line in lines)
    assert 0.8 <= first < second
