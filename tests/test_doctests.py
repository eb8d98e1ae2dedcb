"""Every example in graphc's docstrings runs, in a folder that has the examples.

They are found in the source, so that those of nested functions count, and no module is imported
for its docstrings' sake. Each sees `graphc`, `nn` and `np`, and no other name.
"""

import ast
import doctest
import re
import sys
from unittest import mock

import numpy as np
import pytest

import graphc
from graphc import nn
from graphc.ops.vocabulary import VOCABULARY
from tests.helpers import EXAMPLES, ROOT

OPTIONAL_LIBRARIES = {"onnx": "onnx", "views/drawing": "pygraphviz", "training/plot": "matplotlib"}
NEVER_IMPORTED = {"pycuda", "mpi4py"}


def doctests():
    for path in sorted((ROOT / "graphc").rglob("*.py")):
        source = path.read_text()
        for node in ast.walk(ast.parse(source)) if ">>> " in source else ():
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and re.search(r"^ *>>> ", text, re.MULTILINE):
                file = str(path.relative_to(ROOT))
                yield pytest.param(file, node.lineno, text, id=f"{file}:{node.lineno}")


DOCTESTS = list(doctests())


def test_the_examples_are_found():
    assert any("nn.dense(" in each.values[-1] for each in DOCTESTS)


@pytest.mark.parametrize(("file", "line", "text"), DOCTESTS)
def test_the_example_prints_what_it_shows(file, line, text, tmp_path, monkeypatch):
    for part, library in OPTIONAL_LIBRARIES.items():
        if part in file:
            pytest.importorskip(library)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    names = {"graphc": graphc, "nn": nn, "np": np, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(text, names, file, file, line - 1)
    absent, report = NEVER_IMPORTED - sys.modules.keys(), []
    with mock.patch.dict(VOCABULARY):  # which a custom op joins
        results = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)
    assert not absent & sys.modules.keys()
