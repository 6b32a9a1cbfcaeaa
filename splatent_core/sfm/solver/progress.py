"""Progress reports to the parent process. Each is a line on stdout: the arguments of `report_stage`, as a JSON list."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class ProgressStage(NamedTuple):
    """A label, and the expected cost of the solver's work after this stage. Costs are in the units of `workload`."""

    label: str
    later_cost: float

    def report_progress(self, fraction: float, stage_cost: float) -> None:
        print(json.dumps([self.label, min(fraction, 1) * stage_cost, stage_cost, self.later_cost]))

    def create_substage(self, later_cost: float = 0, label: str = "") -> "ProgressStage":
        """A part of this stage, after which it has `later_cost` left."""
        return ProgressStage(label or self.label, self.later_cost + later_cost)

    def track_progress(self, items: Sequence[T], stage_cost: float) -> Iterator[T]:
        for index, item in enumerate(items):
            self.report_progress(index / len(items), stage_cost)
            yield item
