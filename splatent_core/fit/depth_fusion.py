"""Completing per-view stereo disparity from a prior, and removing its outliers by comparison across views."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, find_nearest_neighbours
from ..ops.images import apply_box_blur, fill_holes
from ..surfaces import dilate_images
from ..warping import compute_border_distance, compute_reprojection_matrices, reproject_pixels, sample_images
from .stereo import DisparityMaps

_NEIGHBOUR_COUNT, _VIEWS_PER_BATCH = 16, 8
_MIN_VIEW_COUNT = 8
"""With fewer views, most surfaces have no second observer, and one wrong match would outvote a right one."""
_RELATIVE_TOLERANCE, _SPACING_TOLERANCE = 0.03, 0.5
"""Two disparities agree within the larger of these fractions of the disparity and of the sweep's plane spacing."""
_FREE_SPACE_TOLERANCES = 2
"""A neighbour sees through a point that is this many tolerances in front of its surface: a violation."""
_MIN_SUPPORTS_PER_VIOLATION, _MIN_EDGE_SUPPORT_COUNT = 4, 2
_MAX_FORWARD_COSINE = 0.7
"""A view that moves more nearly along its axis than this has no outliers. Its neighbours are in line with it, and
cannot confirm the near surfaces that pass at its border, so the test would remove those."""
_EDGE_RADIUS = 3
"""About the radius of stereo's matching window."""


def fill_from_prior(maps: DisparityMaps, priors: Tensor) -> Tensor:
    """Return (V, 1, H, W) disparity: stereo where it is reliable, and elsewhere `priors`, scaled to meet it."""
    weight = maps.is_reliable.float()
    return priors * fill_holes((maps.disparity / priors).log() * weight, weight, default_value=0).exp()


def find_depth_outliers(cameras: Cameras, maps: DisparityMaps) -> Tensor:
    """Return the (V, 1, H, W) mask of pixels that other views see through, or that lie unsupported on a depth edge.

    Matching windows widen the foreground and interpolate across outlines. Gaussians seeded there take the background's
    colour and survive the fit, and show as floaters from other directions.
    """
    if len(cameras) < _MIN_VIEW_COUNT:
        return torch.zeros_like(maps.is_reliable)
    neighbours = torch.tensor(find_nearest_neighbours(cameras, _NEIGHBOUR_COUNT))
    matrices = compute_reprojection_matrices(cameras, cameras[neighbours.flatten().tolist()])
    reliable_disparity = maps.disparity.masked_fill(~maps.is_reliable, torch.nan)
    baselines = F.normalize(cameras.centres[neighbours[:, :2]] - cameras.centres[:, None], dim=2)
    is_sideways = (baselines @ cameras.rotations[:, 2, :, None]).abs().mean((1, 2)) < _MAX_FORWARD_COSINE
    is_outlier = torch.zeros_like(maps.is_reliable)
    for batch in is_sideways.nonzero()[:, 0].split(_VIEWS_PER_BATCH) if is_sideways.any() else ():
        positions, expected = reproject_pixels(matrices[batch], maps.disparity[batch, None])
        actual = sample_images(reliable_disparity[neighbours[batch].flatten()], positions.flatten(0, 1), "nearest")
        tolerances = _compute_tolerances(expected, maps.spacings[neighbours[batch]])
        errors = (expected - actual.view_as(expected)).div_(tolerances)
        errors.masked_fill_(compute_border_distance(positions) <= 0, torch.nan)
        violation_counts = (errors > _FREE_SPACE_TOLERANCES).sum(1)
        support_counts = (errors.abs_() < 1).sum(1)
        is_unsupported = support_counts < _MIN_EDGE_SUPPORT_COUNT
        is_violated = _MIN_SUPPORTS_PER_VIOLATION * violation_counts > support_counts
        is_edge = _find_depth_edges(maps.disparity[batch], maps.spacings[batch])
        is_outlier[batch] = is_violated | (is_unsupported & is_edge)
    return is_outlier


def remove_depth_outliers(cameras: Cameras, maps: DisparityMaps) -> DisparityMaps:
    """Give outliers the farthest disparity nearby, and mark them unreliable. Two passes reach across a wide halo."""
    for _ in range(2):
        is_outlier = find_depth_outliers(cameras, maps)
        background = -dilate_images(-maps.disparity, _EDGE_RADIUS)
        disparity = torch.where(is_outlier, background, maps.disparity)
        maps = replace(maps, disparity=disparity, is_reliable=maps.is_reliable & ~is_outlier)
    return maps


def _compute_tolerances(disparity: Tensor, spacings: Tensor) -> Tensor:
    return torch.maximum(_RELATIVE_TOLERANCE * disparity, _SPACING_TOLERANCE * spacings)


def _find_depth_edges(disparity: Tensor, spacings: Tensor) -> Tensor:
    """On a plane at any slant, a window's centre, its mean and the midpoint of its range have the same disparity."""
    mean = apply_box_blur(disparity, 2 * _EDGE_RADIUS + 1)
    midpoint = (dilate_images(disparity, _EDGE_RADIUS) - dilate_images(-disparity, _EDGE_RADIUS)) / 2
    deviation = torch.maximum((midpoint - mean).abs(), (disparity - mean).abs())
    return dilate_images(deviation / _compute_tolerances(disparity, spacings), 1) > 1
