"""Converts the stages of estimating cameras, whose number and sizes depend on the capture, to one progress."""

import logging
import time
from collections.abc import Callable

from torch import Tensor

from ..progress import Progress, report_fraction

_PRIOR_COST = 3.0
"""The weight of the expected speed against the measured one, in the units of `workload`."""
_MAX_INTERVAL_SECONDS = 1.0
"""A longer time between two reports is a kernel's compilation, which says nothing about the speed of later work."""


class StageReporter:
    """Reports the elapsed fraction of the expected time, and logs each stage's label. `clock` returns seconds.

    Costs are in the units of `workload`. The running stage is extrapolated at its own speed, and later stages at the
    mean speed so far.
    """

    def __init__(self, progress: Progress, clock: Callable[[], float] = time.monotonic) -> None:
        self._progress, self._clock = progress, clock
        self._report_time, self._elapsed, self._stage_elapsed = clock(), 0.0, 0.0
        self._label, self._done_cost, self._stage_cost, self._finished_cost = "", 0.0, 0.0, 0.0

    @property
    def has_started(self) -> bool:
        return bool(self._label)

    def report_stage(self, label: str, done_cost: float, stage_cost: float, later_cost: float) -> None:
        """`done_cost` is a part of `stage_cost`. A new `label`, or a lower `done_cost`, starts a new stage."""
        previous_time, self._report_time = self._report_time, self._clock()
        interval = min(self._report_time - previous_time, _MAX_INTERVAL_SECONDS)
        self._elapsed, self._stage_elapsed = self._elapsed + interval, self._stage_elapsed + interval
        if label != self._label:
            logging.getLogger("splatent").info("Splatent: %s", label)
        if label != self._label or done_cost < self._done_cost:
            self._stage_elapsed, self._finished_cost = 0.0, self._finished_cost + self._stage_cost
        self._label, self._done_cost, self._stage_cost = label, done_cost, stage_cost
        remaining = self._estimate_remaining_seconds(later_cost)
        report_fraction(self._progress, self._elapsed / (self._elapsed + remaining) if remaining > 0 else 1)

    def _estimate_remaining_seconds(self, later_cost: float) -> float:
        """Each ratio is in seconds per unit of cost."""
        earlier_ratio = (self._elapsed - self._stage_elapsed + _PRIOR_COST) / (self._finished_cost + _PRIOR_COST)
        # A stage that has reported nothing yet, such as a bundle adjustment, advances at the earlier speed.
        done_cost = self._done_cost or min(self._stage_elapsed / earlier_ratio, self._stage_cost)
        mean_ratio = (self._elapsed + _PRIOR_COST) / (self._finished_cost + done_cost + _PRIOR_COST)
        stage_ratio = (self._stage_elapsed + mean_ratio * _PRIOR_COST) / (done_cost + _PRIOR_COST)
        return stage_ratio * (self._stage_cost - done_cost) + mean_ratio * later_cost

    def create_stage(self, label: str, stage_cost: float, later_cost: float) -> Progress:
        def report_progress(done: int, total: int, preview: Tensor | None = None) -> None:
            self.report_stage(label, stage_cost * done / max(total, 1), stage_cost, later_cost)

        return report_progress
