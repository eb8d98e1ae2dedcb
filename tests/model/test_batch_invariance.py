"""`batch_invariant=True`: a row has the same bits alone and among any others."""

import numpy as np
import pytest

import graphc
from examples.llama import Llama
from graphc import nn, optim
from tests.helpers import assert_close, integers, normal
from tests.kernels.test_skinny import skinny


def mlp(x):
    hidden = nn.layer_norm(nn.dense(x, 520, activation="gelu"))
    return graphc.softmax(nn.dense(hidden * hidden + 1, 72) * 3)


def convnet(x):
    y = graphc.relu(nn.conv2d(x, 16, 3, padding=1))
    y = nn.conv2d(nn.group_norm(y, 2), 16, 3, groups=16)
    return nn.dense(nn.global_avg_pool(nn.avg_pool2d(y, 2, stride=1)), 10)


def recurrent(x):
    return nn.lstm(x, 40)[0]


def batch_last(x):
    columns = x.T
    weights = x.graph.param("w", normal(24, x.shape[1], dtype=x.dtype))
    return graphc.concat(
        [weights @ columns, graphc.cumulative_sum(columns, axis=0)[-2:] / columns.sum(0)]
    ).T


def long_rows(x):
    return graphc.logsumexp(x, axis=-1)


MODELS = {
    mlp: (1096,),
    convnet: (3, 10, 10),
    recurrent: (3, 24),
    batch_last: (300,),
    long_rows: (70_001,),
}


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_a_row_alone_and_among_others(model, dtype, device):
    y = model(graphc.Graph().input("x", ("batch", *MODELS[model]), dtype))
    counts = (1, 3, 8, 65, *[3000] * (device == "cuda:0"))
    x = normal(counts[-1], *MODELS[model], dtype=dtype)
    x += 3 * (model is batch_last)
    results = []
    for count in counts if device != "emulator" else (1, 9):
        program = graphc.compile(y, on=device, batch_invariant=True)
        results.append(program(x=np.roll(x[:count], count // 2, 0)).numpy()[count // 2])
    assert all(each.tobytes() == results[0].tobytes() for each in results)
    assert_close(
        results[0],
        graphc.compile(y, on="cpu")(x=x[:1]).numpy()[0],
        1e-5 if dtype == "float32" else 4e-2,
    )


def test_with_a_dynamic_batch(device):
    y, x = (
        mlp(graphc.Graph().input("x", ("batch", 64), "bfloat16")),
        normal(20, 64, dtype="bfloat16"),
    )
    padded = graphc.compile(y, on=device, batch_invariant=True, dynamic={"batch": 130})
    exact = graphc.compile(y, on=device, batch_invariant=True)
    assert padded(x=x).numpy()[0].tobytes() == exact(x=x[:1]).numpy().tobytes()


@pytest.mark.parametrize(
    ("dtype", "bits", "head_dim"),
    [("bfloat16", None, 64), ("float16", 4, 32), ("float32", None, 32), ("float32", 8, 16)],
)
@pytest.mark.slow
def test_logits_in_prefill_in_decoding_and_in_training(dtype, bits, head_dim, device):
    g, time = graphc.Graph(), 140
    model = Llama(104, 128, 192, 1, 4, 2, head_dim, dtype=dtype, lora_rank=0)
    tokens = g.input("tokens", ("batch", "time"), "int32")
    logits = model.logits(model.prefill(tokens)[0])
    _, cache = model.prefill(g.input("past", (2, time - 1), "int32"), 300)
    decoded, _ = model.decode(
        g.input("last", (2,), "int32"), g.full((2,), time - 1, "int32"), cache
    )
    if bits:
        g.quantize(bits)
    loss = nn.cross_entropy(logits, tokens)
    data, options = integers(0, 104, 2, time), {"on": device, "batch_invariant": True}
    with skinny():
        prefill = graphc.compile(logits, **options)(tokens=data[:1]).numpy()[0]
        decoding = graphc.compile(decoded, **options)
        step = graphc.compile(logits, updates=optim.SGD(0.1).minimize(loss), **options)
        assert (
            decoding(past=data[:, :-1], last=data[:, -1]).numpy()[0].tobytes()
            == prefill[-1].tobytes()
        )
        assert step(tokens=data[:, :-4]).numpy()[0].tobytes() == prefill[:-4].tobytes()
        assert ("in splits" in str(decoding.plan())) == (device != "cpu")
