"""Warp kernels for rendered surfaces: pyramid hole filling, tangent planes, and snapping depth edges to image edges."""

import torch
import warp as wp
from torch import Tensor

from ...cameras import Cameras
from ...ops.images import DEFAULT_FILL_VALUE, MIN_FILL_WEIGHT
from ...surfaces import (
    COLOUR_NOISE_VARIANCE,
    CONTRAST_CHANNEL,
    FAR_COLOUR_CHANNEL,
    FAR_DISPARITY_CHANNEL,
    IS_EDGE_CHANNEL,
    NEAR_DISPARITY_CHANNEL,
    NEAR_FRACTION_CHANNEL,
    find_depth_edges,
)
from .launch import create_module, launch_kernel
from .sampling import sample_pixel, scale_pixel

kernel = create_module("surfaces")


@kernel
def downsample_level(fine: wp.array4d[float], coarse: wp.array4d[float]) -> None:
    """Compute the next coarser pyramid level. The last plane of a level is its weight."""
    view, plane, row, column = wp.tid()
    x, y = scale_pixel(column, coarse.shape[3], fine.shape[3]), scale_pixel(row, coarse.shape[2], fine.shape[2])
    weight = wp.max(sample_pixel(fine[view, fine.shape[1] - 1], x, y), MIN_FILL_WEIGHT)
    coarse[view, plane, row, column] = sample_pixel(fine[view, plane], x, y) / weight


@kernel
def fill_level(coarse: wp.array4d[float], fine: wp.array4d[float]) -> None:
    """Fill the missing weight of `fine` in place, from the already filled `coarse` level."""
    view, plane, row, column = wp.tid()
    x, y = scale_pixel(column, fine.shape[3], coarse.shape[3]), scale_pixel(row, fine.shape[2], coarse.shape[2])
    missing = (1.0 - fine[view, fine.shape[1] - 1, row, column]) * sample_pixel(coarse[view, plane], x, y)
    fine[view, plane, row, column] = fine[view, plane, row, column] + missing


def fill_holes(weighted: Tensor, weight: Tensor) -> Tensor:
    """Push-pull hole filling of (N, C, H, W) values that are premultiplied by a (N, 1, H, W) `weight` in 0..1."""
    levels = [torch.cat([weighted, weight], 1)]
    while max((fine := levels[-1]).shape[2:]) > 1:
        levels.append(fine.new_empty(*fine.shape[:2], *((side + 1) // 2 for side in fine.shape[2:])))
        launch_kernel(downsample_level, levels[-1].shape, fine, levels[-1])
    top = levels.pop()
    filled = (top[:, :-1] + 1e-6 * DEFAULT_FILL_VALUE) / (top[:, -1:] + 1e-6)
    for level in reversed(levels):
        launch_kernel(fill_level, level[:, :-1].shape, filled, level)
        filled = level[:, :-1]
    return filled


@wp.func
def limit_slope(before: float, centre: float, after: float) -> float:
    """The minmod of the backward and forward differences at a pixel."""
    return wp.clamp(centre - before, wp.min(after - centre, 0.0), wp.max(after - centre, 0.0))


@kernel
def fit_tangent_planes(disparities: wp.array4d[float], linear: wp.array[wp.mat33], vectors: wp.array4d[float]) -> None:
    view, row, column = wp.tid()
    plane = disparities[view, 0]
    centre = float(plane[row, column])
    right = wp.min(column + 1, plane.shape[1] - 1)
    below = wp.min(row + 1, plane.shape[0] - 1)
    dx = limit_slope(plane[row, wp.max(column - 1, 0)], centre, plane[row, right])
    dy = limit_slope(plane[wp.max(row - 1, 0), column], centre, plane[below, column])
    vector = wp.vec3(dx, dy, centre - dx * (float(column) + 0.5) - dy * (float(row) + 0.5)) @ linear[view]
    for axis in range(3):
        vectors[view, axis, row, column] = vector[axis]


def compute_plane_vectors(cameras: Cameras, disparity: Tensor) -> Tensor:
    vectors = disparity.new_empty(len(disparity), 3, *disparity.shape[2:])
    linear = cameras.projections[..., :3].contiguous()
    launch_kernel(fit_tangent_planes, disparity[:, 0].shape, disparity, linear, vectors)
    return vectors


@kernel
def snap_pixels(
    disparities: wp.array4d[float], images: wp.array4d[float], outlines: wp.array4d[float], snapped: wp.array4d[float]
) -> None:
    """Give each pixel on a depth edge the near or the far side's disparity, by which side its colour is closer to."""
    view, row, column = wp.tid()
    planes, height, width = outlines[view], images.shape[2], images.shape[3]
    nearest_row, nearest_column = row * planes.shape[1] // height, column * planes.shape[2] // width
    disparity = float(disparities[view, 0, row, column])
    if planes[IS_EDGE_CHANNEL, nearest_row, nearest_column] > 0.0:
        x, y = scale_pixel(column, width, planes.shape[2]), scale_pixel(row, height, planes.shape[1])
        near_score = COLOUR_NOISE_VARIANCE * (sample_pixel(planes[NEAR_FRACTION_CHANNEL], x, y) - 0.5)
        for channel in range(3):
            contrast = sample_pixel(planes[CONTRAST_CHANNEL + channel], x, y)
            far_colour = sample_pixel(planes[FAR_COLOUR_CHANNEL + channel], x, y)
            near_score += (images[view, channel, row, column] - far_colour - 0.5 * contrast) * contrast
        disparity = planes[
            wp.where(near_score > 0.0, NEAR_DISPARITY_CHANNEL, FAR_DISPARITY_CHANNEL), nearest_row, nearest_column
        ]
    snapped[view, 0, row, column] = disparity


def snap_to_edges(disparity: Tensor, image: Tensor) -> Tensor:
    snapped = torch.empty_like(disparity)
    launch_kernel(snap_pixels, disparity[:, 0].shape, disparity, image, find_depth_edges(disparity, image), snapped)
    return snapped
