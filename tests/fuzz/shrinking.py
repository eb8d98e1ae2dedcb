"""Making a failure small.

Every attempt costs a compile, which rules out the hundreds that Hypothesis would make. Edits to
the statements of a script need a few dozen.
"""

import ast
import copy
from dataclasses import replace

from graphc.ops.core import Builder, Value
from tests.fuzz.checking import check
from tests.fuzz.scripts import Script
from tests.fuzz.writer import has_abbreviated_size

_LEAVES = "given", "param", "constant"


def shrink(device, failure, attempts=40):
    tried = set()
    while True:
        for trial, texts in _smaller(failure):
            if (key := repr((trial, texts))) in tried:
                continue
            if len(tried) >= attempts:
                return failure
            tried.add(key)
            found = check(device, trial, texts).failures
            if same := [each for each in found if each.kind == failure.kind]:
                failure = same[0]
                break
        else:
            return failure


def _smaller(failure):
    trial, texts = failure.trial, failure.texts
    if len(texts) > 1:
        for dropped in texts:
            yield trial, {tag: text for tag, text in texts.items() if tag != dropped}
        return
    ((tag, text),) = texts.items()
    if trial.simpler():
        yield replace(type(trial)(), sizes=trial.sizes, training=trial.training), texts
    for edited in _edits(text):
        if edited != text and _builds(edited):
            yield trial, {tag: edited}
    for simpler in trial.simpler():
        yield simpler, texts


def _builds(text):
    try:
        script = Script(Builder()).run(text)
    except Exception:
        return False
    return bool(script.outputs or script.updates)


def _edits(text):
    tree, values = ast.parse(text), Script(Builder()).run(text).names if _builds(text) else {}
    yield _pruned(tree)
    places = [(b, n) for b, block in enumerate(_blocks(tree)) for n in range(len(block))]
    for number, position in reversed(places):
        for replacement in _replacements(_blocks(tree)[number][position], values):
            edited = copy.deepcopy(tree)
            _blocks(edited)[number][position : position + 1] = ast.parse(replacement).body
            yield _pruned(edited)


def _replacements(statement, values):
    match statement:
        case ast.With(body=body):
            yield ast.unparse(body)
        case ast.Expr():
            yield ""
        case ast.Assign([ast.Name(name)], expression):
            if isinstance(expression, ast.Call) and ast.unparse(expression.func) in _LEAVES:
                return
            if isinstance(x := values.get(name), Value) and not has_abbreviated_size(str(x.shape)):
                filling = range(1) if x.dtype.kind == "i" else "halves"  # it may be an index
                yield f"{name} = given('${name}', {x.shape}, {x.dtype.name!r}, {filling!r})"
            for operand in sorted(_names(expression, ast.Load)):
                if operand[1:].isdigit():
                    yield f"{name} = {operand}"


def _blocks(tree):
    return [
        x.body for x in ast.walk(tree) if isinstance(x, ast.Module | ast.With | ast.FunctionDef)
    ]


def _names(tree, use):
    return {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _pruned(tree):
    """Its text, without what nothing uses."""
    tree, size = copy.deepcopy(tree), None
    while size != (size := sum(map(len, _blocks(tree)))):
        used = _names(tree, ast.Load)
        for block in _blocks(tree):
            block[:] = [x for x in block if _is_needed(x, used)]
    return ast.unparse(tree).replace("\n\n", "\n")


def _is_needed(statement, used):
    match statement:
        case ast.Assign():
            return bool(_names(statement, ast.Store) & used)
        case ast.FunctionDef(name):
            return name in used
        case ast.With(body=body):
            return bool(body)
    return True
