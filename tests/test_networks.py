"""ResNet and GPT-2 against PyTorch: with their published weights, and with random ones on a GPU."""

from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

import graphc
from benchmarks import models
from examples import gpt2, resnet
from graphc import nn
from tests.helpers import (
    EXAMPLES,
    assert_close,
    integers,
    normal,
    row_writes_of,
    run_python,
    to_numpy,
)

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
TINY = gpt2.GPT2(vocab_size=101, n_positions=32, n_embd=32, n_layer=2, n_head=2)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def published(read, model):
    try:
        return read(model)
    except (ImportError, OSError) as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def joined(gradients, names):
    return np.concatenate([np.asarray(gradients[name], "float64").ravel() for name in names])


def compare(ours, theirs):
    """Each gives the logits, and the gradients by name, in a dtype."""
    (logits, exact), (_, rounded) = theirs("float64"), theirs("float32")
    our_logits, gradients = ours("float64")
    assert_close(our_logits, logits, 1e-9)
    assert_close(joined(gradients, exact), joined(exact, exact), 1e-9)
    our_logits, gradients = ours("float32")
    assert_close(our_logits, logits, 1e-4)
    errors = [np.linalg.norm(joined(x, exact) - joined(exact, exact)) for x in (gradients, rounded)]
    assert errors[0] <= 3 * errors[1]


def with_gradients(logits, loss, on, **options):
    g = logits.graph
    names = [name for name in g.params if g.variables[name].trainable]
    gradients = dict(zip(names, graphc.grad(loss, [g[name] for name in names]), strict=True))
    return graphc.compile([logits, gradients], on=on, **options)


def torch_resnet(torch, p, x, training):
    f = torch.nn.functional

    def unit(x, conv, norm, stride=1):
        weight = p[f"{conv}.weight"]
        y = f.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return f.batch_norm(y, *(p[f"{norm}.{key}"] for key in keys), training)

    x = f.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted(name.removesuffix(".conv1.weight") for name in p if ".conv1." in name):
        stride, count = (
            2 if block[-1] == "0" != block[5] != "1" else 1,
            2 + (f"{block}.conv3.weight" in p),
        )
        y = x
        for n in range(1, count + 1):
            y = unit(
                y.relu() if n > 1 else y,
                f"{block}.conv{n}",
                f"{block}.bn{n}",
                stride if n == count - 1 else 1,
            )
        if f"{block}.downsample.0.weight" in p:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return f.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])


def random_resnet():
    g = graphc.Graph()
    resnet.resnet(g.input("images", (1, 3, 64, 64)))
    return {name: x.numpy().T if name == "fc.weight" else x.numpy() for name, x in g.params.items()}


@pytest.mark.parametrize(
    ("model", "on", "training"),
    [
        pytest.param("timm/resnet18.a1_in1k", "cpu", True, marks=SLOW),
        pytest.param("timm/resnet50.a1_in1k", "cpu", False, marks=SLOW),
        pytest.param(None, "cuda:0", False, marks=GPU),
    ],
)
def test_resnets_equal_pytorchs(model, on, training, torch):
    weights = published(resnet.read_weights, model) if model else random_resnet()
    images, labels = normal(2, 3, 64, 64), np.array([3, 977])

    def ours(dtype):
        logits = resnet.with_weights(graphc.Graph().input("images", images.shape, dtype), weights)
        program = with_gradients(logits, nn.cross_entropy(logits, labels), on, training=training)
        results, gradients = to_numpy(program(images=images))
        return results, gradients | {"fc.weight": gradients["fc.weight"].T}

    def theirs(dtype):
        p = {name: torch.tensor(x.astype(dtype)) for name, x in weights.items()}
        trained = {
            name: x.requires_grad_() for name, x in p.items() if name.endswith(("weight", "bias"))
        }
        logits = torch_resnet(torch, p, torch.tensor(images.astype(dtype)), training)
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
        return logits.detach().numpy(), {name: x.grad.numpy() for name, x in trained.items()}

    compare(ours, theirs)


@pytest.mark.parametrize(
    ("model", "on"),
    [
        (TINY, "emulator"),
        pytest.param("distilbert/distilgpt2", "cpu", marks=SLOW),
        pytest.param(gpt2.GPT2(n_layer=2), "cuda:0", marks=GPU),
    ],
    ids=["tiny", "published", "random"],
)
def test_gpt2_equals_pytorchs(model, on, torch):
    transformers = pytest.importorskip("transformers")
    config, g = (
        published(gpt2.configured, model) if isinstance(model, str) else model,
        graphc.Graph(),
    )
    config.logits_and_loss(g)
    if isinstance(model, str):
        gpt2.load_weights(g, model)
    tokens, targets = integers(0, config.vocab_size, 2, 2, 20, dtype="int64")

    def ours(dtype):
        program = with_gradients(*config.logits_and_loss(graphc.Graph(), dtype=dtype), on)
        program.graph.params.update(g.params)
        return to_numpy(program(tokens=tokens, targets=targets))

    def theirs(dtype):
        settings = transformers.GPT2Config(**asdict(config), bos_token_id=0, eos_token_id=0)
        peer = transformers.GPT2LMHeadModel(settings).to(getattr(torch, dtype)).eval()
        peer.transformer.load_state_dict(
            {name: torch.tensor(x.numpy()) for name, x in g.params.items()}
        )
        logits = peer(torch.tensor(tokens)).logits
        torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), torch.tensor(targets).flatten()
        ).backward()
        return logits.detach().numpy(), {
            name: x.grad.numpy() for name, x in peer.transformer.named_parameters()
        }

    compare(ours, theirs)


@pytest.mark.parametrize(
    ("model", "shape", "rate", "on"),
    [
        (TINY, (4, 32), 1e-3, "cpu"),
        # At the higher rate this one is chaotic, and PyTorch does not track its own float32 curve.
        pytest.param(gpt2.GPT2(n_layer=4), (4, 256), 1e-4, "cuda:0", marks=GPU),
    ],
    ids=["tiny", "large"],
)
def test_a_mixed_precision_loss_curve_tracks_pytorchs(model, shape, rate, on, torch):
    from benchmarks.gpt2 import torch_step

    tokens = integers(0, 100, *shape, dtype="int64")
    targets, step = tokens * 7 % 100, models.gpt2_step(on, model, *shape, rate)
    peer = torch_step(
        model, step.graph, *(torch.tensor(x, device=on) for x in (tokens, targets)), False, rate
    )
    losses = np.array(
        [(float(step(tokens=tokens, targets=targets)), float(peer())) for _ in range(20)]
    )
    assert losses[-1, 1] < 0.85 * losses[0, 1]
    assert_close(losses[:, 0], losses[:, 1], 1e-2)


def test_generating_with_a_cache_compiles_twice_and_changes_nothing(device):
    g, prompt = graphc.Graph(), [5, 17, 3, 99, 42, 7]
    sampler, (logits, _) = TINY.sampler(g, 0, on=device), TINY.logits_and_loss(g)
    g.params["wpe.weight"] = normal(32, 32)
    tokens = prompt + gpt2.generate(sampler, prompt, 9)
    likeliest = graphc.compile(logits, on="cpu")(tokens=[tokens]).numpy()[0].argmax(-1)
    assert tokens[6:] == likeliest[5:-1].tolist()
    assert len(set(tokens[6:])) > 4
    assert len(sampler._runner._loaded) == 2
    assert sum(row_writes_of(sampler.plan(count=1))) == 4


@SLOW
def test_the_gpt2_example_generates_and_fine_tunes(tmp_path):
    published(gpt2.configured, model := "distilbert/distilgpt2")
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy compiler. ")
    command = (
        EXAMPLES / "gpt2.py",
        "The quick brown fox jumps over the",
        "--model",
        model,
        "--temperature",
        0,
    )
    before, after = (
        run_python(*command, "--tokens", 2, *more) for more in ((), ("--train", text, "--steps", 4))
    )
    assert "compiler" not in before.stdout
    assert after.stdout == "The quick brown fox jumps over the lazy compiler\n", after.stderr


@SLOW
def test_the_resnet_example_classifies_an_image(tmp_path):
    published(resnet.read_weights, model := "timm/resnet18.a1_in1k")
    across, down = np.meshgrid(*[np.arange(256)] * 2)
    Image.fromarray((across // 32 + down // 32) % 2 == 0).save(tmp_path / "board.png")
    done = run_python(EXAMPLES / "resnet.py", tmp_path / "board.png", "--model", model)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[1:3] == ["class", "918"], "a crossword puzzle"
