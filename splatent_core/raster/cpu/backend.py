"""The `Backend` implementation that runs numba kernels on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...cameras import Cameras, Size
from ...gaussians import Gaussians
from ...ops import images
from ...progress import Progress, ignore_progress
from ..reference.adam import AdamState
from ..reference.backend import Backend
from ..reference.blend import ReferenceSet, Surface
from ..reference.features import FeatureRenderer
from ..reference.losses import SurfaceBatch
from ..reference.projection import Compositor, Splats
from ..reference.warp import Composition
from . import adam, blend, composite, harmonics, losses, projection, surfaces, threads, warp
from .buffers import BufferPool
from .features import SparseFeatureRenderer
from .simd.vector import SIMD_WIDTH


@dataclass(frozen=True)
class NumbaBackend(Backend):
    name: str = "numba"
    device: torch.device = torch.device("cpu")
    composite: Compositor = composite.composite_splats
    buffers: BufferPool | None = None
    """Scratch arrays shared by the steps of one fit. With None, each call allocates its own."""

    def map_tasks[T, R](
        self, function: Callable[[T], R], items: Sequence[T], progress: Progress = ignore_progress
    ) -> list[R]:
        return threads.map_parallel(function, items, progress)

    def reserve_cores(self) -> AbstractContextManager[object]:
        return threads.reserve_cores()

    @contextmanager
    def open_fit_context(self) -> Iterator[Backend]:
        with threads.reserve_cores():
            yield replace(self, buffers=BufferPool())

    def project_gaussians(self, gaussians: Gaussians, cameras: Cameras) -> Splats:
        return projection.project_gaussians(gaussians, cameras)

    def evaluate_sh(self, coefficients: Tensor, means: Tensor, centres: Tensor) -> Tensor:
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in (coefficients, means, centres))
        if is_differentiated or coefficients.shape[1] == 1:
            return super().evaluate_sh(coefficients, means, centres)
        return harmonics.evaluate_sh(coefficients, means, centres)

    def accumulate_sh_adjoint(self, bands: Tensor, means: Tensor, centres: Tensor, values: Tensor) -> None:
        harmonics.accumulate_sh_adjoint(bands, means, centres, values)

    def render_raw(self, raw: Tensor, projections: Tensor, size: Size, statistics: Tensor | None) -> Tensor:
        return projection.render_raw(raw, projections, size, statistics, self.buffers or BufferPool())

    def create_feature_renderer(self, splats: Splats, oversampling: int, channel_count: int) -> FeatureRenderer:
        if channel_count % SIMD_WIDTH:
            return super().create_feature_renderer(splats, oversampling, channel_count)
        return SparseFeatureRenderer(splats, oversampling)

    def compute_photometric_loss(self, images: Tensor, photos: Tensor) -> Tensor:
        return losses.compute_photometric_loss(images, photos)

    def compute_surface_loss(self, planes: Tensor, batch: SurfaceBatch) -> tuple[Tensor, Tensor]:
        return losses.compute_surface_loss(planes, batch, self.buffers or BufferPool())

    def update_adam(self, values: Tensor, gradient: Tensor, state: AdamState) -> None:
        adam.update_adam(values, gradient, state)

    def fill_holes(self, weighted: Tensor, weight: Tensor) -> Tensor:
        return _map_frames(images.fill_holes, weighted, weight)

    def snap_to_edges(self, disparity: Tensor, image: Tensor) -> Tensor:
        return _map_frames(surfaces.snap_to_edges, disparity, image)

    def sample_references(self, surface: Surface, references: ReferenceSet) -> Tensor:
        return blend.sample_references(surface, references)

    def compute_blend_weights(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        return blend.compute_blend_weights(samples)

    def prepare_source(self, image: Tensor) -> Tensor:
        return warp.prepare_source(image)

    def compose_frames(self, composition: Composition) -> tuple[Tensor, Tensor, Tensor]:
        return warp.compose_frames(composition)


def _map_frames(operation: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Apply `operation` to each frame of `batches` in parallel, and concatenate the results."""
    frames = list(zip(*(batch.split(1) for batch in batches), strict=True))
    return torch.cat(threads.map_parallel(lambda frame: operation(*frame), frames))
