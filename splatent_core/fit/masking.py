"""Marks pixels of a scene's photos as unusable, and finds the Gaussians that only those pixels support."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import sample_diverse_views
from ..gaussians import convert_rgb_to_sh
from ..ops.images import resize_images
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..progress import Progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter
from ..surfaces import dilate_images
from ..views import Views, create_opaque_matte

_SUPPORT_PIXEL_COUNT, _SUPPORT_VIEW_COUNT = 12_000, 48
_MAX_HIDDEN_RATIO = 3
_MASK_PIXEL_COUNT, _MASK_MARGIN, _MIN_COVERAGE = 40_000, 3, 0.2
"""A photo's mask is rendered at this pixel count, where the object has this weight, and is dilated by this margin."""


def hide_pixels(views: Views, masks: Mapping[int, Tensor]) -> Views:
    """Return `views` with the pixels under (h, w) bool `masks` marked as unusable. Photos and latents are unchanged.

    The keys index the views, followed by the extra views. Each mask is stretched to its photo, and a pixel that it
    covers in part is hidden.
    """
    extra_masks = {index - len(views): mask for index, mask in masks.items() if index >= len(views)}
    if views.extra_views and extra_masks:
        views = replace(views, extra_views=hide_pixels(views.extra_views, extra_masks))
    masks = {index: mask for index, mask in masks.items() if index < len(views) and mask.any()}
    if not masks:
        return views
    photos_by_size = dict(zip(views.cameras.sizes, views.photos, strict=True))
    opaque_mattes = {size: create_opaque_matte(photo) for size, photo in photos_by_size.items()}  # Views share these.
    mattes = list(views.mattes or (opaque_mattes[size] for size in views.cameras.sizes))
    for index, mask in masks.items():
        is_usable = resize_images(mask[None, None].float(), views.cameras.sizes[index])[0, 0] == 0
        mattes[index] = torch.stack([mattes[index][..., 0], mattes[index][..., 1] * is_usable], 2)
    return replace(views, mattes=tuple(mattes))


def select_gaussians(scene: Scene, is_kept: Tensor) -> Scene:
    """Return the scene with the Gaussians of the (N,) bool mask `is_kept`, and their latent features."""
    features = None if scene.latent_features is None else scene.latent_features[is_kept]
    return replace(scene, gaussians=scene.gaussians[is_kept], latent_features=features)


def render_selection_masks(splatter: Splatter, is_selected: Tensor, progress: Progress) -> dict[int, Tensor]:
    """Return an (h, w) bool mask for each input view, of the pixels in which the selected Gaussians are visible."""
    scene, backend, inputs = splatter.scene, splatter.backend, splatter.input_cameras
    labels = convert_rgb_to_sh(is_selected.float()[:, None].expand(-1, 3))
    gaussians = replace(scene.gaussians, colour_sh=labels).to(backend.device)
    cameras = inputs.scale_resolution(inputs.compute_downscale_factor(_MASK_PIXEL_COUNT))

    def render_batch(batch: list[int]) -> Tensor:
        coverage = backend.render_gaussians(gaussians, cameras[batch])[:, 0]
        return (dilate_images(coverage, _MASK_MARGIN) > _MIN_COVERAGE).cpu()

    masks: dict[int, Tensor] = {}
    for batch, batch_masks in run_with_oom_retry(splatter.split_batches(cameras), render_batch, FIT_MEMORY_SETTINGS):
        masks.update(zip(batch, batch_masks, strict=True))
        progress(len(masks), len(cameras))
    return masks


def prune_unsupported_gaussians(scene: Scene, backend: Backend, progress: Progress) -> Scene:
    """Remove the Gaussians that are seen mostly through unusable pixels, and so were fitted to those."""
    with torch.inference_mode(False), torch.enable_grad():
        usable_weights, hidden_weights = _measure_support(scene, backend, progress)
    return select_gaussians(scene, hidden_weights <= _MAX_HIDDEN_RATIO * usable_weights)


def _measure_support(scene: Scene, backend: Backend, progress: Progress) -> tuple[Tensor, Tensor]:
    """Return each Gaussian's (N,) summed compositing weight in the usable pixels, and in the unusable pixels.

    The sums are over a diverse subset of the views and extra views.
    """
    scene = scene.merge_extra_views()
    views, device = scene.views, backend.device
    indices = sample_diverse_views(views.cameras, _SUPPORT_VIEW_COUNT)
    cameras, gaussians = Splatter(scene, backend).input_cameras[indices], scene.gaussians.to(device)
    cameras = cameras.scale_resolution(min(scene.render_scale, cameras.compute_downscale_factor(_SUPPORT_PIXEL_COUNT)))
    features, sums = torch.zeros(2, len(gaussians), 2, device=device)

    def accumulate_batch(batch: list[int]) -> None:
        usable = torch.stack([views.get_matte(indices[i], device, cameras.sizes[i])[1:] for i in batch])
        renderer = backend.create_feature_renderer(backend.project_gaussians(gaussians, cameras[batch]), 1, 2)
        renderer.accumulate_adjoint(features, lambda _: torch.cat([usable, 1 - usable], 1), sums)

    batches = cameras.split_batches(backend.get_batch_size(16))
    for batch, _ in run_with_oom_retry(batches, accumulate_batch, FIT_MEMORY_SETTINGS):
        progress(batch[-1] + 1, len(cameras))
    usable_weights, hidden_weights = sums.cpu().unbind(1)
    return usable_weights, hidden_weights
