"""Running scripts as one program, and comparing each with the oracle."""

import traceback
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import graphc
from graphc.ops.core import Builder
from tests.fuzz import duals, ranks
from tests.fuzz.oracle import Oracle
from tests.fuzz.scripts import SIZE_NAMES, Script
from tests.fuzz.trials import Trial


@dataclass(frozen=True)
class Failure:
    trial: Trial
    texts: dict[str, str]  # scripts by their tags, on which their data depends
    kind: str  # which stays the same while it shrinks
    details: str

    def __str__(self):
        texts = ", ".join(f'{tag}="""\n{text}\n"""' for tag, text in self.texts.items())
        details = "".join(f"# {line}\n" for line in self.details.splitlines())
        return f"{details}assert_agrees(device, {self.trial}, {texts})"


@dataclass
class Findings:
    failures: list[Failure] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    def __iadd__(self, other):
        self.failures += other.failures
        self.counts += other.counts
        return self


def assert_agrees(device, trial, **texts):
    """What a failure prints is a call of this, so that it can be pasted into a test."""
    findings = ranks.among(len(trial.rows) or 1, lambda: check(device, trial, texts))
    assert not findings.failures, findings.failures[0].details
    assert findings.counts["elements"] > findings.counts["open"], "nothing was compared"


def check(device, trial, texts):
    """If the program as a whole fails, its halves are tried, down to the script at fault."""
    try:
        findings, results = Findings(), _run(device, trial, texts)
        for tag, text in texts.items():
            findings += _compare(trial, tag, text, *results[tag])
        return findings
    except Exception as error:
        failure = _raised(trial, texts, error)
    findings, tags = Findings(), list(texts)
    for half in (tags[::2], tags[1::2]) if len(tags) > 1 else ():
        findings += check(device, trial, {tag: texts[tag] for tag in half})
    if not any(each.kind == failure.kind for each in findings.failures):
        findings.failures.append(failure)
    return findings


def _raised(trial, texts, error):
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{x.filename.rpartition('/')[2]}:{x.lineno} {x.name}" for x in frames[-4:]]
    details = f"{type(error).__name__}: {str(error)[:1500]}\nin {' > '.join(places)}"
    return Failure(trial, texts, f"{type(error).__name__} in {places[-1]}", details)


def _run(device, trial, texts):
    """For each script, its outputs in each call, and the state that it is left with."""
    on = [device] * trial.contexts if device.startswith("cuda") else f"{device}/{trial.contexts}"
    with graphc.Graph() as graph, trial.in_force():
        scripts = {tag: Script(graph, f"{tag}_").run(text) for tag, text in texts.items()}
        # An input for every size, and something that has the batch, whatever the scripts use.
        sized = [graph.input(name, (name,)) for name in SIZE_NAMES]
        values = [x for script in scripts.values() for x in script.outputs] + sized
        program = graphc.compile(
            values,
            updates={old: new for x in scripts.values() for old, new in x.updates.items()},
            on=on,
            parallel=trial.parallel,
            training=trial.training,
            precision=trial.precision,
            dynamic=trial.dynamic,
            batch_invariant=trial.batch_invariant,
        )
        feeds = [_feed(scripts.values(), trial.sizes, call) for call in range(trial.calls)]
        if trial.rows:
            feeds = [ranks.own_rows(feed, graph, trial) for feed in feeds]
        stacks = _stacked_outputs(program, feeds, trial.loops)
        outputs = iter(ranks.gathered(stacks, values, trial) if trial.rows else stacks)
        state = {name: _whole(graph.store.read(name)) for name in graph.states}
        if trial.rows:
            ranks.assert_alike(state.values())
    return {
        tag: (
            [next(outputs) for _ in script.outputs],
            {name: array for name, array in state.items() if script.tag in name},
        )
        for tag, script in scripts.items()
    }


def _feed(scripts, sizes, call):
    feed = {name: np.zeros(sizes[name]) for name in SIZE_NAMES}
    return feed | {name: x for each in scripts for name, x in each.inputs(sizes, call).items()}


def _stacked_outputs(program, feeds, loops):
    if loops:
        stacks = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
        return list(map(_whole, program.loop(stacks)))
    calls = [program(feed) for feed in feeds]
    return [np.stack(list(map(_whole, each))) for each in zip(*calls, strict=True)]


def _whole(array):
    if array.spread.split is None:
        assert len({x.numpy().tobytes() for x in array.shards}) == 1, "the replicas differ"
    return array.numpy()


def _compare(trial, tag, text, outputs, state):
    script = Script(Builder(), f"{tag}_", plain=True).run(text)
    oracle = Oracle(script.graph, script.outputs, script.updates, trial)
    pairs, counts = {}, Counter(graphs=1)
    leaves = {name: x.value for name, x in oracle.state.items()} | script.inputs(trial.sizes, 0)
    verdicts = [duals.judge(*asked, leaves, trial) for asked in script.gradients]
    verdicts += [duals.judge_jvp(*asked, leaves, trial) for asked in script.jvps]
    for number, verdict in enumerate(verdicts):
        counts.update(gradients=1, judged=not verdict.is_open)
        if verdict.problem:
            details = f"gradient {number} {verdict.problem}"
            return Findings([Failure(trial, {tag: text}, "wrong gradient", details)], counts)
    for call in range(trial.calls):
        for number, ball in enumerate(oracle(script.inputs(trial.sizes, call))):
            pairs[f"output {number} of call {call}"] = outputs[number][call, ...], ball
    pairs |= {name: (actual, oracle.state[name]) for name, actual in state.items()}
    for label, (actual, ball) in pairs.items():
        if problem := _difference(actual, ball):
            return Findings([Failure(trial, {tag: text}, "differs", f"{label} {problem}")], counts)
        if label not in state or label in oracle.updated:
            exact, unknown = int(np.sum(ball.radius == 0)), int(np.sum(ball.is_unknown))
            counts.update(elements=actual.size, exact=exact, open=unknown)
    return Findings([], counts)


def _difference(actual, ball):
    expected = ball.value
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    with np.errstate(all="ignore"):
        wrong = np.argwhere(ball.excludes(actual))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    found = f"{actual[at]} at {at}, not {expected[at]} ± {ball.radius[at]:.2g}"
    return f"has {found}; {len(wrong)} of its {actual.size} elements are wrong"
