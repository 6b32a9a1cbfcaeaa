"""The estimate of the remaining time, and the progress that it is made from, on a simulated clock."""

import io
import sys
from functools import partial

import numpy as np
import pytest

from splatent_core.cli import terminal
from splatent_core.progress import split_progress, weight_progress
from splatent_core.sfm.stages import StageReporter
from splatent_core.system.remaining_time import RemainingTimeEstimator, format_duration


class Timeline:
    """A clock, and a progress callback that records each estimate."""

    def __init__(self):
        self.seconds, self.estimates = 0.0, []
        self.estimator = RemainingTimeEstimator(self.get_seconds)

    def get_seconds(self):
        return self.seconds

    def report_progress(self, done, total, preview=None):
        self.estimates.append((self.seconds, self.estimator.estimate_seconds(done / total)))

    def run_steps(self, progress, durations):
        for done, duration in enumerate([0, *durations]):
            self.seconds += duration
            progress(done, len(durations))

    def assert_estimates_within(self, factor, start_time):
        """Of the truth, from `start_time` until 2 s before the end."""
        pairs = [(time, estimate) for time, estimate in self.estimates if start_time <= time < self.seconds - 2]
        ratios = [(estimate or 0) / (self.seconds - time) for time, estimate in pairs]
        assert 1 / factor < min(ratios) <= max(ratios) < factor


def test_a_compilation_and_a_slow_first_step_do_not_inflate_the_estimate():
    timeline = Timeline()
    timeline.run_steps(timeline.report_progress, [5] * 14)
    timeline.run_steps(timeline.report_progress, [20, *[0.1] * 500])
    timeline.assert_estimates_within(1.02, 70 + 20 + 4)


def test_a_compilation_between_two_stages_does_not_inflate_the_estimate():
    timeline = Timeline()
    first, second = split_progress(timeline.report_progress, 5, 50)
    timeline.run_steps(first, [0.5] * 10)
    timeline.run_steps(lambda done, total: second(0, 1), [0.1] * 200)
    timeline.run_steps(second, [0.1] * 500)
    timeline.assert_estimates_within(1.02, 25 + 4)


def test_a_few_long_steps_have_an_estimate_after_the_first():
    timeline = Timeline()
    timeline.run_steps(timeline.report_progress, [30] * 3)
    timeline.assert_estimates_within(1.01, 30)


def test_weighted_stages_and_steps_are_proportional_to_time():
    timeline, step_costs = Timeline(), [1] * 200 + [4] * 100
    first, second = split_progress(timeline.report_progress, 100, sum(step_costs))
    timeline.run_steps(first, [1] * 10)
    timeline.run_steps(weight_progress(second, step_costs), [0.1 * cost for cost in step_costs])
    timeline.assert_estimates_within(1.01, 14)


@pytest.mark.parametrize("slowdown", [0.5, 1, 4])
def test_solver_stages_adapt_to_the_machine_and_to_a_retry(slowdown):
    timeline, noise = Timeline(), np.random.default_rng(0).uniform(0.8, 1.2, 500) / 500
    reporter = StageReporter(timeline.report_progress, timeline.get_seconds)
    timeline.run_steps(lambda *_: reporter.report_stage("features", 0, 20, 40), [15])  # A compilation.
    for label, cost, later_cost in (("features", 20, 40), ("matching", 30, 10), ("mapping", 10, 0)):
        timeline.run_steps(reporter.create_stage(label, cost, later_cost), slowdown * cost * noise)
    timeline.assert_estimates_within(1.5, 15 + 12 * slowdown)
    timeline.estimates.clear()
    timeline.seconds += 0.1
    start_time = timeline.seconds
    timeline.run_steps(reporter.create_stage("retry", 100, 0), slowdown * 100 * noise)
    timeline.assert_estimates_within(1.5, start_time + 20 * slowdown)


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.2, "1 s"), (12.4, "12 s"), (43, "45 s"), (170, "3 min"), (9000, "2.5 h")]
)
def test_durations_are_rounded(seconds, expected):
    assert format_duration(seconds) == expected


def test_the_terminal_bar_shows_the_remaining_time(monkeypatch):
    timeline, stderr = Timeline(), io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(terminal, "RemainingTimeEstimator", partial(RemainingTimeEstimator, timeline.get_seconds))
    with terminal.open_progress_bar("Fit") as progress:
        timeline.seconds = 10
        progress(1, 5)
    assert "20%" in stderr.getvalue() and "about 40 s left" in stderr.getvalue()
