"""examples/llama.py against transformers: on small random checkpoints, and on a real one."""

import sys

import numpy as np
import pytest

import graphc
from examples import llama
from tests.helpers import EXAMPLES, assert_close, counting_plans, integers, run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
KINDS = {
    "llama": {"rope_scaling": LLAMA3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}


def random_checkpoint(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    for vector in (x for x in reference.parameters() if x.ndim == 1):
        vector.data += torch.randn_like(vector) / 4
    reference.save_pretrained(folder, max_shard_size="100KB")
    return reference


def greedy(reference, prompt, most, end):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + most:
        if (token := int(reference(torch.tensor([tokens])).logits[0, -1].argmax())) == end:
            break
        tokens.append(token)
    return tokens[len(prompt) :]


def generator(folder, batch, context, end, on):
    g, model = graphc.Graph(), llama.configured(folder, dtype="float32")
    lengths = model.generation(g, batch, context, [end], temperature=0)
    llama.load_weights(g, folder)
    return graphc.compile(lengths, on=on, dynamic={"time": context})


def replies(program, prompts, most):
    rows = np.transpose(list(llama.generate(program, prompts, most)))
    return [row[row != llama.ENDED].tolist() for row in rows]


def check_generation(kind, device, folder):
    reference, context = random_checkpoint(kind, folder), 72
    assert (folder / "model.safetensors.index.json").exists()
    prompts = [integers(0, 96, length).tolist() for length in (5, 69, 1, 12)]
    end = greedy(reference, prompts[0], 4, None)[-1]
    program = generator(folder, 2, context, end, device)
    with counting_plans() as plans:
        actual = replies(program, prompts[:2], 6) + replies(program, prompts[2:], 6)
    assert actual == [greedy(reference, x, min(6, context - len(x)), end) for x in prompts]
    assert len(plans) == 1 and len(actual[0]) < 4


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_stops_at_its_own_end(kind, tmp_path):
    check_generation(kind, "cpu", tmp_path)


def test_generation_in_cuda(cuda_device, tmp_path):
    check_generation("llama", cuda_device, tmp_path)


def test_the_cache_is_updated_in_place():
    model, g = llama.Llama(96, 256, 64, 2, 4), graphc.Graph()
    program = graphc.compile(model.generation(g, 4, 1024, [0]), on="emulator")
    (loop,) = program.plan(time=8).origins.loops
    written = (
        x for task in loop.anchor.strategy.tasks for body in task.bodies for x in [body.fusion]
    )
    assert max(fusion.group.elements for fusion in written) < 4 * 1024 * 256 // 8


@pytest.fixture(scope="module")
def real():
    try:
        folder = llama.fetch(REAL)
    except OSError as error:
        pytest.skip(f"cannot download {REAL}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return (
        folder,
        prompt,
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )


@pytest.mark.slow
def test_real_greedy_tokens_in_float32(real):
    folder, prompt, reference = real
    assert replies(generator(folder, 1, 64, 2, "cpu"), [prompt], 12) == [
        greedy(reference, prompt, 12, 2)
    ]


@pytest.mark.slow
def test_real_logits_in_bfloat16(real):
    folder, prompt, reference = real
    g, model = graphc.Graph(), llama.configured(folder)
    logits = model.logits(model.prefill(g.constant([prompt]))[0])
    llama.load_weights(g, folder)
    narrow = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    exact, theirs = (
        x(torch.tensor([prompt])).logits.detach().float().numpy() for x in (reference, narrow)
    )
    assert_close(
        logits.eval().numpy(), exact, 1.5 * np.linalg.norm(theirs - exact) / np.linalg.norm(exact)
    )


@pytest.mark.slow
def test_the_command_fine_tunes_a_quantized_model(real, tmp_path):
    (text := tmp_path / "text.txt").write_text("Zorbs are green, and they live under bridges. ")
    options = f"--quantize 8 --dtype float32 --train {text} --steps 3 --tokens 3 --context 48"
    done = run_python(EXAMPLES / "llama.py", "Hello", "Count to five.", *options.split())
    losses = [
        float(line.split()[-1]) for line in done.stderr.splitlines() if line.startswith("step")
    ]
    assert done.returncode == 0 and losses[2] < losses[0], done.stderr
    assert len(done.stdout.strip().split("\n\n")) == 2


def test_bad_input(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    for folder, message in [
        (tmp_path, "of type 'gpt2', not Llama or Qwen"),
        (EXAMPLES, "config.json"),
    ]:
        monkeypatch.setattr(sys, "argv", ["llama.py", "Hello", "--model", str(folder)])
        with pytest.raises(SystemExit):
            llama.main()
        assert message in capsys.readouterr().err
