"""The multi-view reprojection loss and its gradient, for a band (a range of rows) of one view.

Each neighbouring view is warped into the view through the rendered disparity, and compared with the view's photo.
Disparity, errors, weights and gradients are planes with the padding of `get_padded_shape`.
"""

import numpy as np

from ..reference.losses import DETAIL, MAX_REPROJECTION_ERROR
from .jit import FloatArray, IndexRange, compile_inline
from .simd.arithmetic import absolute, broadcast, clamp, floor, mask_first, reduce_sum, select_greater
from .simd.memory import gather_8, load, load_partial, store
from .simd.transfer import reproject_pixels
from .simd.vector import LANE_INDICES, SIMD_WIDTH, SimdFloat


def get_padded_shape(height: int, width: int) -> tuple[int, int]:
    """The plane's shape with its width rounded up to whole vectors, plus one row and one vector on each side."""
    return height + 2, (-(-width // SIMD_WIDTH) + 2) * SIMD_WIDTH


@compile_inline
def get_padded_offset(planes: FloatArray, plane: int, y: int, x: int) -> int:
    """The flat offset of pixel (x, y) in a padded plane."""
    return (plane * planes.shape[-2] + y + 1) * planes.shape[-1] + x + SIMD_WIDTH


@compile_inline
def _sum_3x3(planes: FloatArray, plane: int, y: int, x: int) -> SimdFloat:
    sums = broadcast(0)
    for dy in range(-1, 2):
        offset = get_padded_offset(planes, plane, y + dy, x)
        sums += load(planes, offset - 1) + load(planes, offset) + load(planes, offset + 1)
    return sums


@compile_inline
def compute_errors(
    matrix: FloatArray,
    disparity: FloatArray,
    target: FloatArray,
    source: FloatArray,
    gains: tuple[FloatArray, FloatArray],
    band: IndexRange,
    errors: FloatArray,
    error_gradients: FloatArray,
) -> None:
    """Fill one neighbour's per-pixel L1 `errors`, and their three gradients in the homogeneous source position.

    `target` is the view's (C, H, W) target planes, `source` is the neighbour's (h, w, 4) detail image, and the (3, 4)
    `matrix` maps pixels from the first to the second. `gains` holds the RGB exposure gains of both, in that order.
    """
    _, height, width = target.shape
    target_factors = 1 / gains[0][0], 1 / gains[0][1], 1 / gains[0][2]
    source_factors = 1 / gains[1][0], 1 / gains[1][1], 1 / gains[1][2]
    rows, columns, _ = source.shape
    for y in range(band[0], band[1]):
        for x in range(0, width, SIMD_WIDTH):
            u, v, inverse_z = reproject_pixels(matrix, x, y, load(disparity, get_padded_offset(disparity, 0, y, x)))
            sx, sy = (u + 1) * (columns / 2) - 0.5, (v + 1) * (rows / 2) - 0.5
            cx, cy = clamp(sx, 0, columns - 1), clamp(sy, 0, rows - 1)
            left, top = floor(clamp(cx, 0, columns - 2)), floor(clamp(cy, 0, rows - 2))
            upper = gather_8(source, 0, top, 4 * columns, 4 * left)
            lower = gather_8(source, 4 * columns, top, 4 * columns, 4 * left)
            error = d_u = d_v = broadcast(0)
            for channel in range(3):
                a, b, c, e = upper[channel], upper[4 + channel], lower[channel], lower[4 + channel]
                upper_value = a + (cx - left) * (b - a)
                row_difference = c + (cx - left) * (e - c) - upper_value
                target_value = (
                    load_partial(target, ((DETAIL + channel) * height + y) * width + x, width - x)
                    * target_factors[channel]
                )
                difference = (upper_value + (cy - top) * row_difference) * source_factors[channel] - target_value
                signed = select_greater(difference, 0, source_factors[channel], -source_factors[channel])
                error += absolute(difference) * (1 / 3)
                d_u, d_v = d_u + signed * (b - a + (cy - top) * (e - c - (b - a))), d_v + signed * row_difference
            error = select_greater(
                1, absolute(u), select_greater(1, absolute(v), select_greater(inverse_z, 0, error, 1), 1), 1
            )
            store(
                errors,
                get_padded_offset(errors, 0, y, x),
                clamp(error, 0, MAX_REPROJECTION_ERROR) * mask_first(width - x),
            )
            d_u = select_greater(absolute(cx - sx), 0, 0, d_u * inverse_z * (columns / 6))
            d_v = select_greater(absolute(cy - sy), 0, 0, d_v * inverse_z * (rows / 6))
            for axis, gradient in enumerate((d_u, d_v, 0 - (d_u * u + d_v * v))):
                store(
                    error_gradients,
                    get_padded_offset(error_gradients, axis, y, x),
                    select_greater(MAX_REPROJECTION_ERROR, error, gradient, 0),
                )


@compile_inline
def compute_error_weights(
    errors: FloatArray, size: tuple[int, int], band: IndexRange, error_weights: FloatArray
) -> float:
    """Return the band's loss, and fill `error_weights`, the weight of each neighbour's 3×3 error sum at each pixel.

    With three neighbours, the one with the largest error gets weight 0, because it is often occluded.
    """
    neighbour_count, (height, width), loss = len(errors), size, 0.0
    for y in range(band[0], band[1]):
        row_weight = 1 / ((3 - (y == 0) - (y == height - 1)) * height * width * min(neighbour_count, 2))
        sums = broadcast(0)
        for x in range(0, width, SIMD_WIDTH):
            weight = row_weight * mask_first(width - x) / (2 - mask_first(1 - x) + mask_first(width - 1 - x))
            first, second = _sum_3x3(errors, 0, y, x), _sum_3x3(errors, min(1, neighbour_count - 1), y, x)
            third = _sum_3x3(errors, 2, y, x) if neighbour_count == 3 else broadcast(np.inf)
            first_weight = select_greater(second, first, weight, select_greater(third, first, weight, 0))
            third_weight = select_greater(third, first, select_greater(third, second, 0, weight), weight)
            weights = first_weight, 2 * weight - first_weight - third_weight, third_weight
            window_sums = first, second, third
            for neighbour in range(neighbour_count):
                store(error_weights, get_padded_offset(error_weights, neighbour, y, x), weights[neighbour])
                sums += weights[neighbour] * window_sums[neighbour]
        loss += reduce_sum(sums)
    return loss


@compile_inline
def backpropagate_errors(
    matrix: FloatArray,
    disparity: SimdFloat,
    error_weights: FloatArray,
    error_gradients: FloatArray,
    y: int,
    x: int,
    weight: SimdFloat,
    d_matrix: FloatArray,
) -> SimdFloat:
    """For one neighbour and 16 pixels, add to the (3, 4, lanes) `d_matrix` and return the disparity's gradient."""
    weight, d_disparity = weight * _sum_3x3(error_weights, 0, y, x), broadcast(0)
    pixel = load(LANE_INDICES, 0) + (x + 0.5), broadcast(y + 0.5), broadcast(1), disparity
    for axis in range(3):
        d_position = weight * load(error_gradients, get_padded_offset(error_gradients, axis, y, x))
        d_disparity += d_position * matrix[axis, 3]
        for column in range(4):
            entry = (4 * axis + column) * SIMD_WIDTH
            store(d_matrix, entry, load(d_matrix, entry) + d_position * pixel[column])
    return d_disparity
