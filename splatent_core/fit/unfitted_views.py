"""Exposure and pose corrections for the views that are references for refinement, but are not fitted."""

from dataclasses import replace

import torch

from ..corrections import Corrections
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..progress import Progress
from ..raster.reference.backend import Backend
from ..raster.reference.losses import compute_exposure_sums
from ..scene import Scene
from ..splat import Splatter
from ..views import Views

_RENDER_PIXEL_COUNT, _ITERATION_COUNT = 30_000, 4


def add_unfitted_views(
    scene: Scene, views: Views, fitted_indices: list[int], backend: Backend, progress: Progress
) -> Scene:
    """Extend a scene to all of `views` and their extra views. `fitted_indices` index `views.merge_extra_views()`."""
    merged_views = views.merge_extra_views()
    unfitted_indices = sorted(set(range(len(merged_views))) - set(fitted_indices))
    corrections = scene.corrections
    if unfitted_indices:
        unfitted_views = merged_views.select_views(unfitted_indices)
        corrections += _estimate_corrections(Splatter(scene, backend), unfitted_views, progress)
    order = torch.tensor(fitted_indices + unfitted_indices).argsort().tolist()
    extra_corrections = corrections[order[len(views) :]] if views.extra_views else None
    return replace(
        scene, views=views, corrections=corrections[order[: len(views)]], extra_corrections=extra_corrections
    )


def _estimate_corrections(splatter: Splatter, views: Views, progress: Progress) -> Corrections:
    """Estimate each view's gains against a render. Its pose offset is interpolated from nearby fitted views."""
    scene, backend, device = splatter.scene, splatter.backend, splatter.backend.device
    interpolated, gaussians = splatter.interpolate_corrections(views.cameras), scene.gaussians.to(device)
    if views.has_transparent_background:  # A gain would tint the white background.
        return interpolated
    cameras = splatter.to_local_cameras(views.cameras).scale_resolution(
        min(scene.render_scale, views.cameras.compute_downscale_factor(_RENDER_PIXEL_COUNT))
    )

    def match_exposure(batch: list[int]) -> torch.Tensor:
        colour, _, alpha = backend.render_gaussians(gaussians, cameras[batch]).split([3, 1, 1], 1)
        photos = torch.stack([views.get_image(index, device, cameras.sizes[index]) for index in batch])
        valid_mask = torch.stack([views.get_matte(index, device, cameras.sizes[index])[1:] for index in batch])
        log_gains = interpolated.log_gains[batch].to(device)
        for _ in range(_ITERATION_COUNT):
            sums = compute_exposure_sums(colour * log_gains.exp()[..., None, None], alpha, photos, valid_mask) + 1
            log_gains = log_gains + (sums[:, 1] / sums[:, 0]).log()
        return log_gains.cpu()

    batch_log_gains = []
    for batch, log_gains in run_with_oom_retry(splatter.split_batches(cameras), match_exposure, FIT_MEMORY_SETTINGS):
        batch_log_gains.append(log_gains)
        progress(batch[-1] + 1, len(cameras))
    return Corrections(torch.cat(batch_log_gains), interpolated.offsets)
