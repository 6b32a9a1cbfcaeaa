"""One callback for progress reports, previews and cancellation."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import accumulate, pairwise
from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")

_RESOLUTION = 100_000
"""The `total` of a mapped report. It resolves single steps of a long fit."""


class Progress(Protocol):
    """Called regularly during a long operation. Raise from it to cancel. `preview` is (3, H, W) in 0..1.

    `done / total` is about proportional to time. It decreases if the operation finds more work to do.
    """

    def __call__(self, done: int, total: int, preview: Tensor | None = None) -> None: ...


def ignore_progress(done: int, total: int, preview: Tensor | None = None) -> None:
    """The default callback, which does nothing."""


def track_progress[T](items: Sequence[T], progress: Progress) -> Iterator[T]:
    """Yield `items`, and report progress before each and after the last."""
    for done, item in enumerate(items):
        progress(done, len(items))
        yield item
    progress(len(items), len(items))


def map_progress_range(progress: Progress, start: float, end: float) -> Progress:
    """Return a callback that maps its full range to the fractions `start`..`end` of `progress`."""

    def report_progress(done: int, total: int, preview: Tensor | None = None) -> None:
        report_fraction(progress, start + (end - start) * done / max(total, 1), preview)

    return report_progress


def report_fraction(progress: Progress, fraction: float, preview: Tensor | None = None) -> None:
    progress(round(_RESOLUTION * fraction), _RESOLUTION, preview)


def split_progress(progress: Progress, *costs: float) -> list[Progress]:
    """Return a callback for each of some consecutive stages, whose durations are proportional to `costs`."""
    return [map_progress_range(progress, start, end) for start, end in pairwise(_accumulate_costs(costs))]


def weight_progress(progress: Progress, step_costs: Sequence[float]) -> Progress:
    """Return a callback for an operation that counts steps, whose durations are proportional to `step_costs`."""
    fractions = _accumulate_costs(step_costs)

    def report_progress(done: int, total: int, preview: Tensor | None = None) -> None:
        report_fraction(progress, fractions[round(len(step_costs) * min(done / max(total, 1), 1))], preview)

    return report_progress


def _accumulate_costs(costs: Sequence[float]) -> list[float]:
    """The fraction of the total cost before each entry, and after the last."""
    sums = list(accumulate(costs, initial=0.0))
    return [cost / (sums[-1] or 1) for cost in sums]


def run_cancellable[T](function: Callable[[], T], progress: Progress) -> T:
    """Run a blocking `function`, such as a kernel compilation, on a thread while polling `progress` every 0.1 s.

    If `progress` raises, the exception propagates immediately and the thread finishes in the background.
    """
    pool = ThreadPoolExecutor(1)
    future = pool.submit(copy_context().run, function)
    pool.shutdown(wait=False)
    while wait([future], timeout=0.1).not_done:
        progress(0, 1)
    return future.result()
