"""Finds the pixels of each photo that show a moving object or an overlay, and marks them as unusable."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from ..cameras import find_nearest_neighbours
from ..ops.images import fill_holes, resize_images
from ..progress import Progress, ignore_progress, map_progress_range, track_progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter
from ..surfaces import dilate_images
from ..views import Views, redact_views
from .disagreement import Evidence, ViewComparer
from .masking import hide_pixels, prune_unsupported_gaussians
from .overlays import find_overlays

type Mask = NDArray[np.bool_]

_MIN_VIEW_COUNT = 4
"""With fewer views, no majority of neighbours can contradict a photo."""
_MIN_RESIDUAL, _MIN_CONTRADICTIONS, _WINDOW_WIDTH = 0.06, 1.5, 5
_MIN_AREA, _MIN_RECURRING_AREA, _MIN_ISOLATED_AREA = 0.001, 0.004, 0.015
"""The fraction of a photo that a region's core needs: near a known object, if it recurs in nearby views, and alone."""
_NEARBY_VIEW_COUNT, _MIN_RECURRENCE_COUNT = 6, 2
_MAX_CORRELATION = 0.3
"""Gloss, shadows and exposure keep a surface's texture, so their detail correlates with the render's above this."""
_MIN_CONTRAST = 15
"""A region's residual must be this many times that of its surroundings. Otherwise the fit is at fault."""
_MIN_DISTINCT_CONTRADICTIONS = 2.5
"""The mean over a region's core. A near wall that the fit missed hides what only one or two other views see."""
_MIN_FAINT_RESIDUAL, _FAINT_RESIDUAL_RATIO = 0.012, 3
"""A region grows over adjacent pixels whose residual exceeds this level, and this multiple of the photo's median."""
_CLOSING_RADIUS, _MARGIN, _SURROUNDING_WIDTH, _MAX_GROWTH = 5, 3, 8, 20
"""In pixels of the comparison."""


class _Region(NamedTuple):
    mask: Mask
    core_area: float
    """The fraction of the photo in which most neighbours contradict it."""
    is_distinct: bool
    """Whether it passes the tests of correlation, contrast and contradictions."""


def mask_transients(scene: Scene, backend: Backend, progress: Progress = ignore_progress) -> Scene:
    """Return the scene with moving objects and overlays marked as unusable, and inpainted in its photos and latents.

    A scene that has none is returned itself. Call it before the latent solve, which then skips those pixels.
    """
    merged_scene, logger = scene.merge_extra_views(), logging.getLogger("splatent")
    if len(merged_scene.views) < _MIN_VIEW_COUNT or not scene.has_photos:
        return scene
    with backend.reserve_cores():
        if overlay_masks := find_overlays(Splatter(merged_scene, backend)):
            logger.info("Splatent: a timestamp or logo is masked in %d views.", len(overlay_masks))
            scene = _hide_transients(scene, overlay_masks, backend, map_progress_range(progress, 0, 0.15))
        comparer = ViewComparer(Splatter(scene.merge_extra_views(), backend), map_progress_range(progress, 0.15, 0.6))
        if object_masks := _find_moving_objects(comparer, map_progress_range(progress, 0.6, 0.85)):
            logger.info("Splatent: moving objects are masked in %d views.", len(object_masks))
            scene = _hide_transients(scene, object_masks, backend, map_progress_range(progress, 0.85, 1))
        if overlay_masks or object_masks:
            scene = replace(scene, views=_inpaint_views(scene.views, [overlay_masks, object_masks]))
    progress(1, 1)
    return scene


def _hide_transients(scene: Scene, masks: dict[int, Tensor], backend: Backend, progress: Progress) -> Scene:
    """Mark the pixels under `masks` as unusable, and remove the floaters that were fitted to them."""
    return prune_unsupported_gaussians(replace(scene, views=hide_pixels(scene.views, masks)), backend, progress)


def _find_moving_objects(comparer: ViewComparer, progress: Progress) -> dict[int, Tensor]:
    """Return an (h, w) bool mask for each view that shows a moving object.

    A view shows one if it has a large distinct region, or a small one as nearby views also do. Such a view and its
    nearest views get a mask from all their regions, as an object is less distinct while it enters or is occluded.
    """
    regions: list[list[_Region]] = []
    for batch in track_progress(comparer.split_batches(), progress):
        regions += map(_find_regions, comparer.collect_evidence(batch))
    areas = [max((region.core_area for region in found if region.is_distinct), default=0) for found in regions]
    neighbours, indices = find_nearest_neighbours(comparer.cameras, _NEARBY_VIEW_COUNT), set()
    for index, area in enumerate(areas):
        recurrence_count = sum(areas[neighbour] >= _MIN_RECURRING_AREA for neighbour in neighbours[index])
        if area >= _MIN_ISOLATED_AREA or (area >= _MIN_RECURRING_AREA and recurrence_count >= _MIN_RECURRENCE_COUNT):
            indices |= {index, *neighbours[index]}
    return {index: _merge_regions(regions[index]) for index in sorted(indices) if regions[index]}


def _find_regions(evidence: Evidence) -> list[_Region]:
    """Return the connected regions in which one photo differs from both the render and its neighbours."""
    is_contradicted = evidence.contradictions > np.maximum(0.5 * evidence.visibility, _MIN_CONTRADICTIONS)
    core = _compute_density(is_contradicted & (evidence.aligned_residual > _MIN_RESIDUAL)) > 0.5
    if core.mean() < _MIN_AREA:
        return []
    is_suspect = (evidence.residual > _MIN_RESIDUAL) & (evidence.contradictions > 0.3 * evidence.visibility)
    labels = ndimage.label(ndimage.binary_fill_holes(core | (_compute_density(is_suspect) > 0.35)))[0]
    photo_detail, render_detail = (
        image - ndimage.uniform_filter(image, _WINDOW_WIDTH) for image in (evidence.photo, evidence.render)
    )
    is_near_any_region = ndimage.maximum_filter(labels > 0, _WINDOW_WIDTH)
    mean_residual = ndimage.uniform_filter(evidence.aligned_residual, _WINDOW_WIDTH)
    is_faint = mean_residual > max(_MIN_FAINT_RESIDUAL, _FAINT_RESIDUAL_RATIO * float(np.median(mean_residual)))
    regions = []
    for label in np.flatnonzero(np.bincount(labels[core]) >= _MIN_AREA * core.size):
        mask = labels == label
        interior = ndimage.binary_erosion(mask, iterations=_WINDOW_WIDTH // 2)
        first, second = (detail[interior if interior.sum() > 8 else mask] for detail in (photo_detail, render_detail))
        is_uncorrelated = first @ second <= _MAX_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)
        distances = ndimage.distance_transform_edt(~mask)
        surroundings = evidence.aligned_residual[(distances <= _SURROUNDING_WIDTH) & ~is_near_any_region]
        residual = evidence.aligned_residual[mask & core].mean()
        has_contrast = residual * surroundings.size > _MIN_CONTRAST * surroundings.sum()
        is_confirmed = evidence.contradictions[mask & core].mean() >= _MIN_DISTINCT_CONTRADICTIONS
        is_distinct = bool(is_uncorrelated and has_contrast and is_confirmed)
        extent = ndimage.binary_propagation(mask, mask=is_faint & (distances <= _MAX_GROWTH))
        regions.append(_Region(extent, float((mask & core).mean()), is_distinct))
    return regions


def _compute_density(mask: Mask) -> NDArray[np.float32]:
    return ndimage.uniform_filter(mask.astype(np.float32), _WINDOW_WIDTH)


def _merge_regions(regions: list[_Region]) -> Tensor:
    """Return the union of `regions`, closed over the parts that happen to match the background, plus a margin."""
    distances = ndimage.distance_transform_edt(~np.any([region.mask for region in regions], 0))
    dilated = ndimage.binary_fill_holes(distances <= _CLOSING_RADIUS + _MARGIN)
    return torch.from_numpy(dilated.all() | (ndimage.distance_transform_edt(dilated) > _CLOSING_RADIUS))


def _inpaint_views(views: Views, mask_sets: list[dict[int, Tensor]]) -> Views:
    """Inpaint the unusable pixels of the photos, and the pixels of the latents under the masks of `mask_sets`.

    Unlike a user's masks, these pixels are not secret, so the latents are kept. Saving keeps them too, because the
    photos are already redacted.
    """
    redacted_views = redact_views(views)
    if views.encoding is None:
        return redacted_views
    latents = list(views.encoding.latents)
    for masks in mask_sets:
        for index in masks.keys() & range(len(views)):
            latents[index] = _inpaint_latent(latents[index], masks[index])
    return replace(redacted_views, encoding=replace(views.encoding, latents=tuple(latents)))


def _inpaint_latent(latent: Tensor, mask: Tensor) -> Tensor:
    """Replace the pixels of a (C, h, w) latent that are under or next to a bool `mask` of any size."""
    coverage = resize_images(mask[None, None].float(), (latent.shape[2], latent.shape[1]))
    weight = (dilate_images(coverage, 1) == 0).to(latent)
    return fill_holes(latent * weight, weight, 0)[0]
