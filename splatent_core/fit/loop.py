"""The optimization loop that all fit configurations share."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..cameras import Cameras, Size
from ..gaussians import Gaussians
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..ops.tensors import select_rows
from ..progress import Progress, map_progress_range
from ..raster.reference.backend import Backend
from .densify import Densifier
from .parameters import GaussianParameters

Batch = dict[str, Tensor]
"""The per-view tensors of one step, stacked on dimension 0. The key `indices` holds the view indices."""

type Event = Callable[[], None]

_MAX_PREVIEW_COUNT, _MIN_PREVIEW_SECONDS = 40, 0.25
_MAX_SEGMENT_STEPS = 100
"""A segment is the steps between two events. A backend reruns it if a replayed CUDA graph overflows its buffers."""


class GaussianOptimizer(ABC):
    """Base class of the fits. A subclass defines the loss, the schedules and the events between steps.

    `compute_loss` and `update_parameters` may be captured in a CUDA graph and replayed. They must not synchronize with
    the device, or depend on any changing Python value that is not in `replay_key`.
    """

    memory_settings = FIT_MEMORY_SETTINGS
    """The settings that an out-of-memory error tells the user to lower."""

    def __init__(self, parameters: GaussianParameters, cameras: Cameras, backend: Backend) -> None:
        self.parameters, self.cameras, self.backend = parameters, cameras, backend
        self.densifier = Densifier(parameters)
        self.sh_degree, self.is_densifying = 0, True
        self.view_indices = list(range(len(cameras)))
        """The views of one epoch. Repeating an index samples that view more often."""
        self._index_tensor = torch.arange(len(cameras), device=backend.device)

    @property
    def replay_key(self) -> Hashable:
        """The Python values that a step depends on. A captured graph is valid only while they are unchanged."""
        return self.sh_degree, self.is_densifying, self.densifier.reallocation_count

    @property
    def state_tensors(self) -> list[Tensor]:
        """The tensors that `compute_loss` and `update_parameters` modify in place."""
        return self.parameters.state_tensors + self.densifier.state_tensors

    @abstractmethod
    def update_schedules(self, step: int) -> None:
        """Set the scheduled values for `step`. Called again for earlier steps when a segment is rerun."""

    @abstractmethod
    def fetch_batch(self, step: int, indices: list[int]) -> Batch: ...

    @abstractmethod
    def compute_loss(self, backend: Backend, size: Size, batch: Batch) -> Tensor:
        """Return the loss summed over the batch's views, which all have `size` (width, height)."""

    def update_parameters(self, backend: Backend) -> None:
        self.parameters.step(backend)

    @abstractmethod
    def get_events(self, step: int) -> list[Event]:
        """Return the callbacks to run after `step`, such as densification. They may synchronize and replace tensors."""

    def run_optimization(self, step_count: int, views_per_step: int, progress: Progress) -> Gaussians:
        """Run steps 1 to `step_count`, and return the detached Gaussians on the backend's device."""
        batches, preview_time = _iterate_batches(self.cameras, self.view_indices, views_per_step), -math.inf

        def run_steps(segment: list[tuple[int, list[int]]]) -> None:
            nonlocal preview_time
            for step, indices in segment:
                self.update_schedules(step)
                size = self.cameras.sizes[indices[0]]
                batch = self.fetch_batch(step, indices) | {"indices": select_rows(self._index_tensor, indices)}
                runner.run_step(partial(self._run_gradient_step, backend, size), batch, size, self.replay_key)
                preview = None
                is_preview_due = time.monotonic() > preview_time + _MIN_PREVIEW_SECONDS
                if is_preview_due and (step - 1) % max(step_count // _MAX_PREVIEW_COUNT, 1) == 0:
                    with torch.no_grad():
                        preview, preview_time = self.render_preview(backend), time.monotonic()
                progress(step, step_count, preview)

        with self.backend.open_fit_context() as backend:
            runner, pending_steps = backend.create_step_runner(map_progress_range(progress, 0, 1 / step_count)), []
            for step, indices in zip(range(1, step_count + 1), batches, strict=False):
                pending_steps.append((step, indices))
                if (events := self.get_events(step)) or step == step_count or len(pending_steps) == _MAX_SEGMENT_STEPS:
                    runner.run_segment(partial(run_steps, pending_steps), self.state_tensors)
                    pending_steps = []
                    with torch.no_grad():
                        for event in events:
                            event()
        gaussians = self.parameters.unpack_gaussians(self.sh_degree)[0]
        return Gaussians(**{name: value.detach().contiguous() for name, value in vars(gaussians).items()})

    def render_preview(self, backend: Backend) -> Tensor:
        return backend.render_gaussians(self.parameters.unpack_gaussians(self.sh_degree)[0], self.cameras[0])[0, :3]

    def _run_gradient_step(self, backend: Backend, size: Size, batch: Batch) -> None:
        """Backpropagate the batch, in smaller parts if it runs out of memory, and update the parameters."""

        def backpropagate_views(positions: list[int]) -> None:
            sub_batch = {name: rows[positions[0] : positions[-1] + 1] for name, rows in batch.items()}
            self.compute_loss(backend, size, sub_batch).backward()

        list(run_with_oom_retry([list(range(len(batch["indices"])))], backpropagate_views, self.memory_settings))
        self.update_parameters(backend)


def _iterate_batches(cameras: Cameras, view_indices: list[int], max_batch_size: int) -> Iterator[list[int]]:
    """Yield shuffled batches of view indices indefinitely. The views of a batch have one image size."""
    while True:
        order = sorted(
            (view_indices[view_position] for view_position in torch.randperm(len(view_indices)).tolist()),
            key=cameras.sizes.__getitem__,
        )
        batches = cameras[order].split_batches(max_batch_size)
        for batch_index in torch.randperm(len(batches)).tolist():
            yield [order[position] for position in batches[batch_index]]
