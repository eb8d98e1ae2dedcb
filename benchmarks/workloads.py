"""The rows of the table: what measures each, and at which sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

from benchmarks.networks import Bert, GraphSage, Llama, Network, ResNet, UNet, Vit

Case = tuple[Any, ...]


class Workload(NamedTuple):
    """`function` is named and not imported, since most modules import a peer."""

    function: str
    cases: list[Case]
    other_cases: list[Case]  # odd sizes among them, which show whether a ratio is general


def _products(kind: str, shapes: list[Case], others: list[Case]) -> Workload:
    return Workload("matmul.matmul", *([(kind, *x) for x in each] for each in (shapes, others)))


def _attention(with_gradients: bool) -> Workload:
    shapes = [(8, 12, 1024, 64), (4, 16, 4096, 128)], [(8, 12, 777, 64), (3, 10, 2500, 96)]
    return Workload("attention.attention", *([(x, with_gradients) for x in s] for s in shapes))


def _training(network: Network, other: Network) -> Workload:
    return Workload("training.training", [(network,)], [(other,)])


def _image_model(name: str, other: str) -> Workload:
    return Workload("imported.image_model", [(name, 64)], [(other, 50)])


WORKLOADS = {
    "mlp": Workload("mlp.mlp", [(128, 784, 1024)], [(100, 784, 1000), (256, 333, 2048)]),
    "linreg": Workload("loops.linreg", [(5,)], [(13,), (100,)]),
    "rbm": Workload("rbm.rbm", [(128, 784, 4096)], [(100, 784, 1000), (256, 625, 3000)]),
    "reservoir": Workload("loops.reservoir", [(1000,)], [(333,), (2000,)]),
    "lstm": Workload("loops.lstm", [(32, 256, 512)], [(20, 100, 200), (16, 256, 1000)]),
    "embedding": Workload(
        "embedding.embedding",
        [(10_000_000, 64, 4096, 16)],
        [(1_000_003, 100, 1000, 20), (5_000_000, 128, 16384, 7)],
    ),
    "matmul_f32_large": _products(
        "float32", [(16384,) * 3, (2000, 40000, 2000)], [(5000,) * 3, (7777, 3001, 4099)]
    ),
    "matmul_f32_small": _products("float32", [(1024,) * 3], [(1000,) * 3, (777, 1501, 1203)]),
    "matmul_bf16": _products(
        "bfloat16",
        [(4096,) * 3, (8192,) * 3, (8192, 768, 3072)],
        [(5000,) * 3, (6216, 768, 50257)],
    ),
    "matmul_tf32": _products("tf32", [(8192,) * 3], [(5000,) * 3, (7777, 3001, 4099)]),
    "matmul_f64": _products("float64", [(4096,) * 3], [(1000,) * 3, (3001, 2003, 2999)]),
    "rows": Workload(
        "rows.rows",
        [(op, 32768, 4096) for op in ("softmax", "layer norm + GELU")],
        [
            (op, *x)
            for op in ("softmax", "layer norm + GELU")
            for x in ((10**5, 777), (4000, 50257))
        ],
    ),
    "attention": _attention(with_gradients=False),
    "attention_train": _attention(with_gradients=True),
    "gpt2": Workload("gpt2.gpt2", [(8, 1024, 50304)], [(8, 777, 50257), (2, 256, 50257)]),
    "resnet50": Workload("resnet.resnet", [(64, 224)], [(100, 224), (17, 299)]),
    "resnet50_single": Workload("resnet.resnet", [(1, 224)], [(1, 333), (3, 160)]),
    "minilm": Workload("minilm.minilm", [(1, 128), (64, 128)], [(3, 77), (100, 50)]),
    "compile": Workload("first_call.first_call", [("mlp",), ("gpt2",)], []),
    "two_contexts": Workload("scaling.two_contexts", [(8192,)], [(3001,), (5000,)]),
    "data_parallel": Workload(
        "scaling.data_parallel", [(2048, 16384)], [(1000, 10000), (3000, 7777)]
    ),
    "fully_sharded": Workload("scaling.fully_sharded", [(16, 1024)], [(7, 777)]),
    "onnx_convnext": _image_model("convnext_tiny", "convnext_nano"),
    "onnx_mobilenetv3": _image_model("mobilenetv3_large_100", "efficientnet_b0"),
    "onnx_vit": _image_model("vit_base_patch16_224", "deit_small_distilled_patch16_224"),
    "onnx_bert": Workload("imported.text_model", [("bert", 16, 512)], [("electra", 50, 333)]),
    "onnx_resnet50": _image_model("resnet50", "resnext50_32x4d"),
    "bert_train": _training(Bert(), Bert(50, 333, 4, 512, 8)),
    "resnet50_train": _training(ResNet(), ResNet(100, 160, (2, 2, 2, 2))),
    "unet_train": _training(UNet(), UNet(30, 96, (64, 128, 192))),
    "llama_train": _training(Llama(), Llama(5, 777, 4, 1536, 12, 2, 4000)),
    "gnn_train": _training(GraphSage(), GraphSage(50_000, 2_000_000, (100, 100, 100, 7))),
    "lstm_train": Workload("recurrent.lstm_train", [(32, 256, 512)], [(20, 100, 200)]),
    "selective_scan_train": Workload(
        "recurrent.selective_scan_train", [(1024, 8, 1024, 16)], [(777, 5, 1500, 8)]
    ),
    "llama_decode_1": Workload("decoding.decoding", [(1,)], []),
    "llama_decode_16": Workload("decoding.decoding", [(16,)], [(5,)]),
    "quantized": Workload("decoding.quantized", [(8,), (4,)], []),
    "batch_invariant": Workload("decoding.invariant", [(1, 1), (16, 1), (1, 2048)], []),
    "compile_warm": Workload("first_call.first_call", [("gpt2", True)], []),
    "ragged_epoch": Workload("ragged.ragged_epoch", [("first",), ("later",)], []),
    "padded_encoder": Workload("ragged.padded_encoder", [()], []),
    "padded_gpt2": Workload(
        "ragged.padded_gpt2", [(time, 1024) for time in (1024, 777, 300)], [(130, 512), (500, 640)]
    ),
    "sort": Workload(
        "sorting.sorting", [(4096, 4096), (1, 1 << 24)], [(100_000, 100), (7, 999_999)]
    ),
    "top_k": Workload("sorting.sorting", [(1, 128_256, 50), (64, 128_256, 50)], [(16_384, 64, 2)]),
    "per_example": Workload("per_example.per_example", [(128,)], [(500,)]),
    "torch_bert": Workload("backend.compared", [("bert", 32, 512)], [("bert", 50, 333)]),
    "torch_llama": Workload("backend.compared", [("llama", 8, 1024)], [("llama", 5, 777)]),
    "torch_resnet50": Workload(
        "backend.compared", [("resnet50", 128, 224)], [("resnet50", 100, 160)]
    ),
    "torch_vit": Workload("backend.compared", [("vit", 64, 224)], [("vit", 50, 160)]),
    "from_torch": Workload(
        "converted.converted",
        [(Bert(), True), (Llama(), True), (ResNet(), True), (Vit(), False)],
        [],
    ),
    "call_overhead": Workload("overhead.call_overhead", [(1024,)], []),
    "deployed": Workload(
        "deployed.deployed",
        [
            ("tiny", 500),
            ("mnist", 500),
            ("resnet50", 20),
            ("minilm", 20),
            ("lstm", 20),
            ("llama", 2),
        ],
        [],
    ),
}
