"""Whatever a model file holds, loading it gives a graph or raises `graphc.Error`.

For a longer search: FUZZ_EXAMPLES=100000 pytest tests/frontends/test_fuzz.py
"""

import contextlib
import copy
import inspect
import math
import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import graphc
from graphc.frontends import model_file
from graphc.frontends.document import parse_document
from graphc.ops.operation import VOCABULARY
from tests.frontends import test_blocks, test_model_file, test_scans

searching = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
)
TEXTS = [test_model_file.MODEL, test_scans.MODEL, test_blocks.MODEL]
INPUTS = {
    "scalar": {"shape": []},
    "empty": {"shape": [0, 3]},
    "rows": {"shape": ["batch", 4]},
    "ids": {"shape": ["batch"], "dtype": "int32"},
    "flags": {"shape": [4], "dtype": "bool"},
    "frames": {"shape": ["batch", "time", 4], "dtype": "float16"},
    "images": {"shape": ["batch", 2, 4, 4]},
}
WORDS = sorted({word.strip(":,[]{}") for text in TEXTS for word in text.split()})
WORDS += [
    "when",
    "each",
    "last",
    "share",
    "name",
    "context",
    "recompute",
    "out",
    "<<",
    "random/x",
    "\0",
]
WORDS += ["data", "file", "columns", "categorical", "standardize", "holdout", "report"]

small = st.integers(-2, 5)
extreme = st.sampled_from([2**40, 2**63, -(10**30), 1e300, 1e-300, math.inf, math.nan])
scalars = st.one_of(small, extreme, st.floats(-2, 2), st.booleans(), st.none(), st.text(max_size=3))
words = st.sampled_from(WORDS)
values = st.recursive(
    scalars | words | st.sampled_from([*INPUTS, "float64", "int8"]),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(words, items, max_size=2),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "model.yaml"

    def load(content):
        is_text = isinstance(content, bytes)
        path.write_bytes(content if is_text else yaml.safe_dump(content).encode())
        with contextlib.suppress(graphc.Error):
            assert isinstance(graphc.load(path), graphc.Graph)

    with pytest.MonkeyPatch.context() as patch:  # so that the limit is reached sooner
        patch.setattr(model_file, "MOST_PRIMITIVES", 500)
        yield load


def plain(data):
    if isinstance(data, dict):
        return {key: plain(item) for key, item in data.items()}
    return [plain(item) for item in data] if isinstance(data, list) else data


def slots_in(data):
    """Each mapping or list within, with each of its keys."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from slots_in(data[key])


@searching
@given(st.sampled_from(TEXTS), st.data())
def test_edited_text(load, text, data):
    content = bytearray(text.encode())
    signs = st.sampled_from([*"{}[]:,&*!|>'\"%@`#?-$\t\n\\", "&a ", "*a", "<<: ", "---\n"])
    for _ in range(data.draw(st.integers(1, 4))):
        start, length = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 8))
        content[start : start + length] = data.draw(st.binary(max_size=3) | signs.map(str.encode))
    load(bytes(content))


@searching
@given(st.sampled_from(TEXTS), st.data())
def test_edited_structure(load, text, data):
    model = plain(parse_document(text, "model"))
    for _ in range(data.draw(st.integers(1, 3))):
        slots = list(slots_in(model))
        (parent, key), (other, other_key) = (data.draw(st.sampled_from(slots)) for _ in range(2))
        if isinstance(parent, dict):
            key = data.draw(st.just(key) | words)
        parent[key] = data.draw(values | st.just(copy.deepcopy(other[other_key])))
    load(model)


@searching
@given(st.sampled_from(sorted(VOCABULARY)), st.data())
def test_any_op_with_any_arguments(load, op, data):
    node = {"op": op, "in": []}
    for name, parameter in inspect.signature(VOCABULARY[op]).parameters.items():
        is_required = parameter.default is parameter.empty and name not in ("graph", "self")
        if is_required and parameter.annotation in ("Value", "Any", parameter.empty):
            node["in"].append(data.draw(st.sampled_from(list(INPUTS)) | values))
        elif is_required or data.draw(st.integers(0, 2)) == 0:
            node[name] = data.draw(small | st.lists(small, max_size=3) | values)
    node = {key: option for key, option in node.items() if key not in ("graph", "self")}
    load({"graphc": 1, "inputs": INPUTS, "nodes": {"y": node}})
