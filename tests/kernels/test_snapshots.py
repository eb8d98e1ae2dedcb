"""Plans and sources as they were last reviewed, and what nvcc makes of them.

`make snapshots` rewrites the files.
"""

import functools
import re
import struct

import pytest

import graphc
from benchmarks import models
from graphc import nn, optim, testing
from graphc.card import Card
from graphc.codegen import templates
from graphc.runtime import toolchain
from graphc.runtime.cuda import nvcc
from graphc.runtime.cuda.compiler import flags_for
from graphc.target import ARCHITECTURES
from tests.helpers import ROOT
from tests.stand_in.machine import cuda_12_nvcc

SNAPSHOTS = ROOT / "tests" / "snapshots"


def of_inputs(function, *types):
    g = graphc.Graph()
    inputs = (g.input(name, *type_) for name, type_ in zip("abc", types, strict=False))
    return graphc.compile(function(*inputs), on="cpu")


def layer(dtype, precision=None):
    def apply(a, b, c):
        z = graphc.matmul(a, b.T, precision=precision) + c
        return z, graphc.relu(z)

    return of_inputs(apply, [(4000, 2056), dtype], [(4096, 2056), dtype], [(4096,), dtype])


def convolution_layer(x):
    y = nn.conv2d(x.transpose(0, 3, 1, 2), 256, 3, padding=1, activation="relu")
    return y.transpose(0, 2, 3, 1)


def tiny_loop(xs, w):
    return graphc.scan(lambda h, x: (graphc.softmax(h @ w + x), h.max()), xs[0], xs)


def sorts(long, rows, logits):
    return graphc.argsort(long), graphc.sort(rows), graphc.top_k(logits, 50)


def branches(x, w):
    def step(x):
        return graphc.cond(x[0, 0] > 0, lambda: x @ w, lambda: x / 2)

    return graphc.while_loop(lambda x: x[0, 1] > 1, step, x)


def embedding_step():
    g = graphc.Graph()
    table, ids = g.param("table", shape=(1000, 64)), g.input("ids", (128,), "int32")
    loss = graphc.mean(nn.dropout(table[ids], 0.1) ** 2)
    return graphc.compile(loss, updates=optim.Adam().minimize(loss), on="cpu")


PROGRAMS = {
    "map": lambda: of_inputs(lambda a, b: graphc.pad(a, 4)[:-1] * b, [(1001, 64), "float16"], [72]),
    "softmax": lambda: models.softmax("cpu", (32768, 4096)),
    "layer_norm_gelu": lambda: models.layer_norm_gelu("cpu", (32768, 4096)),
    "long_rows": lambda: of_inputs(graphc.log_softmax, [(512, 32768)]),
    "columns": lambda: of_inputs(lambda a: graphc.var(a, axis=0), [(100_000, 96)]),
    "running_total": lambda: of_inputs(lambda a: graphc.cumulative_sum(a, 1), [(64, 1024)]),
    "matmul": lambda: layer("float32"),
    "matmul_fma": lambda: layer("float32", "fma"),
    "matmul_tf32": lambda: layer("float32", "tf32"),
    "matmul_bfloat16": lambda: layer("bfloat16"),
    "matmul_float16": lambda: of_inputs(graphc.matmul, *[[(2048, 2048), "float16"]] * 2),
    "matmul_float64": lambda: of_inputs(graphc.matmul, *[[(3, 1024, 1024), "float64"]] * 2),
    "transpose": lambda: of_inputs(lambda a: a.T, [(4096, 1000)]),
    "sorts": lambda: of_inputs(sorts, [(1 << 24,), "int16"], [(512, 4096)], [(128_256,)]),
    "branches": lambda: of_inputs(branches, [(64, 256)], [(256, 256)]),
    "mlp": lambda: models.mlp_step("cpu"),
    "embedding": embedding_step,
    "sparse": lambda: models.embedding_step("cpu", 10_000_000, 64, 4096, 16, 0.01),
    "attention": lambda: models.attention("cpu", (4, 16, 4096, 128), with_gradients=True),
    "convolution": lambda: of_inputs(convolution_layer, [(64, 28, 28, 128), "bfloat16"]),
    "reservoir": lambda: models.reservoir("cpu", 2000, 77, 1000),
    "lstm": lambda: models.lstm("cpu", 32, 256, 512),
    "tiny_loop": lambda: of_inputs(tiny_loop, [(1000, 8, 16)], [(16, 16)]),
}

# On sm_90a, and on sm_80.
TENSOR_CORE_INSTRUCTIONS = {
    "matmul": (r"wgmma\S+f32.tf32.tf32", r"mma.sync\S+f32.tf32.tf32"),
    "matmul_tf32": (r"wgmma\S+f32.tf32.tf32", r"mma.sync\S+f32.tf32.tf32"),
    "matmul_bfloat16": (r"wgmma\S+f32.bf16.bf16", r"mma.sync\S+f32.bf16.bf16"),
    "matmul_float16": (r"wgmma\S+f32.f16.f16", r"mma.sync\S+f32.f16.f16"),
    "attention": (r"wgmma\S+f32.bf16.bf16", r"mma.sync\S+f32.bf16.bf16"),
    "convolution": (r"wgmma\S+f32.bf16.bf16", r"mma.sync\S+f32.bf16.bf16"),
    "lstm": (r"mma.sync\S+f32.f16.f16",) * 2,
    "matmul_float64": (r"mma.sync.aligned.m16n8k8\S+f64", r"mma.sync.aligned.m8n8k4\S+f64"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_plan_and_the_source_are_as_reviewed(name, request):
    update = request.config.getoption("--update-snapshots")
    testing.assert_snapshot(PROGRAMS[name](), SNAPSHOTS / name, update=update)


def compiled(plan, arch, compiler, folder):
    """ptxas's report, and the PTX."""
    (source := folder / "kernels.cu").write_text("\n".join(code.source for code in plan.codes))
    flags = (
        *flags_for(plan.codes),
        f"-arch={arch}",
        *(f"-I{path}" for path in templates.INCLUDE_PATH),
        "--cubin",
        "-Xptxas=-v",
    )
    keeping = "--keep", "--keep-dir", folder, "-o", folder / "out"
    report = toolchain.run(compiler, *flags, source, *keeping)
    return report, (folder / "kernels.ptx").read_text()


def check_limits(plan, card, report):
    assert "warning" not in report
    assert "Performance Loss" not in report  # what ptxas says when it serializes wgmma
    pattern = (
        r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill.*\n.*Used (\d+) reg"
    )
    used = {name: list(map(int, numbers)) for name, *numbers in re.findall(pattern, report)}
    for code in plan.codes:
        frame, spilled, registers = used[code.name]
        assert spilled == 0, report
        assert frame == 0 or "volatile float totals" in code.source, report
        assert registers * code.threads * (code.resident_blocks or 1) <= 1 << 16
        assert code.shared_bytes <= card.shared_bytes
        assert code.cluster <= card.largest_cluster
        assert not code.is_grid_wide or code.blocks <= card.multiprocessors


@pytest.mark.parametrize("arch", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_nvcc_spills_nothing_and_uses_the_fast_instructions(name, arch, tmp_path):
    plan = PROGRAMS[name]().plan_for(card := Card.typical(arch), {})
    report, ptx = compiled(plan, arch, nvcc.choose(arch).path, tmp_path)
    check_limits(plan, card, report)
    if name in TENSOR_CORE_INSTRUCTIONS:
        assert re.search(TENSOR_CORE_INSTRUCTIONS[name][arch == "sm_80"], ptx)
        # Without wgmma, attention loads any view through registers.
        copy = "ld.global.nc.v4" if name == "attention" else "cp.async.cg"
        assert ("cp.async.bulk.tensor" if "wgmma" in ptx else copy) in ptx
    elif name == "tiny_loop":
        assert "ld.shared" in ptx
        assert not re.search(r"ld\.(?!shared|global|param)", ptx), "a pointer has lost its space"
    else:
        assert bool(re.search(r"(ld|st)\.global(\.nc)?\.v[24]\.", ptx)) == (name != "running_total")


@pytest.mark.slow
@pytest.mark.parametrize("capability", sorted(ARCHITECTURES.keys() - {80, 90}))
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_other_architecture_has_room_for_its_kernels(name, capability, tmp_path):
    plan = PROGRAMS[name]().plan_for(card := Card.typical(f"sm_{capability}"), {})
    report, ptx = compiled(plan, card.arch, nvcc.choose(card.arch).path, tmp_path)
    check_limits(plan, card, report)
    if name in ("matmul_float16", "lstm"):
        assert re.search(r"mma.sync\S+f32.f16.f16", ptx)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_86"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_cuda_12_compiles_them_too(name, arch, tmp_path):
    plan = PROGRAMS[name]().plan_for(card := Card.typical(arch), {})
    compiler = cuda_12_nvcc()
    assert nvcc.Nvcc(compiler).release.major == 12
    check_limits(plan, card, compiled(plan, arch, compiler, tmp_path)[0])


def every_function(a, b):
    """In both precisions, with sums and a maximum, which shuffle every width."""
    names = (
        "acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2"
    )
    names += " round rsqrt sin sinh sqrt tan tanh trunc sigmoid gelu lgamma"
    pairs = "atan2 copysign remainder hypot logaddexp pow"
    results = [getattr(graphc, name)(x) for name in names.split() for x in (a, b)]
    results += [getattr(graphc, name)(x, x + 1) for name in pairs.split() for x in (a, b)]
    return results, graphc.sum(a), graphc.sum(b), graphc.max(a.astype("int64"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["functions", "reservoir", "lstm", "embedding", "long_rows"])
def test_skipping_the_runtimes_header_changes_no_machine_code(name, tmp_path):
    functions = functools.partial(of_inputs, every_function, [(256,)], [(256,), "float64"])
    codes = (PROGRAMS | {"functions": functions})[name]().plan().codes
    (source := tmp_path / "kernels.cu").write_text("\n".join(code.source for code in codes))
    assert nvcc.WITHOUT_RUNTIME_HEADER in flags_for(codes)
    sections = []
    for flags in (nvcc.FLAGS, flags_for(codes)):
        flags = *flags, "-arch=sm_90a", *(f"-I{path}" for path in templates.INCLUDE_PATH), "--cubin"
        toolchain.run(nvcc.choose("sm_90a").path, *flags, source, "-o", tmp_path / "out")
        sections.append(executable_sections((tmp_path / "out").read_bytes()))
    assert len(sections[0]) == len(codes)
    assert sections[0] == sections[1]


def executable_sections(elf):
    (table,), (count,) = struct.unpack_from("Q", elf, 40), struct.unpack_from("H", elf, 60)
    headers = (struct.unpack_from("8xQ8xQQ", elf, table + 64 * n) for n in range(count))
    return sorted(elf[start : start + size] for flags, start, size in headers if flags & 4)
