"""The Backend interface: every operation that has an accelerated implementation.

In shapes, V counts views, N Gaussians and C channels. A plane is one channel of a channels-first image. Disparity is
1 / depth. A transfer is a (3, 4) reprojection matrix from a pixel's (x, y, 1, disparity) to another view. A method that
only forwards is documented at the function that it calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import surfaces
from ...cameras import Cameras, Size
from ...gaussians import Gaussians, accumulate_sh_adjoint, evaluate_sh
from ...ops import images
from ...ops.memory import get_free_memory
from ...progress import Progress, ignore_progress, track_progress
from . import adam, blend, losses, poses, projection, stereo, warp
from .composite import composite_splats as composite_in_torch
from .features import CompositingFeatureRenderer, FeatureRenderer
from .projection import Compositor, Splats
from .raw import activate_parameters, register_statistics_hook
from .steps import StepRunner

_CPU_BATCH_SIZE, _MAX_CPU_FRAME_COUNT, _MAX_FRAME_COUNT = 2, 8, 32
_MAX_MEMORY_FRACTION, _MAX_BATCH_BYTES, _MAX_CPU_BATCH_BYTES = 0.4, 4e9, 1.5e9
"""A batch may use at most this fraction of the device's free memory, and at most this many bytes."""
_SH_CHUNK_SIZE = 1 << 14
"""Gaussians per chunk in `evaluate_sh`, which allocates tens of temporaries per Gaussian and view.

With gradients it does not chunk, because autograd would retain the temporaries anyway.
"""


@dataclass(frozen=True)
class Backend:
    """The reference implementation, in plain torch. It defines each operation, and subclasses override some."""

    name: str
    device: torch.device
    """The device for geometry. The VAE may be on a different one."""
    composite: Compositor = composite_in_torch
    note: str = ""
    """A message for the user that says why a faster backend is not used."""

    # Scheduling

    def get_batch_size(self, max_batch_size: int, item_bytes: int = 0) -> int:
        """The number of views per batch, given that each needs `item_bytes` of memory (0 for no memory limit).

        Large batches save kernel launches on a GPU. Small batches fit the cache on a CPU.
        """
        batch_size = min(max_batch_size, _CPU_BATCH_SIZE) if self.device.type == "cpu" else max_batch_size
        return self._limit_by_memory(batch_size, item_bytes)

    def get_frame_batch_size(self, frame_bytes: int) -> int:
        """The number of frames to render per batch. On a CPU it is one per core, within fixed limits."""
        cpu_limit = min(max(torch.get_num_threads(), _CPU_BATCH_SIZE), _MAX_CPU_FRAME_COUNT)
        return self._limit_by_memory(cpu_limit if self.device.type == "cpu" else _MAX_FRAME_COUNT, frame_bytes)

    def _limit_by_memory(self, max_batch_size: int, item_bytes: int) -> int:
        if not item_bytes:
            return max_batch_size
        max_bytes = _MAX_CPU_BATCH_BYTES if self.device.type == "cpu" else _MAX_BATCH_BYTES
        budget_bytes = min(_MAX_MEMORY_FRACTION * get_free_memory(self.device), max_bytes)
        return max(min(max_batch_size, int(budget_bytes / item_bytes)), 1)

    def map_tasks[T, R](
        self, function: Callable[[T], R], items: Sequence[T], progress: Progress = ignore_progress
    ) -> list[R]:
        """`function` of each item, in order. The calls must be long and independent, and may run in parallel."""
        return [function(item) for item in track_progress(items, progress)]

    def reserve_cores(self) -> AbstractContextManager[object]:
        """A context for code that alternates this backend's kernels with small torch operations.

        A backend with its own thread pool uses it to stop torch's threads from competing for the cores.
        """
        return nullcontext()

    def open_fit_context(self) -> AbstractContextManager[Backend]:
        """A context that yields the backend to use for a fit's steps.

        That backend may reuse buffers: the results of `render_raw` and `compute_surface_loss` are valid only until the
        next step.
        """
        return nullcontext(self)

    def create_step_runner(self, progress: Progress) -> StepRunner:
        return StepRunner(progress)

    # Splatting

    def project_gaussians(self, gaussians: Gaussians, cameras: Cameras) -> Splats:
        return projection.project_gaussians(gaussians, cameras.projections, cameras.size)

    def evaluate_sh(self, coefficients: Tensor, means: Tensor, centres: Tensor) -> Tensor:
        """(V, C, N) values of (N, K, C) spherical harmonics at (N, 3) means, viewed from (V, 3) camera centres."""
        if coefficients.shape[1] == 1 or (coefficients.requires_grad and torch.is_grad_enabled()):
            return evaluate_sh(coefficients, means, centres)
        values = means.new_empty(len(centres), coefficients.shape[2], len(means))
        for start in range(0, len(means), _SH_CHUNK_SIZE):
            chunk = slice(start, start + _SH_CHUNK_SIZE)
            values[..., chunk] = evaluate_sh(coefficients[chunk], means[chunk], centres)
        return values

    def accumulate_sh_adjoint(self, bands: Tensor, means: Tensor, centres: Tensor, values: Tensor) -> None:
        accumulate_sh_adjoint(bands, means, centres, values)

    def compute_colours(self, gaussians: Gaussians, centres: Tensor) -> Tensor:
        """(V, 3, N) view-dependent RGB for (V, 3) camera centres."""
        return (self.evaluate_sh(gaussians.colour_sh, gaussians.means, centres) + 0.5).clamp_(min=0)

    def rasterize_splats(self, splats: Splats, colours: Tensor) -> Tensor:
        """Composite (V, 3, N) colours into (V, 5, H, W) planes: premultiplied RGB, premultiplied disparity and alpha.

        Unlike depth, disparity is linear in screen space across a flat surface, and finite in the sky.
        """
        return self.composite(splats, torch.cat([colours, splats.depths.reciprocal()[:, None]], 1))

    def render_gaussians(self, gaussians: Gaussians, cameras: Cameras) -> Tensor:
        """Project and rasterize. Returns (V, 5, H, W): premultiplied RGB, premultiplied disparity and alpha."""
        return self.rasterize_splats(
            self.project_gaussians(gaussians, cameras), self.compute_colours(gaussians, cameras.centres)
        )

    def create_feature_renderer(self, splats: Splats, oversampling: int, channel_count: int) -> FeatureRenderer:
        """A renderer of per-Gaussian features. `splats` are projected at `oversampling` times the output size."""
        return CompositingFeatureRenderer(splats, oversampling, self.composite)

    # Fitting

    def compute_view_matrices(
        self, cameras: Cameras, unit_cameras: Cameras, offsets: Tensor, indices: Tensor, neighbours: Tensor
    ) -> tuple[Tensor, Tensor]:
        return poses.compute_view_matrices(cameras, unit_cameras, offsets, indices, neighbours)

    def render_raw(self, raw: Tensor, projections: Tensor, size: Size, statistics: Tensor | None) -> Tensor:
        """`render_gaussians` from (RAW_ROW_COUNT, N) unconstrained parameters and (V, 3, 4) projection matrices.

        `size` is (width, height). The backward pass adds each Gaussian's screen-space gradient norm and view count to
        the (2, N) `statistics`, if given.
        """
        gaussians = activate_parameters(raw)
        splats = projection.project_gaussians(gaussians, projections, size)
        if statistics is not None:
            register_statistics_hook(splats, statistics)
        # Raw Gaussians have SH degree 0, so only the length of `centres` matters.
        return self.rasterize_splats(splats, self.compute_colours(gaussians, projections[..., 3]))

    def compute_photometric_loss(self, images: Tensor, photos: Tensor) -> Tensor:
        return losses.compute_photometric_loss(images, photos)

    def compute_surface_loss(self, planes: Tensor, batch: losses.SurfaceBatch) -> tuple[Tensor, Tensor]:
        return losses.compute_surface_loss(planes, batch)

    def update_adam(self, values: Tensor, gradient: Tensor, state: adam.AdamState) -> None:
        adam.update_adam(values, gradient, state)

    def compute_matching_costs(
        self, targets: Tensor, sources: Tensor, transfers: Tensor, disparities: Tensor
    ) -> Tensor:
        return stereo.compute_matching_costs(targets, sources, transfers, disparities)

    def aggregate_costs(self, costs: Tensor) -> Tensor:
        return stereo.aggregate_costs(costs)

    # Refining

    def fill_holes(self, weighted: Tensor, weight: Tensor) -> Tensor:
        return images.fill_holes(weighted, weight)

    def compute_plane_vectors(self, cameras: Cameras, disparity: Tensor) -> Tensor:
        return surfaces.compute_tangent_planes(cameras, disparity)

    def snap_to_edges(self, disparity: Tensor, image: Tensor) -> Tensor:
        return surfaces.snap_to_edges(disparity, image)

    def sample_references(self, surface: blend.Surface, references: blend.ReferenceSet) -> Tensor:
        return blend.sample_references(surface, references)

    def compute_blend_weights(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        return blend.compute_blend_weights(samples)

    def prepare_source(self, image: Tensor) -> Tensor:
        """Convert a (1, 3, H, W) image to the memory layout that this backend's `compose_frames` reads."""
        return image.contiguous()

    def compose_frames(self, composition: warp.Composition) -> tuple[Tensor, Tensor, Tensor]:
        return warp.compose_frames(composition)
