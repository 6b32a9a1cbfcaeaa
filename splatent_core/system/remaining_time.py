"""Estimates an operation's remaining time from its progress reports, for the nodes and the CLI."""

import time
from collections.abc import Callable
from typing import NamedTuple


class _Point(NamedTuple):
    """A progress report, or the difference between two."""

    seconds: float
    fraction: float

    def has_reached(self, limit: "_Point") -> bool:
        return self.seconds >= limit.seconds or self.fraction >= limit.fraction


_WARM_UP = _Point(3, 0.04)
"""The rate excludes the start of an operation, which compiles kernels and fills caches, up to either limit."""
_MIN_INTERVAL = _Point(3, 0.04)
"""The rate is measured once either has passed since the warm-up."""
_MIN_COARSE_FRACTION = 0.15
"""If a single step covers this much, the estimate does not wait for a second one."""
_MAX_STALL_SECONDS = 2
"""If one fraction is reported repeatedly for longer, as while a kernel compiles, the rate is measured again."""
_MIN_ELAPSED_SECONDS, _TEXT_UPDATE_SECONDS = 2, 1


class RemainingTimeEstimator:
    """Extrapolates the mean rate of progress. A report of 0 restarts it. `clock` returns seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._text = clock, ""
        self._start_time = self._text_time = clock()
        self._baseline: _Point | None = None
        self._last_change = _Point(0, 0)

    def estimate_seconds(self, fraction: float) -> float | None:
        """Record that `fraction` of the work is done. Return None if it is too early to estimate, or all is done."""
        if not 0 < fraction < 1:
            self._start_time, self._baseline, self._last_change = self._clock(), None, _Point(0, 0)
            return None
        current = _Point(self._clock() - self._start_time, fraction)
        if fraction != self._last_change.fraction:
            self._last_change = current
        elif current.seconds > self._last_change.seconds + _MAX_STALL_SECONDS:
            self._baseline = None
            return None
        if self._baseline is None and current.has_reached(_WARM_UP):
            self._baseline = current
        if self._baseline is None or current.seconds < _MIN_ELAPSED_SECONDS:
            return None
        interval = _Point(current.seconds - self._baseline.seconds, fraction - self._baseline.fraction)
        if interval.fraction <= 0 or not interval.has_reached(_MIN_INTERVAL):
            if self._baseline.fraction < _MIN_COARSE_FRACTION:
                return None
            interval = current
        return interval.seconds * (1 - fraction) / interval.fraction

    def describe_estimate(self, fraction: float) -> str:
        """`estimate_seconds` as a text such as "about 40 s left", or "". It changes at most once a second."""
        seconds = self.estimate_seconds(fraction)
        if seconds is None:
            self._text = ""
        elif not self._text or self._clock() >= self._text_time + _TEXT_UPDATE_SECONDS:
            self._text, self._text_time = f"about {format_duration(seconds)} left", self._clock()
        return self._text


def format_duration(seconds: float) -> str:
    """Round to a precision that suits an estimate."""
    if seconds < 100:
        step = 1 if seconds < 15 else 5
        return f"{max(step * round(seconds / step), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
