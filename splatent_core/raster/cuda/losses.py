"""The surface loss in Warp. Warp differentiates the per-pixel part, and the stencils have explicit gradient kernels."""

from typing import Any

import torch
import warp as wp
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..reference.losses import (
    ALPHA_EPSILON,
    CLIPPING_THRESHOLD,
    DEPTH_TV_WEIGHT,
    DETAIL,
    EXPOSURE_ROW_STRIDE,
    MATTE_THRESHOLD,
    MAX_REPROJECTION_ERROR,
    MIN_EXPOSURE_ALPHA,
    NEIGHBOUR_COUNT,
    OPACITY,
    OUTLIER_SCALE,
    PHOTO,
    REPROJECTION_WEIGHT,
    STEREO,
    STEREO_WEIGHT,
    USABLE,
    SurfaceBatch,
)
from .launch import ATOMIC_COPY_COUNT, apply_kernel, create_module, expand_for_atomics, launch_kernel
from .sampling import (
    Matrix34,
    average_window,
    compute_border_distance,
    count_window_pixels,
    load_vec3,
    reproject_pixel,
    sample_position,
)
from .ssim import compute_photometric_loss, compute_sign

kernel = create_module("losses")


@wp.func
def load_matte(target: wp.array3d[float], row: int, column: int) -> wp.vec2:
    """A pixel's opacity and validity mask. Both are 1 for a target without a matte."""
    if target.shape[0] > OPACITY:
        return wp.vec2(target[OPACITY, row, column], target[USABLE, row, column])
    return wp.vec2(1.0, 1.0)


@kernel(enable_backward=True)
def compute_loss_maps(
    planes: wp.array4d[float],
    detached: wp.array4d[float],
    transfers: wp.array3d[Matrix34],
    targets: wp.array4d[float],
    target_indices: wp.array[wp.int64],
    backgrounds: wp.array[wp.vec3],
    gains: wp.array[wp.vec3],
    sources: wp.array3d[wp.vec4],
    neighbours: wp.array2d[wp.int64],
    neighbour_gains: wp.array2d[wp.vec3],
    colours: wp.array4d[float],
    photos: wp.array4d[float],
    depth_maps: wp.array4d[float],
) -> None:
    """Write the per-pixel inputs of the losses: `colours` and `photos` to compare, and `depth_maps`.

    `depth_maps` is (V, 1 + K, H, W): log disparity, then each neighbour's reprojection error. `detached` is `planes`
    without a gradient.
    """
    view, row, column = wp.tid()
    target, gain, alpha = targets[int(target_indices[view])], wp.vec3(gains[view]), float(planes[view, 4, row, column])
    matte, background = load_matte(target, row, column), wp.cw_mul(backgrounds[view], gain)
    rendered = wp.vec3(planes[view, 0, row, column], planes[view, 1, row, column], planes[view, 2, row, column])
    colour = wp.cw_mul(rendered, gain) + (1.0 - alpha) * background
    photo = load_vec3(target, PHOTO, row, column) + (1.0 - matte[0]) * (background - wp.vec3(1.0))
    for channel in range(3):
        colours[view, channel, row, column] = colour[channel]
        photos[view, channel, row, column] = wp.lerp(colour[channel], photo[channel], matte[1])
    disparity = wp.where(
        matte[0] * matte[1] > MATTE_THRESHOLD,
        (planes[view, 3, row, column] + ALPHA_EPSILON) / (alpha + ALPHA_EPSILON),
        (detached[view, 3, row, column] + ALPHA_EPSILON) / (detached[view, 4, row, column] + ALPHA_EPSILON),
    )
    depth_maps[view, 0, row, column] = wp.log(disparity)
    detail = wp.cw_div(load_vec3(target, DETAIL, row, column), gain)
    for neighbour in range(neighbours.shape[1]):
        position = reproject_pixel(transfers[view, neighbour, column % ATOMIC_COPY_COUNT], column, row, disparity)
        warped = sample_position(sources[int(neighbours[view, neighbour])], position)
        difference = wp.cw_div(wp.vec3(warped[0], warped[1], warped[2]), neighbour_gains[view, neighbour]) - detail
        error = wp.min(wp.dot(wp.abs(difference), wp.vec3(1.0 / 3.0)), MAX_REPROJECTION_ERROR)
        depth_maps[view, 1 + neighbour, row, column] = wp.where(
            compute_border_distance(position) > 0.0, error, MAX_REPROJECTION_ERROR
        )


@wp.func
def count_kept_neighbours(depth_maps: wp.array4d[float]) -> int:
    """With NEIGHBOUR_COUNT or more neighbours, the one with a pixel's largest error is dropped."""
    neighbour_count = depth_maps.shape[1] - 1
    return wp.where(neighbour_count < NEIGHBOUR_COUNT, neighbour_count, neighbour_count - 1)


@kernel
def compute_depth_losses(
    depth_maps: wp.array4d[float],
    targets: wp.array4d[float],
    target_indices: wp.array[wp.int64],
    losses: wp.array3d[float],
    error_weights: wp.array4d[float],
) -> None:
    """Write each pixel's depth loss. `error_weights` gets its derivative by each neighbour's errors in a 3×3 window."""
    view, row, column = wp.tid()
    neighbour_count, height, width = error_weights.shape[1], error_weights.shape[2], error_weights.shape[3]
    kept_count, total, max_error, tie_count = count_kept_neighbours(depth_maps), float(0.0), float(-1.0), float(0.0)
    for neighbour in range(neighbour_count):
        error = average_window(depth_maps[view, 1 + neighbour], row, column)
        error_weights[view, neighbour, row, column] = error
        tie_count = wp.where(error > max_error, 1.0, tie_count + wp.where(error == max_error, 1.0, 0.0))
        total, max_error = total + error, wp.max(max_error, error)
    dropped_count, weight = float(neighbour_count - kept_count), REPROJECTION_WEIGHT / float(kept_count)
    for neighbour in range(neighbour_count):
        error_weight = 1.0 - wp.where(
            error_weights[view, neighbour, row, column] == max_error, dropped_count / tie_count, 0.0
        )
        error_weights[view, neighbour, row, column] = (
            weight * error_weight / count_window_pixels(row, column, height, width)
        )
    plane, stereo = depth_maps[view, 0], float(targets[int(target_indices[view]), STEREO, row, column])
    centre = float(plane[row, column])
    right, below = float(plane[row, wp.min(column + 1, width - 1)]), float(plane[wp.min(row + 1, height - 1), column])
    total_variation = wp.abs(centre - right) + wp.abs(centre - below)
    loss = weight * (total - dropped_count * max_error) + DEPTH_TV_WEIGHT * total_variation
    if stereo > 0.0:
        loss += STEREO_WEIGHT * wp.abs(centre - wp.log(stereo))
    losses[view, row, column] = loss / float(width * height)


@kernel
def compute_depth_gradient(
    depth_maps: wp.array4d[float],
    targets: wp.array4d[float],
    target_indices: wp.array[wp.int64],
    error_weights: wp.array4d[float],
    grad_loss: wp.array[float],
    grad_maps: wp.array4d[float],
) -> None:
    view, row, column = wp.tid()
    height, width = error_weights.shape[2], error_weights.shape[3]
    scale, window_area = grad_loss[0] / float(width * height), count_window_pixels(row, column, height, width)
    for neighbour in range(error_weights.shape[1]):
        grad_maps[view, 1 + neighbour, row, column] = (
            scale * window_area * average_window(error_weights[view, neighbour], row, column)
        )
    plane, stereo = depth_maps[view, 0], float(targets[int(target_indices[view]), STEREO, row, column])
    centre, gradient = float(plane[row, column]), float(0.0)
    for shift in range(-1, 2, 2):
        gradient += DEPTH_TV_WEIGHT * compute_sign(centre - plane[row, wp.clamp(column + shift, 0, width - 1)])
        gradient += DEPTH_TV_WEIGHT * compute_sign(centre - plane[wp.clamp(row + shift, 0, height - 1), column])
    if stereo > 0.0:
        gradient += STEREO_WEIGHT * compute_sign(centre - wp.log(stereo))
    grad_maps[view, 0, row, column] = scale * gradient


@kernel
def compute_exposure_terms(
    planes: wp.array4d[float],
    targets: wp.array4d[float],
    target_indices: wp.array[wp.int64],
    gains: wp.array[wp.vec3],
    terms: wp.array4d[float],
) -> None:
    """Write (V, 6, sampled rows, W) terms of the exposure sums: weighted render RGB, then weighted photo RGB."""
    view, sampled_row, column = wp.tid()
    row, target = EXPOSURE_ROW_STRIDE * sampled_row, targets[int(target_indices[view])]
    alpha, photo = wp.max(planes[view, 4, row, column], MIN_EXPOSURE_ALPHA), load_vec3(target, PHOTO, row, column)
    rendered = wp.cw_mul(load_vec3(planes[view], 0, row, column), gains[view]) / alpha
    error = wp.length_sq(rendered - photo) / (3.0 * OUTLIER_SCALE * OUTLIER_SCALE)
    inlier_weight = wp.where(load_matte(target, row, column)[1] > MATTE_THRESHOLD, 1.0 / (1.0 + error * error), 0.0)
    for channel in range(3):
        weight = wp.where(photo[channel] < CLIPPING_THRESHOLD, inlier_weight, 0.0)
        terms[view, channel, sampled_row, column] = weight * rendered[channel]
        terms[view, 3 + channel, sampled_row, column] = weight * photo[channel]


def compute_surface_loss(planes: Tensor, batch: SurfaceBatch) -> tuple[Tensor, Tensor]:
    (view_count, _, height, width), targets = planes.shape, (batch.targets, batch.target_indices)
    backgrounds, gains, neighbour_gains = (
        v.contiguous() for v in (batch.backgrounds, batch.gains, batch.neighbour_gains)
    )
    inputs = planes, planes.detach(), expand_for_atomics(batch.transfers), *targets, backgrounds, gains, batch.sources
    shapes = ((view_count, plane_count, height, width) for plane_count in (3, 3, 1 + batch.neighbours.shape[1]))
    colours, photos, depth_maps = apply_kernel(
        compute_loss_maps, (view_count, height, width), (*inputs, batch.neighbours, neighbour_gains), *shapes
    )
    terms = planes.new_empty(view_count, 6, -(-height // EXPOSURE_ROW_STRIDE), width)
    launch_kernel(compute_exposure_terms, (view_count, *terms.shape[2:]), planes, *targets, gains, terms)
    loss = compute_photometric_loss(colours, photos.detach()) + _DepthLoss.apply(depth_maps, *targets)
    return loss, terms.view(view_count, 2, 3, -1).sum(3)


class _DepthLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, depth_maps: Tensor, targets: Tensor, target_indices: Tensor) -> Tensor:
        losses, error_weights = torch.empty_like(depth_maps[:, 0]), torch.empty_like(depth_maps[:, 1:])
        ctx.dim = losses.shape
        launch_kernel(compute_depth_losses, ctx.dim, depth_maps, targets, target_indices, losses, error_weights)
        ctx.save_for_backward(depth_maps, targets, target_indices, error_weights)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        arguments = ctx.saved_tensors
        grad_maps = torch.empty_like(arguments[0])
        launch_kernel(compute_depth_gradient, ctx.dim, *arguments, grad_loss.view(1), grad_maps)
        return grad_maps, None, None
