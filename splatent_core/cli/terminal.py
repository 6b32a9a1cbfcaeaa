"""Terminal progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from tqdm import tqdm

from ..progress import Progress
from ..system.remaining_time import RemainingTimeEstimator

_BAR_FORMAT = "{desc:10}{percentage:3.0f}% {bar:30} {elapsed}{postfix}"


@contextmanager
def open_progress_bar(label: str) -> Iterator[Progress]:
    """Yield a progress callback that draws a bar with the remaining time, if stderr is a terminal."""
    estimator = RemainingTimeEstimator()
    with tqdm(desc=label, total=1, disable=None, miniters=0, bar_format=_BAR_FORMAT) as bar:

        def report_progress(done: int, total: int, preview: Tensor | None = None) -> None:
            fraction = done / max(total, 1)
            bar.set_postfix_str(estimator.describe_estimate(fraction), refresh=False)
            bar.update(fraction - bar.n)

        yield report_progress
