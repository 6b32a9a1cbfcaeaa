"""The `cuda` backend, in NVIDIA Warp. With CPU tensors, the same kernels run on Warp's CPU device, for tests only."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
import warp as wp
from torch import Tensor

from ...cameras import Cameras, Size
from ...gaussians import Gaussians
from ...progress import Progress
from ..reference.adam import AdamState
from ..reference.backend import Backend
from ..reference.blend import ReferenceSet, Surface
from ..reference.losses import SurfaceBatch
from ..reference.projection import Compositor, Splats
from ..reference.steps import StepRunner
from ..reference.warp import Composition
from . import adam, blend, losses, poses, projection, ssim, stereo, surfaces, warp
from .composite import composite_splats as composite_in_warp
from .launch import MODULES, enable_cpu_blocks, get_block_dim
from .replay import BufferCapacity, GraphRecorder, Recorder, ReplayRunner

_POLL_SECONDS, _MAX_COMPILER_THREADS = 0.1, 8


@dataclass(frozen=True)
class CudaBackend(Backend):
    composite: Compositor = composite_in_warp
    capacity: BufferCapacity | None = None
    """The size of the tile-intersection buffers, shared by the steps of one fit. None outside a fit."""

    @contextmanager
    def open_fit_context(self) -> Iterator[Backend]:
        capacity = BufferCapacity(self.device)
        # On the calling thread, a backward pass is captured faster and under that thread's graph capture mode.
        with torch.autograd.set_multithreading_enabled(False):
            yield replace(self, composite=partial(composite_in_warp, capacity=capacity), capacity=capacity)

    def create_recorder(self) -> Recorder | None:
        return GraphRecorder(self.device) if self.device.type == "cuda" else None

    def create_step_runner(self, progress: Progress) -> StepRunner:
        recorder = self.create_recorder()
        return ReplayRunner(recorder, self.capacity, progress) if recorder and self.capacity else StepRunner(progress)

    def project_gaussians(self, gaussians: Gaussians, cameras: Cameras) -> Splats:
        return projection.project_gaussians(gaussians, cameras)

    def evaluate_sh(self, coefficients: Tensor, means: Tensor, centres: Tensor) -> Tensor:
        return projection.evaluate_sh(coefficients, means, centres)

    def accumulate_sh_adjoint(self, bands: Tensor, means: Tensor, centres: Tensor, values: Tensor) -> None:
        projection.accumulate_sh_adjoint(bands, means, centres, values)

    def compute_view_matrices(
        self, cameras: Cameras, unit_cameras: Cameras, offsets: Tensor, indices: Tensor, neighbours: Tensor
    ) -> tuple[Tensor, Tensor]:
        return poses.compute_view_matrices(cameras, unit_cameras, offsets, indices, neighbours)

    def render_raw(self, raw: Tensor, projections: Tensor, size: Size, statistics: Tensor | None) -> Tensor:
        return projection.render_raw(raw, projections, size, statistics, self.capacity)

    def compute_photometric_loss(self, images: Tensor, photos: Tensor) -> Tensor:
        return ssim.compute_photometric_loss(images, photos)

    def compute_surface_loss(self, planes: Tensor, batch: SurfaceBatch) -> tuple[Tensor, Tensor]:
        return losses.compute_surface_loss(planes, batch)

    def update_adam(self, values: Tensor, gradient: Tensor, state: AdamState) -> None:
        adam.update_adam(values, gradient, state)

    def compute_matching_costs(
        self, targets: Tensor, sources: Tensor, transfers: Tensor, disparities: Tensor
    ) -> Tensor:
        return stereo.compute_matching_costs(targets, sources, transfers, disparities)

    def aggregate_costs(self, costs: Tensor) -> Tensor:
        return stereo.aggregate_costs(costs)

    def fill_holes(self, weighted: Tensor, weight: Tensor) -> Tensor:
        return surfaces.fill_holes(weighted, weight)

    def compute_plane_vectors(self, cameras: Cameras, disparity: Tensor) -> Tensor:
        return surfaces.compute_plane_vectors(cameras, disparity)

    def snap_to_edges(self, disparity: Tensor, image: Tensor) -> Tensor:
        return surfaces.snap_to_edges(disparity, image)

    def sample_references(self, surface: Surface, references: ReferenceSet) -> Tensor:
        return blend.sample_references(surface, references)

    def compute_blend_weights(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        return blend.compute_blend_weights(samples)

    def prepare_source(self, image: Tensor) -> Tensor:
        return warp.prepare_source(image)

    def compose_frames(self, composition: Composition) -> tuple[Tensor, Tensor, Tensor]:
        return warp.compose_frames(composition)


def load_kernels(device: torch.device, progress: Progress) -> None:
    """Compile every kernel, or load it from Warp's cache. `progress` counts modules, and can cancel."""
    wp.init()
    load_module = partial(wp.load_module, device=wp.device_from_torch(device))
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_COMPILER_THREADS))
    try:
        with enable_cpu_blocks() if device.type == "cpu" else nullcontext():
            futures = [pool.submit(load_module, module, block_dim=get_block_dim(module, device)) for module in MODULES]
            while pending := wait(futures, _POLL_SECONDS).not_done:
                progress(len(futures) - len(pending), len(futures))
        for future in futures:
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
