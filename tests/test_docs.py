"""The manual's code blocks run, in order, in a folder that has the examples and a model.onnx."""

import re
import shlex

import numpy as np
import pytest

import graphc
from graphc.card import H100
from graphc.ir.dag import Computation
from graphc.kernels.family import LoweringOptions
from graphc.kernels.registry import lower
from graphc.passes.specialize import Setting
from graphc.pipeline import optimize
from tests.helpers import EXAMPLES, ROOT, normal, run_python
from tests.onnx_import.models import parse, saved

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
ENCODER = """
    (int64[batch_size, length] input_ids) => (float[batch_size, length, 4] last_hidden_state)
    { last_hidden_state = Gather(table, input_ids) }
"""


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def pages_with_code():
    for page in PAGES:
        if blocks_of(page, "(?:python|yaml)"):
            yield pytest.param(page, marks=[pytest.mark.gpu] * (page == "exchange.md"))


@pytest.mark.parametrize("page", list(pages_with_code()))
@pytest.mark.slow
def test_the_code_runs(page, tmp_path):
    if any("import torch" in code for code in blocks_of(page, "python")):
        pytest.importorskip("torch")
    (tmp_path / "examples").symlink_to(EXAMPLES)
    saved(parse(ENCODER, table=normal(8000, 4)), tmp_path)
    np.savez(tmp_path / "inputs.npz", input_ids=[[1, 2, 3]])
    for text in blocks_of(page, "yaml"):
        (tmp_path / "model.yaml").write_text(text)
        graphc.load(tmp_path / "model.yaml")
    lines = "".join(blocks_of(page, "sh")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("graphc ")]
    (tmp_path / "page.py").write_text("".join(blocks_of(page, "python")))
    for arguments in (*(["-m", *command] for command in commands), ["page.py"]):
        done = run_python(*arguments, cwd=tmp_path)
        assert done.returncode == 0, f"{shlex.join(arguments)}\n{done.stderr}"
    if page == "README.md":
        assert float(done.stdout) > 0.9


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub("```.*?```", "", PAGES[page].read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (PAGES[page].parent / (file or page)).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert anchor in ("", *anchors), f"{file}#{anchor}"


def test_the_architectures_walk_shows_what_the_compiler_makes():
    (code,), names = blocks_of("architecture.md", "python"), {}
    exec(code, names)
    built = Computation(names["g"].dag, tuple(value.node for value in names["outputs"]), {})
    optimized = optimize(built, Setting({"batch": 4096}), 1).computation
    lowered = lower(optimized, LoweringOptions(H100, "float32"))
    stages = built, optimized, lowered, names["plan"], names["plan"].kernels[0].source
    for shown, stage in zip(blocks_of("architecture.md", "text"), stages, strict=True):
        assert shown.rstrip() in str(stage)


@pytest.mark.parametrize("page", PAGES)
def test_every_source_file_that_is_named_exists(page):
    folders = "|".join(path.name for path in (ROOT / "graphc").iterdir() if path.is_dir())
    pattern = rf"`((?:{folders}|graphc|templates|tests)/[\w/.]+)`"
    for name in re.findall(pattern, PAGES[page].read_text()):
        assert (ROOT / name).exists() or (ROOT / "graphc" / name).exists(), name
