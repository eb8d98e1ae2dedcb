"""What is public is kept for good, so every change to it shows in tests/snapshots/api.txt."""

import argparse
import inspect
import re

import graphc
from graphc.cli.main import COMMANDS
from graphc.optim.optimizer import Optimizer
from graphc.public import Public
from graphc.schedule.origins import Kernel
from tests.helpers import ROOT

MODULES = "collectives custom estimators nn onnx_backend optim random testing".split()
MADE_FOR_USERS = {"Array", "Context", "Error", "Kernel", "Optimizer", "Plan", "Program", "Value"}


def arguments(function):
    if not inspect.isroutine(function) and not inspect.isclass(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members(class_):
    if issubclass(class_, Public):
        return class_._public.split()
    return [name for name in vars(class_) if not name.startswith("_")]


def public_things():
    things = {"Kernel": Kernel, "Optimizer": Optimizer}
    things |= {name: getattr(graphc, name) for name in graphc.__all__ if name not in MODULES}
    for name in MODULES:
        module = getattr(graphc, name)
        things |= {f"{name}.{each}": getattr(module, each) for each in module.__all__}
    return sorted(things.items())


def python_names():
    for name, thing in public_things():
        yield name + ("" if name in MADE_FOR_USERS else arguments(thing))
        for member in members(thing) if inspect.isclass(thing) else ():
            yield f"{name}.{member}{arguments(getattr(thing, member, None))}"


def command_lines():
    commands = argparse.ArgumentParser(prog="graphc").add_subparsers()
    for command in COMMANDS:
        command.add_to(commands)
    for name, parser in commands.choices.items():
        yield " ".join(["graphc", name, *re.findall(r"--[a-z-]+", parser.format_usage())])


def test_the_public_names_and_flags_are_as_reviewed(request):
    file = ROOT / "tests" / "snapshots" / "api.txt"
    lines = [*python_names(), *command_lines()]
    if request.config.getoption("--update-snapshots"):
        file.write_text("\n".join(lines) + "\n")
    assert lines == file.read_text().splitlines(), "add, but do not change; then `make snapshots`"


def test_every_public_name_has_a_docstring():
    things = dict(public_things()) | {name: getattr(graphc, name) for name in MODULES}
    for name, thing in public_things():
        for member in members(thing) if inspect.isclass(thing) else ():
            found = inspect.getattr_static(thing, member, None)
            if inspect.isroutine(found) or isinstance(found, property):  # a field can have none
                things[f"{name}.{member}"] = getattr(thing, member)
    # A dataclass without a docstring is given its signature as one.
    docs = {name: (thing.__doc__ or "").strip() for name, thing in things.items()}
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []


def test_objects_offer_only_members_that_exist_and_that_the_manual_has():
    g = graphc.Graph()
    program = graphc.compile(y := g.input("x", (1, 2)) + 1, on="cpu")
    plan, result = program.plan(), program(x=[[1, 2]])
    pages = (page for page in (ROOT / "docs").glob("*.md") if page.stem != "architecture")
    mentioned = set(re.findall(r"[.`](\w+)", "".join(page.read_text() for page in pages)))
    for thing in (g, y, program, plan, plan.kernels[0], result, result.context, graphc.optim.SGD()):
        assert all(hasattr(thing, name) for name in dir(thing))
        assert set(dir(thing)) <= mentioned
