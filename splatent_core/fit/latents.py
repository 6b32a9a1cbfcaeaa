"""Solving per-Gaussian features for fixed geometry. Renders are linear in the features, so this is least squares."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import Cameras, sample_farthest_cameras
from ..gaussians import Gaussians
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..ops.tensors import select_rows
from ..progress import Progress, ignore_progress
from ..raster.reference.backend import Backend
from ..raster.reference.features import compute_latent_oversampling, estimate_splat_bytes
from ..scene import Scene
from ..splat import Splatter

# Regularizes each feature towards the weighted mean of the latents that its Gaussian covers. Views disagree in their
# high frequencies, and an exact fit to those is noise from any other camera.
_DAMPING = 0.02
_MAX_BATCH_SIZE, _MAX_FULL_SOLVE_VIEW_COUNT = 16, 30


def fit_latent_features(scene: Scene, backend: Backend, progress: Progress = ignore_progress) -> Scene:
    """Return the scene with features solved for its views' latents, or without features if they are not encoded."""
    encoding = scene.views.encoding
    if encoding is None:
        return replace(scene, latent_features=None)
    cameras = Splatter(scene, backend).input_cameras.scale_resolution(1 / encoding.vae.ratio)
    oversampling = compute_latent_oversampling(scene.render_scale, encoding.vae.ratio)
    gaussians = scene.gaussians.to(backend.device)
    targets = [latent - scene.background_latent for latent in encoding.latents]
    valid_masks, shift = None, torch.zeros_like(scene.background_latent)
    if scene.views.has_transparent_background:
        # Gaussians overlap an outline at this resolution, so they are solved with the frames' backdrop behind them.
        shift = scene.backdrop_latent - scene.background_latent
        for index, (target, size) in enumerate(zip(targets, cameras.sizes, strict=True)):
            target -= shift * scene.views.get_matte(index, shift.device, size)[0]
    if scene.views.mattes:
        valid_masks = [
            scene.views.get_matte(index, backend.device, size)[1:] for index, size in enumerate(cameras.sizes)
        ]
    features = solve_features(gaussians, cameras, targets, oversampling, backend, progress, weights=valid_masks)
    return replace(scene, latent_features=features.cpu() + shift[:, 0, 0])


def solve_features(
    gaussians: Gaussians,
    cameras: Cameras,
    targets: Sequence[Tensor],
    oversampling: int,
    backend: Backend,
    progress: Progress = ignore_progress,
    iteration_count: int = 3,
    weights: Sequence[Tensor] | None = None,
) -> Tensor:
    """Return the (N, C) features whose renders best match one (C, h, w) target per camera.

    Solves the damped normal equations by conjugate gradients (CG) with a diagonal preconditioner. Features are rendered
    at `oversampling` times the target size. `weights` is one (1, h, w) tensor per camera, on the device.
    """
    # All views contribute to the initial weighted mean. The CG iterations take most of the passes, so they use a subset
    # of the views, chosen by farthest-point sampling.
    all_indices = list(range(len(cameras)))
    subset_indices = sample_farthest_cameras(cameras, round((_MAX_FULL_SOLVE_VIEW_COUNT * len(cameras)) ** 0.5))
    pixel_count = cameras.max_pixel_count * oversampling**2
    view_bytes = estimate_splat_bytes(len(gaussians), pixel_count, len(targets[0]))
    batch_size = min(backend.get_frame_batch_size(view_bytes), _MAX_BATCH_SIZE)
    done, total = 0, 2 * len(all_indices) + (iteration_count + 1) * len(subset_indices)

    def accumulate_views(
        view_indices: list[int], features: Tensor, transform_images: Callable[[list[int], Tensor], Tensor], sums: Tensor
    ) -> Tensor:
        """Render `features`, apply `transform_images`, and add the result's adjoint render to the (N, C) `sums`."""
        nonlocal done

        def accumulate_batch(batch: list[int]) -> None:
            def weight_pixels(images: Tensor) -> Tensor:
                images = transform_images(batch, images)
                return images * select_rows(weights, batch) if weights else images

            splats = backend.project_gaussians(gaussians, cameras[batch].scale_resolution(oversampling))
            renderer = backend.create_feature_renderer(splats, oversampling, features.shape[1])
            renderer.accumulate_adjoint(features, weight_pixels, sums)

        batches = [
            [view_indices[position] for position in positions]
            for positions in cameras[view_indices].split_batches(batch_size)
        ]
        for batch, _ in run_with_oom_retry(batches, accumulate_batch, FIT_MEMORY_SETTINGS):
            done += len(batch)
            progress(done, total)
        return sums

    def get_targets(batch: list[int], images: Tensor) -> Tensor:
        return select_rows(targets, batch).to(images)

    # All updates are in place: with 128 channels, allocation costs more than the arithmetic.
    weight_sums = gaussians.means.new_full((len(gaussians), 1), 1e-6)
    weight_sums = accumulate_views(
        all_indices, weight_sums.clone(), lambda _, images: torch.ones_like(images), weight_sums
    )
    residual, direction, operator_product, scratch = weight_sums.new_zeros(4, len(gaussians), len(targets[0]))
    features = accumulate_views(all_indices, direction, get_targets, torch.zeros_like(direction)).div_(weight_sums)
    accumulate_views(subset_indices, features, lambda batch, images: get_targets(batch, images) - images, residual)
    residual_norm = torch.ones_like(features[0])
    damping = _DAMPING * len(subset_indices) / len(all_indices) * weight_sums
    for _ in range(iteration_count):
        previous_norm = residual_norm
        residual_norm = torch.div(residual, weight_sums, out=scratch).mul_(residual).sum(0)
        direction.mul_(residual_norm / previous_norm.clamp(min=1e-20)).addcdiv_(residual, weight_sums)
        accumulate_views(
            subset_indices, direction, lambda _, images: images, torch.mul(direction, damping, out=operator_product)
        )
        step_size = residual_norm / torch.mul(direction, operator_product, out=scratch).sum(0).clamp(min=1e-20)
        features.addcmul_(direction, step_size)
        residual.addcmul_(operator_product, -step_size)
    return features
