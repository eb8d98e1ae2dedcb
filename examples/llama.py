"""Llama and Qwen: replies to prompts, after fine-tuning with LoRA on a text file if given one.

python examples/llama.py "Why is the sky blue?" [MORE PROMPTS] [--quantize 4] [--train TEXT]

The model is a name on Hugging Face, or a folder. It needs transformers, for the tokenizer.
"""

import argparse
import json
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

import graphc
from graphc import nn, optim

ENDED = -1  # in place of a token, once its reply has ended


@dataclass
class Llama:
    """The sizes and the weights have the names that they have in checkpoints."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict | None = None
    tie_word_embeddings: bool = False
    model_type: str = "llama"
    dtype: str = "bfloat16"
    lora_rank: int = 0

    def __post_init__(self):
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads

    def features(self, tokens, positions, attend):
        """`attend(layer, q, k, v)` works on (batch, heads, time, size)."""
        angles = positions[:, None, :, None].astype("float32") * self.frequencies()
        cos, sin, half = graphc.cos(angles), graphc.sin(angles), self.head_dim // 2

        def heads(x, count, name):
            y = self.linear(x, count * self.head_dim, f"{name}_proj", self.model_type == "qwen2")
            return y.reshape(*tokens.shape, count, self.head_dim).transpose(0, 2, 1, 3)

        def rotated(x, name):
            x = self.norm(x, f"{name}_norm") if self.model_type == "qwen3" else x
            return (x * cos + graphc.concat([-x[..., half:], x[..., :half]], -1) * sin).astype(
                x.dtype
            )

        x = self.weight(tokens, "model.embed_tokens.weight", self.vocab_size, self.hidden_size)[
            tokens
        ]
        for layer in range(self.num_hidden_layers):
            name = f"model.layers.{layer}"
            h, at = self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn"
            q = heads(h, self.num_attention_heads, f"{at}.q")
            k, v = (heads(h, self.num_key_value_heads, f"{at}.{each}") for each in "kv")
            mixed = attend(layer, rotated(q, f"{at}.q"), rotated(k, f"{at}.k"), v)
            mixed = mixed.transpose(0, 2, 1, 3).reshape(*tokens.shape, -1)
            x += self.linear(mixed, self.hidden_size, f"{at}.o_proj")
            h = self.norm(x, f"{name}.post_attention_layernorm")
            gate, up = (
                self.linear(h, self.intermediate_size, f"{name}.mlp.{n}_proj")
                for n in ("gate", "up")
            )
            x += self.linear(nn.silu(gate) * up, self.hidden_size, f"{name}.mlp.down_proj")
        return x

    def logits(self, x):
        name = "model.embed_tokens" if self.tie_word_embeddings else "lm_head"
        return self.linear(self.norm(x, "model.norm"), self.vocab_size, name)

    def linear(self, x, units, name, has_bias=False):
        y = x @ self.weight(x, f"{name}.weight", units, x.shape[-1]).T
        if self.lora_rank and name.endswith(("q_proj", "v_proj")):
            low = nn.dense(x.astype("float32"), self.lora_rank, bias=False, name=f"{name}.lora_a")
            y += nn.dense(low, units, bias=False, init="zeros", name=f"{name}.lora_b").astype(
                y.dtype
            )
        return y + self.weight(x, f"{name}.bias", units) if has_bias else y

    def norm(self, x, name):
        return nn.rms_norm(x, eps=self.rms_norm_eps, name=name)

    def weight(self, x, name, *shape):
        g, init = x.graph, {"op": "normal", "std": 0.02}
        return g[name] if name in g else g.param(name, shape=shape, init=init, dtype=self.dtype)

    def frequencies(self):
        rope = {"rope_theta": self.rope_theta} | (self.rope_scaling or {})
        plain = rope["rope_theta"] ** -(
            np.arange(self.head_dim) % (self.head_dim // 2) * 2 / self.head_dim
        )
        if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
            return plain
        if kind != "llama3":
            raise graphc.Error(f"this example has no rotary embedding of the type {kind!r}")
        turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        return plain * (kept + (1 - kept) / rope["factor"])

    def prefill(self, tokens, context=None):
        """Return the features of whole sequences, and the key-value cache for a `context`."""
        cache, time = {}, tokens.shape[1]

        def attend(layer, q, *new):
            cache[layer] = [
                graphc.pad(x, [(0, 0), (0, 0), (0, context - time), (0, 0)]) for x in new if context
            ]
            return nn.attention(q, *new, is_causal=True)

        return self.features(tokens, tokens.graph.arange(time)[None], attend), cache

    def decode(self, tokens, positions, cache):
        """Return the logits after one more token in each row, and the cache with it."""
        rows, cache = np.arange(tokens.shape[0]), dict(cache)

        def attend(layer, q, *new):
            pairs = zip(cache[layer], new, strict=True)
            cache[layer] = [old.at[rows, :, positions].set(x[:, :, 0]) for old, x in pairs]
            return nn.attention(q, *cache[layer], lengths=positions + 1)

        return self.logits(self.features(tokens[:, None], positions[:, None], attend)[:, 0]), cache

    def generation(self, g, batch, context, end_tokens, **sampling):
        """Build a loop that streams a token for each prompt, until all the replies have ended."""
        prompts, lengths = (
            g.input("prompts", (batch, "time"), "int32"),
            g.input("lengths", (batch,), "int32"),
        )
        ends = graphc.minimum(lengths + g.input("most", (), "int32"), context)
        x, cache = self.prefill(prompts, context)

        def step(state):
            logits, positions, is_open, cache = state
            drawn = nn.sample(logits, **sampling)
            is_open &= graphc.all(drawn[:, None] != np.array(end_tokens, "int64"), axis=-1)
            tokens = graphc.streamed(graphc.where(is_open, drawn, ENDED))
            logits, cache = self.decode(tokens, graphc.minimum(positions, context - 1), cache)
            return logits, positions + is_open, is_open & (positions + 1 < ends), cache

        first = self.logits(x[np.arange(batch), lengths - 1]), lengths, lengths < ends, cache
        return graphc.while_loop(
            lambda state: graphc.any(state[2]), step, first, max_steps=context
        )[1]

    def loss(self, g, shape):
        tokens, targets = (g.input(name, shape, "int32") for name in ("tokens", "targets"))
        return nn.cross_entropy(self.logits(self.prefill(tokens)[0]), targets)


def fetch(model):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    )


def configured(folder, **options):
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") not in ("llama", "qwen2", "qwen3"):
        raise graphc.Error(
            f"{folder} has a model of type {config.get('model_type')!r}, not Llama or Qwen"
        )
    config |= {
        "rope_scaling": config.get("rope_parameters") or config.get("rope_scaling"),
        **options,
    }
    return Llama(
        **{field.name: config[field.name] for field in fields(Llama) if field.name in config}
    )


def load_weights(g, folder, bits=None, group_size=64):
    base = [name for name in g.params if ".lora_" not in name]
    g.restore(folder, params=base, cast=True)
    if bits:
        g.quantize(bits, group_size=group_size, params="*_proj.weight")
        # The output layer suffers most from few bits.
        g.quantize(8, params="lm_head.weight" if "lm_head.weight" in g else "*.embed_tokens.weight")


def fine_tune(loss, text, steps, **options):
    step = graphc.compile(loss, updates=optim.AdamW(2e-3).minimize(loss, "*.lora_*"), **options)
    rng, (batch, time) = np.random.default_rng(0), loss.graph.inputs["tokens"].shape
    for number in range(steps):
        rows = text[rng.integers(len(text) - time, size=(batch, 1)) + np.arange(time + 1)]
        value = float(step(tokens=rows[:, :-1], targets=rows[:, 1:]))
        print(f"step {number + 1}: loss {value:.3f}", file=sys.stderr)


def generate(program, prompts, most):
    """Yield each step's tokens, one for each prompt."""
    longest = max(map(len, prompts))
    padded = [[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts]
    yield from program.stream(prompts=padded, lengths=list(map(len, prompts)), most=most)


def show(steps, tokenizer, count):
    """Print the first reply as it comes, and then the others."""
    replies, shown = [[] for _ in range(count)], ""
    for tokens in steps:
        for row in np.flatnonzero(tokens != ENDED):
            replies[row].append(int(tokens[row]))
        text = tokenizer.decode(replies[0]).rstrip("\ufffd")  # a character may take several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print("", *map(tokenizer.decode, replies[1:]), sep="\n\n")


def run(options):
    from transformers import AutoTokenizer

    def encoded(prompt):
        if not tokenizer.chat_template:
            return tokenizer.encode(prompt)
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    g, folder = graphc.Graph(options.seed), fetch(options.model)
    model = configured(folder, dtype=options.dtype, lora_rank=8 * bool(options.train))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts, ends = list(map(encoded, options.prompts)), end_tokens(folder, tokenizer)
    if not all(0 < len(prompt) < options.context for prompt in prompts):
        raise graphc.Error(
            f"each prompt must have from 1 to {options.context - 1} tokens: see --context"
        )
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p")}
    lengths = model.generation(g, len(prompts), options.context, ends, **sampling)
    load_weights(g, folder, options.quantize)
    compiling = {"on": options.on, "batch_invariant": options.batch_invariant}
    if options.train:
        text = np.array(tokenizer.encode(options.train.read_text("utf-8-sig", "replace")))
        if len(text) < 2:
            raise graphc.Error(f"{options.train} has no text")
        fine_tune(model.loss(g, (4, min(128, len(text) - 1))), text, options.steps, **compiling)
    program = graphc.compile(lengths, dynamic={"time": options.context}, **compiling)
    show(generate(program, prompts, options.tokens), tokenizer, len(prompts))


def end_tokens(folder, tokenizer):
    configs = (json.loads(path.read_bytes()) for path in folder.glob("generation_config.json"))
    ends = [tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
    return [token for each in ends if each is not None for token in np.ravel(each)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--context", type=int, default=1024, help="the most, with the prompt's")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--quantize", type=int, choices=[8, 4], metavar="BITS", help="8 or 4")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--train", type=Path, metavar="TEXT")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--on")
    try:
        run(parser.parse_args())
    except (OSError, ValueError, graphc.Error) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
