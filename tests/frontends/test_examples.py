"""The model files in examples/ that are made of blocks."""

import os

import numpy as np
import pytest

import graphc
from tests.helpers import EXAMPLES, assert_close, integers, normal

FASHION = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")


def published(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{model} cannot be fetched: {error}")


def count(g):
    return sum(each.type.count for each in g.variables.values() if each.trainable)


def train(g, data=None, **options):
    return graphc.train(g, data, progress=False, **{"on": "cpu"} | options)


def test_resnet50_has_the_published_params_and_runs():
    g = graphc.load(EXAMPLES / "resnet50.yaml")
    assert count(g) == 25_557_032
    assert g["layer2.0.downsample.0.weight"].shape == (512, 256, 1, 1)
    assert g["layer4"].shape == ("batch", 2048, 7, 7)
    small = graphc.load(EXAMPLES / "resnet50.yaml", {"width": 2, "side": 32, "classes": 5})
    logits = graphc.compile(small["logits"], on="cpu")(image=normal(2, 3, 32, 32)).numpy()
    assert (logits.shape, np.isfinite(logits).all()) == ((2, 5), True)


@pytest.mark.slow
def test_resnet50_computes_what_pytorch_does_with_timms_weights():
    torch, weights = pytest.importorskip("torch"), published("timm/resnet50.a1_in1k")
    f, p = torch.nn.functional, pytest.importorskip("safetensors.torch").load_file(weights)

    def unit(x, conv, norm, stride=1):
        w = p[f"{conv}.weight"]
        x = f.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return f.batch_norm(x, *(p[f"{norm}.{key}"] for key in keys))

    image = normal(2, 3, 64, 64)
    x = f.max_pool2d(unit(torch.from_numpy(image), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for layer, blocks in enumerate([3, 4, 6, 3], 1):
        for block in range(blocks):
            at, stride = f"layer{layer}.{block}.", 2 if layer > 1 and block == 0 else 1
            y = unit(x, at + "conv1", at + "bn1").relu()
            y = unit(unit(y, at + "conv2", at + "bn2", stride).relu(), at + "conv3", at + "bn3")
            x = x if block else unit(x, at + "downsample.0", at + "downsample.1", stride)
            x = (x + y).relu()
    expected = f.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])
    (g := graphc.load(EXAMPLES / "resnet50.yaml", {"side": 64})).restore(weights)
    assert_close(graphc.compile(g["logits"], on="cpu")(image=image), expected, 1e-4)


def test_gpt_has_the_published_params_and_learns_to_count():
    g = graphc.load(EXAMPLES / "gpt.yaml")
    assert (count(g), g["h.3.attn.c_attn.weight"].shape) == (124_439_808, (768, 2304))
    args = {"layers": 1, "width": 32, "heads": 2, "vocabulary": 11, "positions": 8}
    tokens = (integers(0, 11, 64, 1) + np.arange(6)) % 11
    g, data = (
        graphc.load(EXAMPLES / "gpt.yaml", args),
        {"tokens": tokens, "targets": (tokens + 1) % 11},
    )
    train(g, data, optimizer=graphc.optim.Adam(0.01), epochs=4)
    assert graphc.compile(g["next"])(tokens=[[8, 9, 10]]).numpy().tolist() == [[9, 10, 0]]


def test_gpt_needs_less_memory_if_its_layers_are_recomputed():
    def peak_bytes(recompute):
        args = {"layers": 3, "width": 32, "heads": 2, "vocabulary": 11, "recompute": recompute}
        loss = graphc.load(EXAMPLES / "gpt.yaml", args)["loss"]
        step = graphc.compile(loss, updates=graphc.optim.SGD().minimize(loss), on="cpu")
        return step.plan(batch=8, time=128).peak_bytes

    assert peak_bytes(True) < 0.7 * peak_bytes(False)


@pytest.mark.slow
def test_gpt_computes_what_transformers_does_with_the_published_weights():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    g, tokens = graphc.load(EXAMPLES / "gpt.yaml"), integers(0, 50257, 1, 9, dtype="int64")
    unmatched = g.restore(published("openai-community/gpt2"), strict=False)
    assert sorted(unmatched) == sorted(f"h.{number}.attn.bias" for number in range(12))
    peer = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    expected = peer(torch.from_numpy(tokens)).logits.detach()
    assert_close(graphc.compile(g["logits"], on="cpu")(tokens=tokens), expected, 1e-4)


def test_the_convnet_learns_digits():
    g = graphc.load(EXAMPLES / "convnet.yaml", {"channels": 4})
    data = {name: rows[:1600] for name, rows in np.load(g.train_options["data"]).items()}
    result = train(g, data, optimizer=graphc.optim.Adam(0.003), batch=32, epochs=3)
    assert result["holdout"]["accuracy"] > 0.85


def test_the_convnet_has_the_same_losses_with_its_dense_layer_split():
    data = {"image": integers(0, 256, 24, 784), "digit": integers(0, 10, 24)}
    options = {"batch": 8, "epochs": 2, "holdout": 0, "optimizer": graphc.optim.SGD(0.01)}
    alone, split = (
        graphc.load(EXAMPLES / "convnet.yaml", {"channels": 2, "split_dense": each})
        for each in (False, True)
    )
    losses = train(split, data, on="cpu/2", parallel="data", **options)["losses"]
    assert losses == pytest.approx(train(alone, data, **options)["losses"], rel=1e-5)
    assert [shard.shape for shard in split.params["hidden.weight"].shards] == [(196, 8)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("data", "least"), [(None, 0.95), (FASHION, 0.90)], ids=["mnist", "fashion"]
)
def test_the_convnet_on_a_gpu(data, least):
    if data and not os.path.isdir(data):
        pytest.skip("needs Debian's dataset-fashion-mnist, or its folder in $FASHION_MNIST")
    result = train(graphc.load(EXAMPLES / "convnet.yaml"), data, holdout=data, on="cuda:0")
    assert result["holdout"]["accuracy"] >= least
