"""Executing a fit's optimisation steps."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from ...progress import Progress, run_cancellable

type StepInputs = dict[str, Tensor]
type Step = Callable[[StepInputs], None]


class StepRunner:
    """Runs each step eagerly. A subclass may record steps as graphs and replay them."""

    def __init__(self, progress: Progress) -> None:
        """`progress` can cancel the first step, which may compile kernels."""
        self._first_progress: Progress | None = progress

    def run_segment(self, run_steps: Callable[[], None], mutated: Sequence[Tensor]) -> None:
        """Call `run_steps`, which changes only the `mutated` tensors. A subclass may restore them and call it again."""
        run_steps()

    def run_step(self, step: Step, inputs: StepInputs, variant: Hashable, state: Hashable) -> None:
        """`variant` or `state` must change whenever `step` would take another branch or use a replaced tensor.

        One recording is kept per `variant`, so variants may alternate. A change of `state` discards all recordings.
        """
        if progress := self._first_progress:
            self._first_progress = None
            run_cancellable(lambda: step(inputs), progress)
        else:
            step(inputs)
