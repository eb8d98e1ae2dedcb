"""Whatever a model file holds, loading it gives a graph or raises `graphc.Error`.

Refusing everything would satisfy that, so each search must also load a fair share of its files.
For a longer search: FUZZ_EXAMPLES=100000 pytest tests/frontends/test_fuzz.py
"""

import copy
import inspect
import math
import os
import warnings

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import graphc
from graphc.frontends import model_file
from graphc.frontends.document import parse_document
from graphc.ir.dag import Computation
from graphc.ops.vocabulary import VOCABULARY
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
edit_counts = st.just(1) | st.integers(1, 4)  # few files survive several
extreme = st.sampled_from([2**40, 2**63, -(10**30), 1e300, 1e-300, math.inf, math.nan])
scalars = st.one_of(small, extreme, st.floats(-2, 2), st.booleans(), st.none(), st.text(max_size=3))
words = st.sampled_from(WORDS)
values = st.recursive(
    scalars | words | st.sampled_from([*INPUTS, "float64", "int8"]),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(words, items, max_size=2),
    max_leaves=5,
)


@pytest.fixture
def share_loaded(tmp_path, monkeypatch):
    """Of the files that a strategy draws."""
    path, outcomes = tmp_path / "model.yaml", []
    monkeypatch.setattr(model_file, "MOST_PRIMITIVES", 500)  # so that the limit is reached sooner

    def load(content):
        is_text = isinstance(content, bytes)
        path.write_bytes(content if is_text else yaml.safe_dump(content, sort_keys=False).encode())
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                graph = graphc.load(path)
        except graphc.Error:
            outcomes.append(False)
        else:
            Computation(graph.dag, tuple(graph.dag)).verify()
            outcomes.append(True)

    def search(files):
        searching(given(files)(load))()
        return sum(outcomes) / len(outcomes)

    return search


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


@st.composite
def edited_texts(draw):
    content = bytearray(draw(st.sampled_from(TEXTS)).encode())
    signs = st.sampled_from([*"{}[]:,&*!|>'\"%@`#?-$\t\n\\", "&a ", "*a", "<<: ", "---\n"])
    for _ in range(draw(edit_counts)):
        start, length = draw(st.integers(0, len(content))), draw(st.integers(0, 8))
        content[start : start + length] = draw(st.binary(max_size=3) | signs.map(str.encode))
    return bytes(content)


@st.composite
def edited_structures(draw):
    model = plain(parse_document(draw(st.sampled_from(TEXTS)), "model"))
    for _ in range(draw(edit_counts)):
        slots = list(slots_in(model))
        (parent, key), (other, other_key) = (draw(st.sampled_from(slots)) for _ in range(2))
        if isinstance(parent, dict):
            key = draw(st.just(key) | words)
        parent[key] = draw(values | st.just(copy.deepcopy(other[other_key])))
    return model


@st.composite
def single_ops(draw):
    op = draw(st.sampled_from(sorted(VOCABULARY)))
    node = {"op": op, "in": []}
    for name, parameter in inspect.signature(VOCABULARY[op]).parameters.items():
        is_required = parameter.default is parameter.empty and name not in ("graph", "self")
        if is_required and parameter.annotation in ("Value", "Any", parameter.empty):
            node["in"].append(draw(st.sampled_from(list(INPUTS)) | values))
        elif is_required or draw(st.integers(0, 2)) == 0:
            node[name] = draw(small | st.lists(small, max_size=3) | values)
    node = {key: option for key, option in node.items() if key not in ("graph", "self")}
    return {"graphc": 1, "inputs": INPUTS, "nodes": {"y": node}}


def test_edited_text(share_loaded):
    assert 0.01 < share_loaded(edited_texts()) < 0.9


def test_edited_structure(share_loaded):
    assert 0.01 < share_loaded(edited_structures()) < 0.9


def test_any_op_with_any_arguments(share_loaded):
    assert 0.05 < share_loaded(single_ops()) < 0.9
