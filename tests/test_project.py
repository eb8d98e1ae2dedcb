import ast
import re
import shutil
import zipfile
from collections import defaultdict
from xml.etree import ElementTree

import pytest

from tests.helpers import EXAMPLES, ROOT, run_python


@pytest.mark.parametrize(
    ("script", "file"), [("op_reference.py", "ops.md"), ("ratio_chart.py", "ratios.svg")]
)
def test_what_is_generated_for_the_manual_is_current(script, file):
    generated = run_python(ROOT / "scripts" / script).stdout
    assert generated == (ROOT / "docs" / file).read_text(), "run `make docs`"


def test_importing_loads_nothing_heavy_and_every_public_name_exists():
    script = """
        import sys, graphc
        print(sorted({"numpy", "networkx", "yaml"} & sys.modules.keys()))
        from graphc import *
        print(sorted({"matplotlib", "onnx", "pyarrow", "pygraphviz"} & sys.modules.keys()))
    """
    done = run_python(script=script)
    assert (done.stdout, done.stderr) == ("[]\n[]\n", "")


@pytest.mark.parametrize("first", ["load", "from_networkx", "custom"])
def test_what_looks_up_ops_by_name_knows_them_all_without_other_imports(first):
    script = f"""
        import graphc
        graphc.{first}
        from graphc.ops.vocabulary import VOCABULARY
        known = set(VOCABULARY)
        from graphc import *
        print(VOCABULARY.keys() - known)
    """
    assert run_python(script=script).stdout == "set()\n"


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (ROOT / "graphc").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {name: each for name, each in places.items() if len(each) > 1} == {}


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build")
    )
    built = run_python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = {name for name in wheel.namelist() if name.startswith("graphc/")}
    files = (path for folder in ("graphc", "templates") for path in (source / folder).rglob("*.*"))
    names = {str(path.relative_to(source)) for path in files if path.suffix != ".pyc"}
    assert shipped == {re.sub("^templates", "graphc/templates", name) for name in names}
    done = run_python(
        "-m", "graphc", "emit", EXAMPLES / "mnist.yaml", "--out", "cuda", cwd=tmp_path / "site"
    )
    assert done.returncode == 0, done.stderr


def test_the_charts_labels_lie_within_it():
    chart = ElementTree.parse(ROOT / "docs" / "ratios.svg").getroot()
    labels = [each for each in chart if each.get("text-anchor") == "start"]
    ends = [float(each.get("x")) + 8 * len(each.text) for each in labels]
    assert max(ends) < float(chart.get("width"))
