"""Files that exporters wrote, against ONNX Runtime. They skip without PyTorch or a download."""

import warnings

import numpy as np
import pytest

import graphc
from graphc import nn, optim
from tests.helpers import integers, normal
from tests.onnx_import.models import assert_agrees

pytestmark = pytest.mark.slow
CPU_AND_GPU = pytest.mark.parametrize("on", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def sentences(batch, tokens):
    ids = integers(1000, 30000, batch, tokens, dtype="int64")
    mask = np.arange(tokens) < integers(1, tokens + 1, batch, 1)
    return {"input_ids": ids, "attention_mask": mask.astype("int64"), "token_type_ids": ids % 2}


@pytest.mark.parametrize("dynamic", [None, True], ids=["exact", "dynamic"])
def test_minilm(minilm, dynamic):
    sizes = [(1, 1), (1, 128), (3, 17), (8, 64), (1, 512)]
    g = assert_agrees(minilm, [sentences(*each) for each in sizes], dynamic=dynamic)
    assert g["last_hidden_state"].shape == ("batch_size", "sequence_length", 384)


def test_minilm_is_fine_tuned_on_two_contexts(minilm):
    g = graphc.load(minilm, sizes={"batch_size": "batch"})
    logits = nn.dense(g["last_hidden_state"][:, 0], 2, init="zeros")
    loss = nn.cross_entropy(logits, g.input("label", ("batch",), "int32"))
    step = graphc.compile(loss, updates=optim.SGD(0.02).minimize(loss), on="cpu/2", parallel="data")
    before = g.params["embeddings.LayerNorm.weight"].numpy()
    losses = [float(step(sentences(4, 8), label=[0, 1, 1, 0])) for _ in range(4)]
    assert losses == sorted(set(losses), reverse=True)
    assert (g.params["embeddings.LayerNorm.weight"].numpy() != before).any()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture(params=["torchscript", "dynamo"])
def export(request, torch, tmp_path):
    """Writes a module of one input, `x`, of which some axes may vary."""
    is_dynamo = request.param == "dynamo"
    if is_dynamo:
        pytest.importorskip("onnxscript")

    def write(module, example, varying):
        sizes = {"dynamic_shapes": [varying]} if is_dynamo else {"dynamic_axes": {"x": varying}}
        with warnings.catch_warnings(action="ignore"):
            arguments = module.eval(), (torch.tensor(example),), str(tmp_path / "model.onnx")
            torch.onnx.export(*arguments, input_names=["x"], dynamo=is_dynamo, **sizes)
        return tmp_path / "model.onnx"

    return write


def classifier(torch, kind, **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(num_labels=10, **settings)

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, f"{kind}ForImageClassification")(config)

        def forward(self, x):
            return self.model(x).logits

    return Logits()


@CPU_AND_GPU
def test_a_resnet(torch, export, on):
    model = classifier(
        torch, "ResNet", embedding_size=16, hidden_sizes=[32, 64, 128], depths=[2, 1, 1]
    )
    model.train()(torch.randn(4, 3, 32, 32))  # gives the norms statistics of their own
    path = export(model, normal(2, 3, 64, 64), {0: "batch", 2: "height", 3: "width"})
    assert_agrees(path, [{"x": normal(*shape)} for shape in [(1, 3, 64, 64), (3, 3, 49, 70)]], on)


@CPU_AND_GPU
def test_a_vision_transformer(torch, export, on):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "image_size": 48, "patch_size": 8}
    model = classifier(torch, "ViT", num_hidden_layers=2, num_attention_heads=4, **sizes)
    path = export(model, normal(2, 3, 48, 48), {0: "batch"})
    assert_agrees(path, [{"x": normal(batch, 3, 48, 48)} for batch in (1, 3)], on)


@CPU_AND_GPU
def test_an_lstm(torch, export, on, request):
    if request.node.callspec.params["export"] == "dynamo" and torch.__version__ < "2.13":
        pytest.skip("older versions of this exporter fix the number of steps")
    model = torch.nn.LSTM(12, 32, num_layers=2, batch_first=True, bidirectional=True)
    path = export(model, normal(2, 7, 12), {0: "batch", 1: "time"})
    assert_agrees(path, [{"x": normal(*shape, 12)} for shape in [(1, 7), (3, 20)]], on)


def test_a_masked_assignment(torch, tmp_path):
    class Filling(torch.nn.Module):
        def forward(self, x, values):
            return x.masked_scatter(x[..., :1] > 0, values)

    x, values, path = normal(2, 3, 4), normal(6, 4), tmp_path / "model.onnx"
    names = {"input_names": ["x", "v"], "dynamic_axes": {"x": {1: "time"}, "v": {0: "count"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Filling(), (torch.tensor(x), torch.tensor(values)), path, dynamo=False, **names
        )
    feeds = [
        {"x": x, "v": values},
        {"x": -abs(x), "v": values[:0]},
        {"x": normal(2, 5, 4), "v": normal(10, 4)},
    ]
    g = assert_agrees(path, feeds)
    with pytest.raises(graphc.Error, match="out of range"):
        graphc.compile(list(g.outputs.values()), on="cpu")(x=abs(x), v=values[:5])[0].numpy()
