"""Removes a masked object from a scene's Gaussians and from all its photos."""

import logging
from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..cameras import Cameras, sample_diverse_views
from ..errors import SplatentError
from ..fit.masking import hide_pixels, prune_unsupported_gaussians, render_selection_masks, select_gaussians
from ..gaussians import Gaussians, convert_rgb_to_sh
from ..ops.images import resize_images
from ..progress import Progress, ignore_progress, map_progress_range, track_progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter
from ..surfaces import dilate_images
from ..views import redact_views
from .object_selection import MaskedFrame, Selection, Support

_MAX_FRAME_COUNT, _MIN_REMAINING_COUNT, _MIN_SUBJECT_POINT_COUNT = 8, 16, 4
_PATCH_SPACING, _FOOTPRINT_HEIGHT = 0.04, 0.3
"""Fractions of the object's size. Its footprint is the projection of the Gaussians below this height."""


def erase_object(
    scene: Scene, cameras: Cameras, masks: Tensor, backend: Backend, progress: Progress = ignore_progress
) -> Scene:
    """Return the scene without the objects that are white in (N, H, W) `masks`, seen from N world-space `cameras`.

    The objects' pixels are inpainted and marked as unusable in every photo, so what no other photo saw is a hole.
    Latents are dropped, because they encode those pixels. Masks may have any size, and empty ones are skipped.
    """
    if len(masks) != len(cameras):
        raise SplatentError(f"There are {len(masks)} masks for {len(cameras)} cameras. Each mask needs one.")
    masks, splatter = masks.cpu() > 0.5, Splatter(scene.merge_extra_views(), backend)
    selections = _select_objects(splatter, cameras, masks, map_progress_range(progress, 0, 0.1))
    is_erased = torch.stack([selection.is_selected for selection in selections]).any(0)
    if (~is_erased).sum() < _MIN_REMAINING_COUNT:
        raise SplatentError("The mask covers the whole scene. Make only the object white.")
    hidden_masks = render_selection_masks(splatter, is_erased, map_progress_range(progress, 0.1, 0.6))
    for mask, index in zip(masks, splatter.find_matching_inputs(cameras), strict=True):
        if index is not None:
            height, width = hidden_masks[index].shape
            hidden_masks[index] |= resize_images(mask[None, None].float(), (width, height))[0, 0] > 0
    views = redact_views(hide_pixels(replace(scene.views, encoding=None), hidden_masks))
    result = select_gaussians(replace(scene, views=views, latent_features=None), ~is_erased)
    result = prune_unsupported_gaussians(result, backend, map_progress_range(progress, 0.7, 1))
    gaussians = result.gaussians
    for is_selected, support in selections:
        if support:
            gaussians += _create_patch(scene.gaussians.means[is_selected], support)
    if scene.views.encoding:
        message = "Splatent: the scene's latents show the object, and are removed. Pass it through Encode Scene."
        logging.getLogger("splatent").warning(message)
    return replace(result, gaussians=gaussians, subject=_filter_subject(scene, is_erased))


def _select_objects(splatter: Splatter, cameras: Cameras, masks: Tensor, progress: Progress) -> list[Selection]:
    """Return what each frame's mask selects, less the Gaussians that most other frames see outside their masks."""
    indices = masks.flatten(1).any(1).nonzero()[:, 0].tolist()
    if not indices:
        raise SplatentError("The mask is empty. Make the object white.")
    indices = [indices[position] for position in sample_diverse_views(cameras[indices], _MAX_FRAME_COUNT)]
    selections, exclusion_counts = [], torch.zeros(len(splatter.scene.gaussians))
    for index in track_progress(indices, progress):
        frame = MaskedFrame(splatter, splatter.to_local_cameras(cameras[index]), masks[index])
        selections += frame.select_objects()
        exclusion_counts += frame.find_excluded_gaussians()
    is_allowed = exclusion_counts <= sum(selection.is_selected.float() for selection in selections) - 1
    selections = [selection._replace(is_selected=selection.is_selected & is_allowed) for selection in selections]
    if selections := [selection for selection in selections if selection.is_selected.any()]:
        return selections
    raise SplatentError(
        "The masks select nothing in 3D. Mask the same object in each frame, and connect those frames' cameras."
    )


def _create_patch(object_points: Tensor, support: Support) -> Gaussians:
    """Return flat Gaussians that close the support under the object.

    No photo saw that surface. Without the patch, a frame would show what lies beneath it, and not a hole.
    """
    spacing, offsets = _PATCH_SPACING * support.object_size, object_points - support.origin
    normal = support.normal if support.normal[2] >= 0 else -support.normal
    tangents = torch.linalg.svd(normal[None]).Vh[1:]
    coordinates = offsets[offsets @ support.normal < _FOOTPRINT_HEIGHT * support.object_size] @ tangents.T / spacing
    coordinates = _fill_footprint(coordinates) if len(coordinates) else coordinates
    count, (x, y, z) = len(coordinates), normal.tolist()
    return Gaussians(
        support.origin + spacing * (coordinates @ tangents - 0.25 * support.normal),
        torch.tensor([0.8, 0.8, 0.05]).mul(spacing).repeat(count, 1),
        torch.tensor([1 + z, -y, x, 0]).repeat(count, 1),  # Rotates the z axis onto the normal.
        torch.full((count,), 0.9),
        convert_rgb_to_sh(support.colour.repeat(count, 1)),
    )


def _fill_footprint(points: Tensor) -> Tensor:
    """Return the (P, 2) points of a unit grid that lie among the (any, 2) `points`, plus a border of one cell.

    A cell between two occupied ones in its row or column is inside, as an unseen side has no Gaussians.
    """
    corner = points.amin(0) - 1
    cells = (points - corner).round().long()
    is_occupied = torch.zeros((cells.amax(0) + 2).tolist(), dtype=torch.bool)
    is_occupied[cells[:, 0], cells[:, 1]] = True
    is_inside = is_occupied.clone()
    for axis in (0, 1):
        counts = is_occupied.cumsum(axis)
        is_inside |= (counts > 0) & (counts < is_occupied.sum(axis, keepdim=True))
    return dilate_images(is_inside.float()[None], 1)[0].nonzero() + corner


def _filter_subject(scene: Scene, is_erased: Tensor) -> Tensor | None:
    """Return the scene's subject points that are not on the erased object, or None if too few remain."""
    if scene.subject is None:
        return None
    nearest_indices = KDTree(scene.gaussians.means.numpy()).query(scene.subject.numpy())[1]
    points = scene.subject[~is_erased[nearest_indices]]
    return points if len(points) >= _MIN_SUBJECT_POINT_COUNT else None
