"""Surface normals from noisy disparity, by plane fits at several scales.

Disparity is linear in pixel coordinates on a plane. A plane is fitted to every window of every level of an image
pyramid, and each pixel averages the planes of the windows that contain it, weighted by their precision. Large windows
dominate on a flat surface and small ones on a curved surface. A window across a crease or a depth edge has a large
residual, so it has almost no weight.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..ops.images import apply_box_blur, resize_images
from ..ops.tensors import get_constant
from ..surfaces import compute_norms

MAX_NORMAL_PIXEL_COUNT = 60_000
_LEVEL_COUNT, _RADIUS = 4, 2
_WINDOW = 2 * _RADIUS + 1
_OFFSETS = tuple((x - _RADIUS, y - _RADIUS) for y in range(_WINDOW) for x in range(_WINDOW))
_SQUARED_OFFSET_SUM = sum(x * x for x, _ in _OFFSETS)
_MIN_VARIANCE, _MAX_VARIANCE = 1e-4, 1e4
"""Limits of a fit's squared residual, relative to its disparity and to the angle that one pixel spans."""
_PIXEL_RESIDUAL_WEIGHT = 0.3
"""The weight of a pixel's own distance from a level's plane. It keeps structures that are thinner than the window."""


def estimate_normals(cameras: Cameras, disparity: Tensor) -> Tensor:
    """Return (N, 3, H, W) camera-space unit normals of (N, 1, H, W) disparity. They point away from the camera."""
    rays = _compute_camera_rays(cameras)
    normals = 1e-30 * rays  # The result if the image is smaller than one window.
    for level in range(_LEVEL_COUNT):
        level_cameras = cameras.scale_resolution(0.5**level)
        if min(level_cameras.size) < _WINDOW:
            break
        planes, variance = _fit_planes(level_cameras, resize_images(disparity, level_cameras.size))
        weights = _compute_weights(variance)
        sums = F.pad(torch.cat([planes * weights, variance * weights, weights], 1), (_RADIUS,) * 4)
        sums = resize_images(apply_box_blur(sums, _WINDOW), cameras.size)
        planes, variance = (sums[:, :4] / sums[:, 4:]).split([3, 1], 1)
        residuals = (planes * rays).sum(1, keepdim=True) / disparity.clamp(min=1e-9) - 1
        variance = variance + _PIXEL_RESIDUAL_WEIGHT * (residuals * level_cameras.K[:, :1, :1, None]).square()
        normals = torch.addcmul(normals, planes, _compute_weights(variance) / compute_norms(planes).clamp(min=1e-12))
    normals = normals / normals.abs().amax(1, keepdim=True)  # The squares of small weights would underflow.
    return normals / compute_norms(normals)


def _fit_planes(cameras: Cameras, disparity: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a plane by least squares to each window that lies inside (N, 1, h, w) disparity.

    Returns the camera-space vectors p with p · point = 1, and the variances. Both lack a border of `_RADIUS` pixels.
    """
    windows = disparity[:, 0].unfold(1, _WINDOW, 1).unfold(2, _WINDOW, 1).permute(0, 3, 4, 1, 2).flatten(1, 2)
    means, offsets = windows.mean(1, keepdim=True), get_constant(_OFFSETS, disparity)
    deviations = (windows - means).flatten(2)
    slopes = offsets.T @ deviations / _SQUARED_OFFSET_SUM
    squared_residuals = (deviations - offsets @ slopes).square_().mean(1).view_as(means)
    focal_lengths = cameras.K.diagonal(0, 1, 2)[:, :2, None, None]
    gradients = slopes.unflatten(2, means.shape[2:]) * focal_lengths
    rays = _compute_camera_rays(cameras)[:, :2, _RADIUS:-_RADIUS, _RADIUS:-_RADIUS]
    planes = torch.cat([gradients, means - (gradients * rays).sum(1, keepdim=True)], 1)
    variance = squared_residuals * (focal_lengths[:, :1] / means.clamp(min=1e-9)).square()
    return planes, variance.clamp(max=_MAX_VARIANCE) + _MIN_VARIANCE


def _compute_weights(variance: Tensor) -> Tensor:
    return (_MIN_VARIANCE / variance).square()


def _compute_camera_rays(cameras: Cameras) -> Tensor:
    """Return (N, 3, H, W) camera-space ray directions, with a z of 1."""
    return torch.einsum("nij,jhw->nihw", cameras.rotations @ cameras.back_projections, cameras.create_pixel_grid())
