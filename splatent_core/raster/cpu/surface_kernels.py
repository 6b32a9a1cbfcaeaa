"""The photometric and depth losses of a render, with their gradient.

`planes` is the (V, 5, H, W) render: RGB and disparity, both premultiplied by alpha, then alpha. `batch` is a
`SurfaceBatch` as a tuple of arrays. Each kernel is parallel over bands of rows, and needs the complete output of the
previous one.
"""

import math
from typing import Any, NamedTuple

from ..reference.losses import (
    ALPHA_EPSILON,
    CLIPPING_THRESHOLD,
    DEPTH_TV_WEIGHT,
    EXPOSURE_ROW_STRIDE,
    MATTE_THRESHOLD,
    MIN_EXPOSURE_ALPHA,
    OPACITY,
    OUTLIER_SCALE,
    PHOTO,
    REPROJECTION_WEIGHT,
    STEREO,
    STEREO_WEIGHT,
    USABLE,
)
from . import reprojection
from .jit import FloatArray, compile_inline, compile_kernel
from .reprojection import get_padded_offset
from .simd.arithmetic import absolute, broadcast, clamp, log2, mask_first, reduce_sum, select_greater, sign
from .simd.memory import load, load_partial, store, store_partial
from .simd.vector import SIMD_WIDTH, SimdFloat
from .tasks import TaskQueue, claim_tasks, get_band

_LN_2 = math.log(2)


class Workspace(NamedTuple):
    """Intermediate arrays shared by the kernels, indexed by view. The last four have padding around each plane."""

    colour: FloatArray
    """(V, 3, H, W): the render over the background, multiplied by the photo's exposure gains."""
    photos: FloatArray
    grad_colour: FloatArray
    depth: FloatArray
    """Two planes per view: disparity and its natural logarithm."""
    errors: FloatArray
    """The reprojection error for each neighbour. The next two fields hold its loss weight and its three gradients."""
    error_weights: FloatArray
    error_gradients: FloatArray


@compile_inline
def _load_pixels(planes: FloatArray, view: int, plane: int, y: int, x: int) -> SimdFloat:
    _, plane_count, height, width = planes.shape
    return load_partial(planes, ((view * plane_count + plane) * height + y) * width + x, width - x)


@compile_inline
def _store_pixels(planes: FloatArray, view: int, plane: int, y: int, x: int, values: SimdFloat) -> None:
    _, plane_count, height, width = planes.shape
    store_partial(planes, ((view * plane_count + plane) * height + y) * width + x, width - x, values)


@compile_inline
def _load_matte(targets: FloatArray, row: int, y: int, x: int) -> tuple[SimdFloat, SimdFloat]:
    """The photo's opacity and usable mask. Both are 1 if `targets` has no matte planes."""
    if targets.shape[1] > USABLE:
        return _load_pixels(targets, row, OPACITY, y, x), _load_pixels(targets, row, USABLE, y, x)
    return broadcast(1), broadcast(1)


@compile_inline
def _accumulate_exposure(
    planes: FloatArray, targets: FloatArray, index: tuple[int, ...], gains: FloatArray, sums: FloatArray
) -> None:
    """Add the weighted RGB of the render and of the photo to (2, 3, lanes) `sums`, for 16 pixels."""
    view, row, y, x = index
    inverse_alpha, error = 1 / clamp(_load_pixels(planes, view, 4, y, x), MIN_EXPOSURE_ALPHA, math.inf), broadcast(0)
    for channel in range(3):
        residual = (
            _load_pixels(targets, row, PHOTO + channel, y, x)
            - _load_pixels(planes, view, channel, y, x) * gains[channel] * inverse_alpha
        )
        error += residual * residual * (1 / (3 * OUTLIER_SCALE**2))
    usable = select_greater(_load_matte(targets, row, y, x)[1], MATTE_THRESHOLD, mask_first(planes.shape[3] - x), 0)
    weight = usable / (1 + error * error)
    for channel in range(3):
        photo = _load_pixels(targets, row, PHOTO + channel, y, x)
        values = _load_pixels(planes, view, channel, y, x) * gains[channel] * inverse_alpha, photo
        for side in range(2):
            entry = (3 * side + channel) * SIMD_WIDTH
            store(sums, entry, load(sums, entry) + select_greater(CLIPPING_THRESHOLD, photo, weight, 0) * values[side])


@compile_kernel
def prepare_loss_inputs(
    queue: TaskQueue, planes: FloatArray, batch: Any, workspace: Workspace, exposure: FloatArray
) -> None:
    """Fill the workspace's colours, photos, depths and reprojection errors, and (V, bands, 2, 3, lanes) `exposure`."""
    targets, rows, backgrounds, gains, sources, neighbours, neighbour_gains, transfers = batch
    _, _, height, width = planes.shape
    band_count = exposure.shape[1]
    colour = workspace.colour
    photos = workspace.photos
    for task in claim_tasks(queue):
        view, band = get_band(task, band_count, height)
        row, depth, view_gains, sums = rows[view], workspace.depth[view], gains[view], exposure[view, task % band_count]
        for y in range(band[0], band[1]):
            for x in range(0, width, SIMD_WIDTH):
                alpha, (opacity, usable) = _load_pixels(planes, view, 4, y, x), _load_matte(targets, row, y, x)
                for channel in range(3):
                    background = backgrounds[view, channel] * view_gains[channel]
                    rendered = (
                        _load_pixels(planes, view, channel, y, x) * view_gains[channel] + (1 - alpha) * background
                    )
                    photo = _load_pixels(targets, row, PHOTO + channel, y, x) + (1 - opacity) * (background - 1)
                    _store_pixels(colour, view, channel, y, x, rendered)
                    _store_pixels(photos, view, channel, y, x, photo * usable + rendered * (1 - usable))
                disparity = (_load_pixels(planes, view, 3, y, x) + ALPHA_EPSILON) / (alpha + ALPHA_EPSILON)
                store(depth, get_padded_offset(depth, 0, y, x), disparity)
                store(depth, get_padded_offset(depth, 1, y, x), log2(disparity) * _LN_2)
            for x in range(0, width * (y % EXPOSURE_ROW_STRIDE == 0), SIMD_WIDTH):
                _accumulate_exposure(planes, targets, (view, row, y, x), view_gains, sums)
        for neighbour in range(neighbours.shape[1]):
            source, both_gains = sources[neighbours[view, neighbour]], (view_gains, neighbour_gains[view, neighbour])
            outputs = workspace.errors[view, neighbour], workspace.error_gradients[view, neighbour]
            reprojection.compute_errors(
                transfers[view, neighbour], depth, targets[row], source, both_gains, band, *outputs
            )


@compile_kernel
def select_neighbours(queue: TaskQueue, size: tuple[int, int], workspace: Workspace, losses: FloatArray) -> None:
    """Fill the workspace's `error_weights`, and add the reprojection loss to (V, bands) `losses`."""
    for task in claim_tasks(queue):
        view, band = get_band(task, losses.shape[1], size[0])
        error = reprojection.compute_error_weights(workspace.errors[view], size, band, workspace.error_weights[view])
        losses[view, task % losses.shape[1]] += REPROJECTION_WEIGHT * error


@compile_inline
def _compute_total_variation(depth: FloatArray, size: tuple[int, int], y: int, x: int) -> tuple[SimdFloat, SimdFloat]:
    """The total variation of log disparity to the right and below, and the gradient of all four adjacent terms."""
    (height, width), offset, stride = size, get_padded_offset(depth, 1, y, x), depth.shape[2]
    centre = load(depth, offset)
    right = (centre - load(depth, offset + 1)) * mask_first(width - 1 - x)
    left = (centre - load(depth, offset - 1)) * (1 - mask_first(1 - x))
    down = (centre - load(depth, offset + stride)) * min(height - 1 - y, 1)
    up = (centre - load(depth, offset - stride)) * min(y, 1)
    return absolute(right) + absolute(down), sign(right) + sign(left) + sign(down) + sign(up)


@compile_kernel
def backpropagate_loss(
    queue: TaskQueue,
    planes: FloatArray,
    batch: Any,
    workspace: Workspace,
    gradient: FloatArray,
    grad_transfers: FloatArray,
    losses: FloatArray,
) -> None:
    """Fill the `gradient` of `planes`, and add to (V, bands, K, 3, 4, lanes) `grad_transfers`.

    Also adds the total variation and stereo losses to (V, bands) `losses`.
    """
    targets, rows, backgrounds, gains, _, neighbours, _, transfers = batch
    (_, _, height, width), band_count, grad_colour = planes.shape, losses.shape[1], workspace.grad_colour
    tv_weight, stereo_weight = DEPTH_TV_WEIGHT / (height * width), STEREO_WEIGHT / (height * width)
    for task in claim_tasks(queue):
        view, band = get_band(task, band_count, height)
        row, depth, loss = rows[view], workspace.depth[view], broadcast(0)
        for y in range(band[0], band[1]):
            # Plane 3 of `gradient` first accumulates the gradient of disparity / alpha, which the last loop converts.
            for x in range(0, width, SIMD_WIDTH):
                tv, d_tv = _compute_total_variation(depth, (height, width), y, x)
                stereo = _load_pixels(targets, row, STEREO, y, x)
                stereo_error = select_greater(
                    stereo, 0, load(depth, get_padded_offset(depth, 1, y, x)) - log2(stereo) * _LN_2, 0
                )
                loss += (tv * tv_weight + absolute(stereo_error) * stereo_weight) * mask_first(width - x)
                d_log = d_tv * tv_weight + sign(stereo_error) * stereo_weight
                _store_pixels(gradient, view, 3, y, x, d_log / load(depth, get_padded_offset(depth, 0, y, x)))
            for neighbour in range(neighbours.shape[1]):
                error_weights = workspace.error_weights[view, neighbour]
                error_gradients = workspace.error_gradients[view, neighbour]
                matrix, d_matrix = transfers[view, neighbour], grad_transfers[view, task % band_count, neighbour]
                for x in range(0, width, SIMD_WIDTH):
                    disparity = load(depth, get_padded_offset(depth, 0, y, x))
                    weight = REPROJECTION_WEIGHT * mask_first(width - x)
                    d_reprojection = reprojection.backpropagate_errors(
                        matrix, disparity, error_weights, error_gradients, y, x, weight, d_matrix
                    )
                    _store_pixels(gradient, view, 3, y, x, _load_pixels(gradient, view, 3, y, x) + d_reprojection)
            for x in range(0, width, SIMD_WIDTH):
                opacity, usable = _load_matte(targets, row, y, x)
                d_disparity = _load_pixels(gradient, view, 3, y, x) / (
                    _load_pixels(planes, view, 4, y, x) + ALPHA_EPSILON
                )
                d_disparity = select_greater(opacity * usable, MATTE_THRESHOLD, d_disparity, 0)
                d_alpha = 0 - d_disparity * load(depth, get_padded_offset(depth, 0, y, x))
                for channel in range(3):
                    d_colour = _load_pixels(grad_colour, view, channel, y, x) * gains[view, channel]
                    d_alpha -= d_colour * backgrounds[view, channel]
                    _store_pixels(gradient, view, channel, y, x, d_colour)
                _store_pixels(gradient, view, 3, y, x, d_disparity)
                _store_pixels(gradient, view, 4, y, x, d_alpha)
        losses[view, task % band_count] += reduce_sum(loss)
