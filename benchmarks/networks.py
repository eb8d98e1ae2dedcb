"""Common architectures, each written once over the layers `m` of either side."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import graphc
from benchmarks.layers import GraphcLayers
from graphc import optim

LEARNING_RATE = 1e-4
Data = dict[str, np.ndarray]


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def integers(high: int, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(high, size=shape, dtype=np.int32)


def inputs_like(graph: graphc.Graph, data: Mapping[str, np.ndarray]) -> dict[str, graphc.Value]:
    return {name: graph.input(name, x.shape, x.dtype.name) for name, x in data.items()}


class Network:
    """A loss, and a batch of random data for it."""

    precision: ClassVar[str | None] = "bfloat16"
    tolerance: ClassVar[float] = 5e-3  # between the two sides' first few losses

    def data(self) -> Data:
        raise NotImplementedError

    def loss(self, m: Any, **inputs: Any) -> Any:
        raise NotImplementedError

    def step(self, on: Any) -> graphc.Program:
        """Return our step of AdamW."""
        loss = self.loss(GraphcLayers(), **inputs_like(graphc.Graph(), self.data()))
        updates = optim.AdamW(LEARNING_RATE).minimize(loss)
        return graphc.compile(loss, updates=updates, on=on, precision=self.precision)


@dataclass(frozen=True)
class Bert(Network):
    """An encoder that classifies its first token."""

    tolerance = 0.2  # the two sides' dropouts draw differently

    batch: int = 32
    time: int = 512
    layers: int = 6
    width: int = 768
    heads: int = 12
    words: int = 30522
    dropout_p: float = 0.1

    def data(self) -> Data:
        tokens = integers(self.words, self.batch, self.time)
        return {"tokens": tokens, "labels": integers(2, self.batch)}

    def loss(self, m: Any, tokens: Any, labels: Any) -> Any:
        def residual(x: Any, h: Any, name: str) -> Any:
            return m.layer_norm(x + (m.dropout(h, p) if p else h), name)

        x, width, p = m.embedding(tokens, self.words, self.width), self.width, self.dropout_p
        for n in range(self.layers):
            packed = m.dense(x, 3 * width, f"qkv{n}").reshape(*tokens.shape, 3, self.heads, -1)
            mixed = m.attention(*m.permute(packed, (2, 0, 3, 1, 4)), dropout_p=p)
            h = m.dense(m.permute(mixed, (0, 2, 1, 3)).reshape(x.shape), width, f"out{n}")
            x = residual(x, h, f"attention_norm{n}")
            h = m.dense(m.gelu(m.dense(x, 4 * width, f"up{n}")), width, f"down{n}")
            x = residual(x, h, f"mlp_norm{n}")
        return m.cross_entropy(m.dense(x[:, 0], 2, "head"), labels)

    def __str__(self) -> str:
        return f"{self.batch} x {self.time}, {self.layers} layers"


@dataclass(frozen=True)
class Vit(Network):
    """A vision transformer that classifies the mean of its patches."""

    batch: int = 64
    patches: int = 196
    layers: int = 12
    width: int = 768
    heads: int = 12

    def data(self) -> Data:
        pixels, places = (
            normal(self.batch, self.patches, 768),
            np.arange(self.patches, dtype="int32"),
        )
        return {"pixels": pixels, "places": places, "labels": integers(1000, self.batch)}

    def loss(self, m: Any, pixels: Any, places: Any, labels: Any) -> Any:
        width = self.width
        x = m.dense(pixels, width, "patch") + m.embedding(places, self.patches, width)
        for n in range(self.layers):
            packed = m.dense(m.layer_norm(x, f"attention_norm{n}"), 3 * width, f"qkv{n}")
            heads = m.permute(packed.reshape(*x.shape[:2], 3, self.heads, -1), (2, 0, 3, 1, 4))
            x = x + m.dense(
                m.permute(m.attention(*heads), (0, 2, 1, 3)).reshape(x.shape), width, f"out{n}"
            )
            h = m.gelu(m.dense(m.layer_norm(x, f"mlp_norm{n}"), 4 * width, f"up{n}"))
            x = x + m.dense(h, width, f"down{n}")
        return m.cross_entropy(m.dense(m.layer_norm(x, "last_norm").mean(1), 1000, "head"), labels)

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.patches} patches"


@dataclass(frozen=True)
class Llama(Network):
    """A decoder with rotary embeddings, grouped-query attention and a gated MLP."""

    batch: int = 8
    time: int = 1024
    layers: int = 8
    width: int = 1024
    heads: int = 16
    key_heads: int = 4
    hidden: int = 2816
    words: int = 32000

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def data(self) -> Data:
        tokens, targets = integers(self.words, 2, self.batch, self.time)
        angles = normal(self.time, self.head_dim)
        return {"tokens": tokens, "targets": targets, "cos": np.cos(angles), "sin": np.sin(angles)}

    def loss(self, m: Any, tokens: Any, targets: Any, cos: Any, sin: Any) -> Any:
        def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
            return m.attention(q, k, v, is_causal=True)

        return m.cross_entropy(self.logits(m, tokens, cos, sin, attend), targets)

    def logits(self, m: Any, tokens: Any, cos: Any, sin: Any, attend: Callable[..., Any]) -> Any:
        def dense(x: Any, units: int, name: str) -> Any:
            return m.dense(x, units, name, bias=False)

        def in_heads(x: Any, heads: int, name: str) -> Any:
            split = dense(x, heads * self.head_dim, name).reshape(*tokens.shape, heads, -1)
            return m.permute(split, (0, 2, 1, 3))

        def rotated(x: Any) -> Any:
            half = self.head_dim // 2
            return x * cos + m.concat([-x[..., half:], x[..., :half]], -1) * sin

        x = m.embedding(tokens, self.words, self.width)
        for n in range(self.layers):
            h = m.rms_norm(x, f"attention_norm{n}")
            q = in_heads(h, self.heads, f"q{n}")
            k, v = (in_heads(h, self.key_heads, f"{name}{n}") for name in "kv")
            mixed = m.permute(attend(n, rotated(q), rotated(k), v), (0, 2, 1, 3))
            x = x + dense(mixed.reshape(x.shape), self.width, f"out{n}")
            h = m.rms_norm(x, f"mlp_norm{n}")
            gated = m.silu(dense(h, self.hidden, f"gate{n}")) * dense(h, self.hidden, f"up{n}")
            x = x + dense(gated, self.width, f"down{n}")
        return dense(m.rms_norm(x, "last_norm"), self.words, "head")

    def __str__(self) -> str:
        return f"{self.batch} x {self.time}, {self.layers} layers"


@dataclass(frozen=True)
class ResNet(Network):
    """Bottleneck blocks with batch norm. The images come with their channels last."""

    tolerance = 5e-2  # batch norm at the start of training magnifies rounding

    batch: int = 128
    size: int = 224
    blocks: tuple[int, ...] = (3, 4, 6, 3)

    def data(self) -> Data:
        images = normal(self.batch, self.size, self.size, 3)
        return {"images": images, "labels": integers(1000, self.batch)}

    def loss(self, m: Any, images: Any, labels: Any) -> Any:
        def unit(x: Any, channels: int, size: int, name: str, stride: int = 1) -> Any:
            return m.batch_norm(m.conv(x, channels, size, name, stride), f"{name}_norm")

        x = m.max_pool(m.relu(unit(m.permute(images, (0, 3, 1, 2)), 64, 7, "stem", 2)))
        for stage, count in enumerate(self.blocks):
            for n in range(count):
                channels, name, stride = 64 << stage, f"s{stage}b{n}", 2 if stage and not n else 1
                h = m.relu(unit(x, channels, 1, f"{name}a"))
                h = m.relu(unit(h, channels, 3, f"{name}b", stride))
                h = unit(h, 4 * channels, 1, f"{name}c")
                x = m.relu(h + (x if n else unit(x, 4 * channels, 1, f"{name}skip", stride)))
        return m.cross_entropy(m.dense(x.mean((2, 3)), 1000, "head"), labels)

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.size} x {self.size}"


@dataclass(frozen=True)
class UNet(Network):
    """A denoiser with group norm, strided convolutions down, and transposed ones up."""

    tolerance = 2e-2

    batch: int = 64
    size: int = 64
    widths: tuple[int, ...] = (128, 256, 256)

    def data(self) -> Data:
        images, noise = normal(2, self.batch, 3, self.size, self.size)
        return {"images": images, "noise": noise}

    def loss(self, m: Any, images: Any, noise: Any) -> Any:
        def block(x: Any, channels: int, name: str) -> Any:
            h = m.conv(m.silu(m.group_norm(x, f"{name}a_norm")), channels, 3, f"{name}a")
            h = m.conv(m.silu(m.group_norm(h, f"{name}b_norm")), channels, 3, f"{name}b")
            return h + m.conv(x, channels, 1, f"{name}skip")

        x, skips = m.conv(images, self.widths[0], 3, "stem"), []
        for n, channels in enumerate(self.widths):
            skips.append(x := block(x, channels, f"encoder{n}"))
            x = m.conv(x, channels, 3, f"down{n}", 2)
        for n, channels in enumerate(reversed(self.widths)):
            joined = m.concat([m.upsample(x, channels, f"up{n}"), skips.pop()], 1)
            x = block(joined, channels, f"decoder{n}")
        return ((m.conv(x, 3, 3, "head") - noise) ** 2).mean()

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.size} x {self.size}"


@dataclass(frozen=True)
class GraphSage(Network):
    """Three layers of message passing, on a random graph with the sizes of ogbn-arxiv."""

    precision, tolerance = None, 1e-4

    nodes: int = 169_343
    edges: int = 1_166_243
    widths: tuple[int, ...] = (128, 256, 256, 40)

    def data(self) -> Data:
        sources, targets = integers(self.nodes, 2, self.edges)
        x, labels = normal(self.nodes, self.widths[0]), integers(self.widths[-1], self.nodes)
        return {"x": x, "sources": sources, "targets": targets, "labels": labels}

    def loss(self, m: Any, x: Any, sources: Any, targets: Any, labels: Any) -> Any:
        degree = round(self.edges / self.nodes)
        for n, units in enumerate(self.widths[1:]):
            x = m.relu(x) if n else x
            around = m.sum_of_neighbours(x, sources, targets) / degree
            x = m.dense(x, units, f"own{n}") + m.dense(around, units, f"around{n}")
        return m.cross_entropy(x, labels)

    def __str__(self) -> str:
        return f"{self.nodes:,} nodes, {self.edges:,} edges"
