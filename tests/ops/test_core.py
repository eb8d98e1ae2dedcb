"""`Value` and `Builder` find their functions by name, and are typed all the same."""

import ast
import inspect
import re

import pytest

from graphc.ops import core
from graphc.ops.vocabulary import METHODS, VOCABULARY
from tests.helpers import ROOT, run_python


def test_every_name_that_the_core_calls_is_there_once_it_is_imported():
    source = inspect.getsource(core)
    ops = set(re.findall(r'(?:_OPS\[|_unary\(|_binary\(|_both_ways\()"(\w+)"', source))
    assert {"add", "negative", "less", "zeros", "sum"} <= ops
    assert set(re.findall(r'_METHODS\["(\w+)"', source)) == set(METHODS)
    script = f"""
        from graphc.ops.core import METHODS, VOCABULARY
        print({ops} - VOCABULARY.keys(), {set(METHODS)} - METHODS.keys())
    """
    assert run_python(script=script).stdout == "set() set()\n"


@pytest.mark.parametrize("name", sorted(vars(core.Builder).keys() & {*VOCABULARY, *METHODS}))
def test_a_graphs_method_agrees_with_the_function_that_it_calls(name):
    def described(function):
        parameters = list(inspect.signature(function).parameters.values())
        return parameters[1:], function.__doc__.splitlines()[0]

    assert described(getattr(core.Builder, name)) == described((VOCABULARY | METHODS)[name])


@pytest.mark.parametrize("package", ["ir", "ops"])
def test_no_module_imports_a_package_that_it_is_in(package):
    """That would hide a cycle from the import contract, behind look-ups at call time."""
    for file in (ROOT / "graphc" / package).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):  # `import graphc.x` binds `graphc`
                assert not any(x.name.split(".")[0] == "graphc" for x in node.names), file
            elif isinstance(node, ast.ImportFrom) and node.module == "graphc":
                assert package not in [x.name for x in node.names], file


VALUES = """
    h + 1; 1 - h; 2.0 / h; h**2; -h; abs(h); ~(h < 0); h @ w; h < 0; 0 < h; h == y; h != 1; h[0];
    (h < 0) & (y > 0); h.sum(); h.T; h.at[0].set(1); graphc.tanh(h); graphc.add(h, 1);
    graphc.less(h, 1); g.zeros(3); h.graph.constant(1)
"""


@pytest.mark.slow
def test_mypy_knows_that_a_users_expressions_are_values(tmp_path):
    pytest.importorskip("mypy")
    lines = [
        "from typing import assert_type",
        "import graphc",
        "g = graphc.Graph()",
        "h, y, w = g.input('h', (2, 2)), g.input('y', (2, 2)), g.param('w', shape=(2, 2))",
        *(f"assert_type({each.strip()}, graphc.Value)" for each in VALUES.split(";")),
        "g.zeros(3, dtpye='int32')  # type: ignore[call-arg]",
    ]
    (script := tmp_path / "user.py").write_text("\n".join(lines))
    done = run_python("-m", "mypy", "--follow-imports=silent", script, cwd=ROOT)
    assert done.returncode == 0, done.stdout
