"""Interrupts, with the real PyCUDA. No kernel runs, so a step is whole if all its launches are."""

import itertools

import pytest

from graphc.model.faults import FaultWatch
from tests.runtime.interrupting import STEPS_A_LOOP, USES, Counters, at_point

pytestmark = [pytest.mark.slow, pytest.mark.machine("12.4", "a100", "a100")]


@pytest.mark.parametrize("on", ["cuda:0", "cuda:0/2", "cuda:all"])
def test_an_interrupt_leaves_no_context_pushed_and_no_step_in_part(
    on, driver, tmp_path, monkeypatch
):
    def launches():
        model.graph.params["a"].sync()
        return len(driver.calls("kernel"))

    monkeypatch.setattr(Counters, "check", lambda *_: None)
    monkeypatch.setattr(FaultWatch, "_check_result", lambda *_: None)  # no kernel writes the flag
    model = Counters(on, tmp_path)
    for use, steps in USES.items():
        launches(), use(model)
        whole = launches()
        is_stepwise = steps == STEPS_A_LOOP and len(model.step.contexts) > 1
        allowed = range(0, whole + 1, whole // STEPS_A_LOOP) if is_stepwise else (0, whole)
        for number in itertools.count():
            try:
                with at_point(number):
                    use(model)
                break
            except KeyboardInterrupt:
                assert driver.pushed_contexts == 0, (use, number)
                assert launches() in allowed, (use, number)
        assert number > 20 and bool(whole) == bool(steps)
