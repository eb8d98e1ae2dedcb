"""GPT-2: generates text with a key-value cache, after fine-tuning on a text file if given one.

python examples/gpt2.py "The meaning of life is" [--model distilbert/distilgpt2] [--train TEXT]

The model is a name on Hugging Face, or a folder. It needs huggingface_hub and tokenizers.
"""

import argparse
import json
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import graphc
from graphc import nn, optim


def causal_attention(name, q, k, v):
    return nn.attention(q, k, v, is_causal=True)


@dataclass
class GPT2:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12

    def features(self, tokens, positions, attend=causal_attention, dtype="float32"):
        (batch, time), width = tokens.shape, self.n_embd
        init = {"op": "normal", "std": 0.02}

        def dense(x, units, name):
            return nn.dense(x, units, init=init, name=name)

        x = nn.embedding(tokens, self.vocab_size, width, init=init, dtype=dtype, name="wte")
        x += nn.embedding(positions, self.n_positions, width, init=init, dtype=dtype, name="wpe")
        for name in (f"h.{layer}" for layer in range(self.n_layer)):
            packed = dense(nn.layer_norm(x, name=f"{name}.ln_1"), 3 * width, f"{name}.attn.c_attn")
            heads = packed.reshape(batch, time, 3, self.n_head, -1).transpose(2, 0, 3, 1, 4)
            mixed = attend(name, *heads).transpose(0, 2, 1, 3).reshape(x.shape)
            x += dense(mixed, width, f"{name}.attn.c_proj")
            hidden = dense(nn.layer_norm(x, name=f"{name}.ln_2"), 4 * width, f"{name}.mlp.c_fc")
            x += dense(nn.gelu(hidden, "tanh"), width, f"{name}.mlp.c_proj")
        return nn.layer_norm(x, name="ln_f")

    def logits_and_loss(self, g, shape=("batch", "time"), dtype="float32"):
        tokens, targets = (g.input(name, shape, "int32") for name in ("tokens", "targets"))
        x = self.features(tokens, g.arange(tokens.shape[1]), dtype=dtype)
        logits = x @ g["wte.weight"].T
        return logits, nn.cross_entropy(logits, targets)

    def sampler(self, g, temperature, **options):
        """A program that takes the tokens from `start` on, and draws the next."""
        tokens, start = g.input("new", (1, "count"), "int32"), g.input("start", (), "int32")
        positions, updates = start + g.arange(tokens.shape[1], dtype="int32"), {}

        def attend(name, q, *new):
            shape, caches = (1, self.n_head, self.n_positions, q.shape[3]), []
            for kind, rows in zip(("keys", "values"), new, strict=True):
                cache = g.param(f"cache.{name}.{kind}", shape=shape, trainable=False)
                updates[cache] = cache.at[:, :, positions].set(rows)
                caches.append(updates[cache])
            return nn.attention(q, *caches, g.arange(self.n_positions) <= positions[:, None])

        logits = self.features(tokens, positions, attend)[:, -1:] @ g["wte.weight"].T
        noise = -graphc.log(-graphc.log(1e-30 + graphc.random.uniform(g, logits.shape)))  # Gumbel's
        drawn = graphc.argmax(logits + temperature * noise, -1).astype("int32")
        return graphc.compile(drawn, updates=updates, training=False, **options)


def fetch(model, name):
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def configured(model):
    config = json.loads(fetch(model, "config.json").read_text())
    return GPT2(**{field.name: config[field.name] for field in fields(GPT2)})


def load_weights(g, model):
    for name, weight in load_file(fetch(model, "model.safetensors")).items():
        if (name := name.removeprefix("transformer.")) in g.params:
            g.params[name] = weight


def generate(sampler, prompt, count):
    """Each token goes back in where it lies, so the host runs ahead of the device."""
    drawn = [sampler(new=[prompt], start=0)]
    for start in range(len(prompt), len(prompt) + count - 1):
        drawn.append(sampler(new=drawn[-1], start=start))
    return list(map(int, drawn))


def fine_tune(loss, text, steps, batch=4, time=128, **options):
    step = graphc.compile(loss, updates=optim.AdamW(1e-4).minimize(loss), **options)
    rng, time = np.random.default_rng(0), min(time, len(text) - 1)
    for number in range(steps):
        rows = text[rng.integers(len(text) - time, size=(batch, 1)) + np.arange(time + 1)]
        value = float(step(tokens=rows[:, :-1], targets=rows[:, 1:]))
        print(f"step {number + 1}: loss {value:.3f}", file=sys.stderr)


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--train", type=Path, metavar="TEXT")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--precision", help="bfloat16 trains in mixed precision")
    parser.add_argument("--on")
    options = parser.parse_args()
    try:
        tokenizer = Tokenizer.from_str(fetch(options.model, "tokenizer.json").read_text("utf-8"))
        model = configured(options.model)
        fetch(options.model, "model.safetensors").stat()
        lesson = options.train and options.train.read_text("utf-8-sig", "replace")
    except OSError as error:
        parser.error(str(error))
    g = graphc.Graph()
    prompt = tokenizer.encode(options.prompt).ids
    if not (prompt and 0 < options.tokens <= model.n_positions - len(prompt)):
        parser.error(f"give a prompt and tokens to generate, at most {model.n_positions} in all")
    sampler = model.sampler(g, options.temperature, on=options.on)
    load_weights(g, options.model)
    if options.train:
        text = np.array(tokenizer.encode(lesson).ids)
        if len(text) < 2:
            parser.error(f"{options.train} has no text")
        _, loss = model.logits_and_loss(g)
        fine_tune(loss, text, options.steps, on=options.on, precision=options.precision)
    print(tokenizer.decode(prompt + generate(sampler, prompt, options.tokens)))


if __name__ == "__main__":
    main()
