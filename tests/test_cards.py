"""Cards other than Hopper: their rows of the table, their plans, and those plans' results."""

import functools
import importlib
from dataclasses import replace

import numpy as np
import pytest

import graphc
from benchmarks import models
from examples import gpt2
from examples.resnet import resnet as resnet_of
from graphc import nn, optim, target
from graphc.card import H100, Card, Speed
from graphc.codegen import templates
from graphc.kernels.gemm.ops import Engine
from graphc.runtime import cache
from graphc.runtime.cuda import machine, nvcc
from graphc.runtime.cuda.compiler import flags_for
from tests.helpers import EXAMPLES, assert_close, evaluate, integers, normal, to_numpy
from tests.kernels.forcing import forcing
from tests.kernels.sweep import check_products
from tests.kernels.test_attention import arrays_of
from tests.kernels.test_attention import check as check_attention

T4, A100, A10 = map(Card.typical, ("sm_75", "sm_80", "sm_86"))
RTX_3090, RTX_4090 = (Card.typical(arch, "GeForce") for arch in ("sm_86", "sm_89"))
each_older_card = pytest.mark.parametrize(
    "card", [T4, A100, A10, RTX_4090], ids=lambda card: card.arch
)


@pytest.mark.parametrize(
    ("capability", "model", "fma", "tensor"),
    [
        (75, "Tesla T4", 8.1, 65),
        (75, "NVIDIA GeForce RTX 2080 Ti", 13.4, 53.8),
        (75, "NVIDIA GeForce GTX 1660", 5, 0),
        (75, "NVIDIA T1000 8GB", 5, 0),  # which has the GTX 1660's row
        (80, "NVIDIA A100-SXM4-40GB", 19.5, 312),
        (86, "NVIDIA A10", 31.2, 125),
        (86, "NVIDIA GeForce RTX 3090", 35.6, 71),
        (87, "Orin", 5.3, 43),
        (89, "NVIDIA L40S", 91.6, 366),
        (89, "NVIDIA GeForce RTX 4090", 82.6, 165.2),
        (120, "NVIDIA GeForce RTX 5090", 104.8, 209.5),
    ],
)
def test_the_rows_give_the_teraflops_of_the_data_sheets(capability, model, fma, tensor):
    row = target.architecture_of(capability, model)
    each = 2 * row.multiprocessors * row.megahertz / 1e6
    assert (row.fma * each, row.tensor16 * each) == pytest.approx((fma, tensor), rel=0.015)


def test_an_unknown_later_card_is_given_nothing_that_another_since_sm_80_lacks():
    later = Card.typical("sm_130")
    rows = [*target.ARCHITECTURES.values(), *target.GEFORCE.values()]
    least = Card.common([Card(row, 1) for row in rows if row.capability >= 80])
    assert (later.arch, later.has_wgmma) == ("sm_130", False)
    assert (later.shared_bytes, later.largest_cluster) == (least.shared_bytes, 1)


def test_what_unlike_cards_have_in_common_is_the_least_of_each_limit():
    assert Card.common([A100, RTX_3090]).shared_bytes == RTX_3090.shared_bytes < A100.shared_bytes
    both = Card.common([H100, Card.typical("sm_120")])
    assert (both.has_wgmma, both.largest_cluster, both.multiprocessors) == (False, 8, 132)
    assert Card.common([H100, H100]) == H100


def test_a_cards_memory_has_its_own_speed():
    assert Speed.of_gpu(T4).bandwidth == pytest.approx(0.9 * 320e9)


def plan_text(program, card):
    return str(program.plan_for(card, {}))


@pytest.mark.parametrize("size", [64, 512, 4096])
@pytest.mark.parametrize(
    "card",
    [T4, A10, RTX_3090, RTX_4090, Card.typical("sm_120")],
    ids=lambda card: card.architecture.card,
)
def test_float32_is_not_split_where_fma_is_faster(card, size):
    assert "by FMA" in plan_text(models.product("cpu", size, size, size, "float32", None), card)


@pytest.mark.parametrize(
    ("card", "is_split"), [(RTX_4090, False), (A100, True)], ids=["4090", "A100"]
)
def test_nor_is_it_in_a_loop(card, is_split):
    x = graphc.Graph().input("x", (32, 50, 128))
    program = graphc.compile(nn.lstm(x, hidden_size=128), on="cpu")
    assert ("TF32" in plan_text(program, card)) == is_split


@pytest.mark.parametrize(
    ("arch", "model", "dtype", "engine"),
    [
        ("sm_75", "", "float16", "mma.sync"),
        ("sm_75", "", "bfloat16", "FMA"),
        ("sm_75", "GTX 1660", "float16", "FMA"),
        ("sm_89", "", "float64", "FMA"),
        ("sm_100", "", "float64", "mma.sync"),
        ("sm_100", "", "float32", "3xTF32 mma.sync"),
    ],
)
def test_a_product_takes_the_tensor_cores_that_the_card_has(arch, model, dtype, engine):
    program = models.product("cpu", 2048, 2048, 2048, dtype, None)
    assert f"by {engine} in" in plan_text(program, Card.typical(arch, model))


@pytest.fixture
def posing(monkeypatch):
    """Makes a context plan for an older card. A GPU's driver then compiles that card's PTX."""

    def to_ptx(codes, arch):
        path = nvcc.choose(arch, machine.driver_release()).path
        source = "\n".join(code.source for code in codes)
        build = functools.partial(
            importlib.import_module("pycuda.compiler").compile,
            *(source, path, flags_for(codes)),
            arch=arch.replace("sm", "compute"),
            include_dirs=list(map(str, templates.INCLUDE_PATH)),
            no_extern_c=True,
            cache_dir=False,
            target="ptx",
        )
        ptx = cache.remember([source, arch, templates.digest()], build)
        return [(ptx, [(code, code.name) for code in codes])]

    def pose(device, card):
        (context,) = graphc.contexts(device)
        own = context.card
        if own.capability < card.capability or own.shared_bytes < card.shared_bytes:
            pytest.skip(f"{device} cannot run what is planned for {card.arch}")
        card = replace(card, multiprocessors=min(card.multiprocessors, own.multiprocessors))
        monkeypatch.setattr(context, "card", card)
        monkeypatch.setattr("graphc.runtime.cuda.context.compile_modules", to_ptx)
        return context

    return pose


@pytest.mark.parametrize("engine", [Engine.MMA, Engine.DIRECT], ids=lambda engine: engine.name)
def test_float16_products_on_turings_tensor_cores(engine, posing, cuda_device):
    shapes = [(136, 72), (72, 264), (67, 136), (130, 72), (2, 9, 9, 16)]
    arrays = [normal(*shape, dtype="float16") for shape in shapes]

    def apply(a, b, c, d, images):
        convolved = nn.conv2d(images.transpose(0, 3, 1, 2), 24, 3, padding=1, name="conv")
        return [a @ b, c[:, :131].T @ d[:, :67].T, a[:, :65] @ b[:65], convolved]

    expected = evaluate(apply, *arrays)
    with forcing(engine):
        results = evaluate(apply, *arrays, on=posing(cuda_device, T4))
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_attention_on_turing(dtype, posing, cuda_device):
    g, arrays = graphc.Graph(), arrays_of(dtype, 1, 2, 1, 100, 100, 64)
    y = nn.attention(
        *(g.input(name, x.shape, dtype) for name, x in zip("qkv", arrays, strict=False))
    )
    assert ("mma.sync" in plan_text(graphc.compile(y, on="cpu"), T4)) == (dtype == "float16")
    check_attention(arrays, posing(cuda_device, T4), is_causal=True)


@pytest.mark.gpu
@each_older_card
def test_seeded_products_through_ptx(card, posing):
    check_products(0, 12, posing("cuda:0", card))


def steps_of(loss, on, feed, **options):
    """The losses of three steps, which are one loop, and how the params have moved."""
    g = loss.graph
    before = {name: x.numpy() for name, x in g.params.items() if g.variables[name].trainable}
    step = graphc.compile(loss, updates=optim.SGD(0.05).minimize(loss), on=on, **options)
    losses = step.loop({name: np.stack([x] * 3) for name, x in feed.items()}).numpy()
    return losses, np.concatenate(
        [(g.params[name].numpy() - x).ravel() for name, x in before.items()]
    )


def mnist(on):
    g, data = graphc.load(EXAMPLES / "mnist.yaml"), np.load(EXAMPLES / "data" / "mnist_5k.npz")
    return steps_of(g.train_options["minimize"], on, {x: data[x][:128] for x in g.inputs})


def lstm(on, dtype="float32"):
    x = graphc.Graph().input("x", (32, 12, 96), dtype)
    states, _ = nn.lstm(x, hidden_size=128)
    gradient = graphc.grad(graphc.sum(states**2, dtype="float32"), [x])[0]
    return to_numpy(graphc.compile([states, gradient], on=on)(x=normal(32, 12, 96, dtype=dtype)))


def gpt(on, **options):
    model = gpt2.GPT2(vocab_size=512, n_positions=128, n_embd=128, n_layer=2, n_head=2)
    tokens, targets = integers(0, 512, 2, 4, 128, dtype="int64")
    _, loss = model.logits_and_loss(graphc.Graph(), tokens.shape)
    return steps_of(loss, on, {"tokens": tokens, "targets": targets}, **options)


def resnet(on, dtype="float32"):
    images = graphc.Graph().input("images", (4, 3, 64, 64), dtype)
    logits = resnet_of(images, (1, 1, 1, 1), has_bottlenecks=False, classes=10)
    return [graphc.compile(logits, on=on)(images=normal(4, 3, 64, 64, dtype=dtype)).numpy()]


# With the tolerance of each.
MODELS = {
    "mnist": (mnist, 1e-4),
    "lstm": (lstm, 1e-5),
    "lstm in float16": (functools.partial(lstm, dtype="float16"), 5e-3),
    "gpt": (gpt, 1e-4),
    "gpt in mixed precision": (functools.partial(gpt, precision="bfloat16"), 3e-2),
    "resnet": (resnet, 1e-4),
    "resnet in float16": (functools.partial(resnet, dtype="float16"), 1e-2),
}


@pytest.mark.gpu
@each_older_card
@pytest.mark.parametrize("name", MODELS)
def test_models_that_are_planned_for_an_older_card_agree_with_the_cpu(name, card, posing):
    model, tolerance = MODELS[name]
    for actual, wanted in zip(model(posing("cuda:0", card)), model("cpu"), strict=True):
        assert_close(actual, wanted, tolerance)
