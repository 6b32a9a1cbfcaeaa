"""EWA projection of 3D Gaussians to 2D splats, and its gradient, vectorised over 16 Gaussians.

`rows` has one column per Gaussian. With 11 rows, it holds activated means (3), scales (3), wxyz quaternions (4) and
opacity. With 14 rows it is raw: log scales, logit opacity, and three more rows of degree-0 SH colour. The kernels then
apply the activations, and also output four features, RGB and disparity.
"""

import math
from typing import Any

from ...cameras import Size
from ...gaussians import SH_C0
from ..reference.projection import CROSS_TERM_SCALE, DILATION, JACOBIAN_CLAMP_MARGIN, MAX_OPACITY, NEAR_PLANE
from ..reference.raw import COLOUR, LOG_SCALES, LOGIT_OPACITY, MEANS, QUATERNIONS, RAW_ROW_COUNT
from .jit import FloatArray, compile_inline, compile_kernel
from .simd.arithmetic import absolute, broadcast, clamp, exp2, mask_first, mask_greater, select_greater, sqrt
from .simd.memory import load, load_partial, store, store_partial
from .simd.vector import SIMD_WIDTH, SimdFloat
from .tasks import TaskQueue, claim_tasks, get_chunk_range

Vec3 = tuple[SimdFloat, SimdFloat, SimdFloat]
Mat3 = tuple[Vec3, Vec3, Vec3]

_LOG2_E = math.log2(math.e)


@compile_inline
def _load_vec3(rows: FloatArray, offset: int, stride: int, remaining: int) -> Vec3:
    """Load one vector from each of three rows that are `stride` elements apart."""
    return (
        load_partial(rows, offset, remaining),
        load_partial(rows, offset + stride, remaining),
        load_partial(rows, offset + 2 * stride, remaining),
    )


@compile_inline
def _store_vec3(rows: FloatArray, offset: int, stride: int, remaining: int, values: Vec3) -> None:
    for row in range(3):
        store_partial(rows, offset + row * stride, remaining, values[row])


@compile_inline
def _exp(vector: SimdFloat) -> SimdFloat:
    return exp2(clamp(vector * _LOG2_E, -100, 100))


@compile_inline
def _load_geometry(rows: FloatArray, start: int, remaining: int) -> tuple[Any, ...]:
    """The activated means, scales, quaternions and opacities of the 16 Gaussians from `start`."""
    count = rows.shape[1]
    mean = _load_vec3(rows, MEANS * count + start, count, remaining)
    scale = _load_vec3(rows, LOG_SCALES * count + start, count, remaining)
    w, x, y = _load_vec3(rows, QUATERNIONS * count + start, count, remaining)
    z = load_partial(rows, (QUATERNIONS + 3) * count + start, remaining)
    opacity = load_partial(rows, LOGIT_OPACITY * count + start, remaining)
    if len(rows) == RAW_ROW_COUNT:
        scale, opacity = (_exp(scale[0]), _exp(scale[1]), _exp(scale[2])), MAX_OPACITY / (1 + _exp(0 - opacity))
    return mean, scale, (w, x, y, z), opacity


@compile_inline
def _load_colour(rows: FloatArray, channel: int, start: int, remaining: int) -> SimdFloat:
    return load_partial(rows, (COLOUR + channel) * rows.shape[1] + start, remaining) * SH_C0 + 0.5


@compile_inline
def _broadcast_row(array: FloatArray, index: int) -> Vec3:
    return broadcast(array[index, 0]), broadcast(array[index, 1]), broadcast(array[index, 2])


@compile_inline
def _dot(a: Vec3, b: Vec3) -> SimdFloat:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_inline
def _add_vec3(a: Vec3, b: Vec3) -> Vec3:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@compile_inline
def _multiply_vec3(a: Vec3, b: Vec3) -> Vec3:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@compile_inline
def _combine_linear(s: SimdFloat, a: Vec3, t: SimdFloat, b: Vec3) -> Vec3:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@compile_inline
def _apply_matrix(matrix: Mat3, a: Vec3) -> Vec3:
    return _dot(matrix[0], a), _dot(matrix[1], a), _dot(matrix[2], a)


@compile_inline
def _apply_transposed(matrix: Mat3, a: Vec3) -> Vec3:
    return _combine_linear(broadcast(1), _combine_linear(a[0], matrix[0], a[1], matrix[1]), a[2], matrix[2])


@compile_inline
def _compute_rotation(quaternion: tuple[SimdFloat, ...]) -> tuple[Mat3, tuple[SimdFloat, ...], SimdFloat]:
    """The rotation matrix, the quaternion scaled to length √2, and that scale factor."""
    w, x, y, z = quaternion
    factor = sqrt(2 / (w * w + x * x + y * y + z * z))
    w, x, y, z = w * factor, x * factor, y * factor, z * factor
    first = 1 - y * y - z * z, x * y - w * z, x * z + w * y
    second = x * y + w * z, 1 - x * x - z * z, y * z - w * x
    third = x * z - w * y, y * z + w * x, 1 - x * x - y * y
    return (first, second, third), (w, x, y, z), factor


@compile_inline
def _project_mean(projection: FloatArray, mean: Vec3, size: Size) -> tuple[Any, ...]:
    """Project means with a (3, 4) matrix.

    Returns (x, y, depth, 1 / depth) with x and y in pixels, x and y clamped to a margin around the image, and the two
    rows of the world-space Jacobian at the clamped position, multiplied by depth.
    """
    row_x = _broadcast_row(projection, 0)
    row_y = _broadcast_row(projection, 1)
    row_z = _broadcast_row(projection, 2)
    one = broadcast(1)
    depth = clamp(_dot(row_z, mean) + projection[2, 3], NEAR_PLANE, math.inf)
    inverse_z = 1 / depth
    x, y = (_dot(row_x, mean) + projection[0, 3]) * inverse_z, (_dot(row_y, mean) + projection[1, 3]) * inverse_z
    clamped_x = clamp(x, -JACOBIAN_CLAMP_MARGIN * size[0], (1 + JACOBIAN_CLAMP_MARGIN) * size[0])
    clamped_y = clamp(y, -JACOBIAN_CLAMP_MARGIN * size[1], (1 + JACOBIAN_CLAMP_MARGIN) * size[1])
    jacobian_x = _combine_linear(one, row_x, 0 - clamped_x, row_z)
    jacobian_y = _combine_linear(one, row_y, 0 - clamped_y, row_z)
    return (x, y, depth, inverse_z), clamped_x, clamped_y, jacobian_x, jacobian_y


@compile_inline
def _compute_conic(scaled_x: Vec3, scaled_y: Vec3, inverse_z2: SimdFloat) -> Vec3:
    """The inverse 2D covariance (a, b, c), from the two rows of depth × Jacobian × rotation × scale."""
    xx, yy = _dot(scaled_x, scaled_x) * inverse_z2 + DILATION, _dot(scaled_y, scaled_y) * inverse_z2 + DILATION
    xy = _dot(scaled_x, scaled_y) * inverse_z2 * CROSS_TERM_SCALE
    inverse_determinant = 1 / (xx * yy - xy * xy)
    return yy * inverse_determinant, 0 - xy * inverse_determinant, xx * inverse_determinant


@compile_kernel
def project_forward(
    queue: TaskQueue,
    rows: FloatArray,
    projections: FloatArray,
    size: Size,
    gaussians2d: FloatArray,
    depths: FloatArray,
    features: FloatArray,
) -> None:
    """Fill (V, 6, N) `gaussians2d` (x, y, conic, opacity), (V, N) `depths` and, for raw rows, (V, 4, N) `features`."""
    count = rows.shape[1]
    for chunk in claim_tasks(queue):
        first, end = get_chunk_range(chunk, count)
        for start in range(first, end, SIMD_WIDTH):
            remaining = end - start
            mean, scale, quaternion, opacity = _load_geometry(rows, start, remaining)
            rotation = _compute_rotation(quaternion)[0]
            for view in range(len(projections)):
                (x, y, depth, inverse_z), _, _, jacobian_x, jacobian_y = _project_mean(projections[view], mean, size)
                scaled_x = _multiply_vec3(_apply_transposed(rotation, jacobian_x), scale)
                scaled_y = _multiply_vec3(_apply_transposed(rotation, jacobian_y), scale)
                a, b, c = _compute_conic(scaled_x, scaled_y, inverse_z * inverse_z)
                opacity2d = select_greater(depth, NEAR_PLANE, clamp(opacity, 0, MAX_OPACITY), 0)
                _store_vec3(gaussians2d, 6 * view * count + start, count, remaining, (x, y, a))
                _store_vec3(gaussians2d, (6 * view + 3) * count + start, count, remaining, (b, c, opacity2d))
                store_partial(depths, view * count + start, remaining, depth)
                if len(rows) == RAW_ROW_COUNT:
                    for channel in range(3):
                        colour = clamp(_load_colour(rows, channel, start, remaining), 0, math.inf)
                        store_partial(features, (4 * view + channel) * count + start, remaining, colour)
                    store_partial(features, (4 * view + 3) * count + start, remaining, inverse_z)


@compile_inline
def _accumulate_row(sums: FloatArray, row: int, linear: Vec3, constant: SimdFloat) -> None:
    for column, values in enumerate((*linear, constant)):
        store(sums, (4 * row + column) * SIMD_WIDTH, load(sums, (4 * row + column) * SIMD_WIDTH) + values)


@compile_kernel
def project_backward(
    queue: TaskQueue,
    rows: FloatArray,
    projections: FloatArray,
    size: Size,
    grads: FloatArray,
    outputs: tuple[FloatArray, FloatArray, FloatArray],
) -> None:
    """`grads` is (V, 7, N), for gaussians2d and depths, or with raw rows (V, 10, N), for gaussians2d and features.

    `outputs` holds the gradient of `rows`, zeroed (chunks, V, 3, 4, lanes) accumulators for that of `projections`, and
    (2, N) densification statistics or an empty array. The statistics accumulate the screen-space gradient norm and the
    visible view count. `d_name` is the gradient of `name`, and (hx, hy, hz) is the homogeneous pixel position.
    """
    d_rows, d_projections, statistics = outputs
    (_, field_count, count), is_raw, zero, one = grads.shape, len(rows) == RAW_ROW_COUNT, broadcast(0), broadcast(1)
    for chunk in claim_tasks(queue):
        (first, end), sums = get_chunk_range(chunk, count), d_projections[chunk]
        for start in range(first, end, SIMD_WIDTH):
            remaining = end - start
            mean, scale, quaternion, opacity = _load_geometry(rows, start, remaining)
            rotation, (qw, qx, qy, qz), factor = _compute_rotation(quaternion)
            d_mean = d_scale = d_colour = d_row_0 = d_row_1 = d_row_2 = (zero, zero, zero)
            d_opacity = grad2d = visible_count = zero
            for view in range(len(projections)):
                offset, projection = view * field_count * count + start, projections[view]
                d_b, d_c, d_opacity2d = _load_vec3(grads, offset + 3 * count, count, remaining)
                if is_raw and not mask_greater(absolute(d_opacity2d), 0):  # All 16 are invisible in this view.
                    continue
                linear = _broadcast_row(projection, 0), _broadcast_row(projection, 1), _broadcast_row(projection, 2)
                (x, y, depth, inverse_z), clamped_x, clamped_y, jacobian_x, jacobian_y = _project_mean(
                    projection, mean, size
                )
                valid = select_greater(depth, NEAR_PLANE, mask_first(remaining), 0)
                d_x, d_y, d_a = _multiply_vec3(_load_vec3(grads, offset, count, remaining), (valid, valid, valid))
                d_b, d_c, d_opacity2d = d_b * valid, d_c * valid, d_opacity2d * valid
                d_depth = load_partial(grads, offset + (field_count - 1) * count, remaining)
                if is_raw:
                    d_colour = _add_vec3(d_colour, _load_vec3(grads, offset + 6 * count, count, remaining))
                    d_depth *= 0 - inverse_z * inverse_z
                    d_ndc_x, d_ndc_y = d_x * (size[0] / 2), d_y * (size[1] / 2)
                    norm = sqrt(d_ndc_x * d_ndc_x + d_ndc_y * d_ndc_y)
                    grad2d, visible_count = grad2d + norm, visible_count + select_greater(norm, 0, 1, 0)

                local_x, local_y = _apply_transposed(rotation, jacobian_x), _apply_transposed(rotation, jacobian_y)
                scaled_x = _multiply_vec3(local_x, scale)
                scaled_y = _multiply_vec3(local_y, scale)
                inverse_z2 = inverse_z * inverse_z
                a, b, c = _compute_conic(scaled_x, scaled_y, inverse_z2)

                d_xx = 0 - inverse_z2 * (a * a * d_a + a * b * d_b + b * b * d_c)
                d_yy = 0 - inverse_z2 * (b * b * d_a + b * c * d_b + c * c * d_c)
                d_xy = 0 - inverse_z2 * CROSS_TERM_SCALE * (2 * b * (a * d_a + c * d_c) + (a * c + b * b) * d_b)
                d_scaled_x = _combine_linear(2 * d_xx, scaled_x, d_xy, scaled_y)
                d_scaled_y = _combine_linear(2 * d_yy, scaled_y, d_xy, scaled_x)
                d_scale = _add_vec3(
                    d_scale, _add_vec3(_multiply_vec3(d_scaled_x, local_x), _multiply_vec3(d_scaled_y, local_y))
                )
                d_opacity += d_opacity2d

                d_local_x, d_local_y = _multiply_vec3(d_scaled_x, scale), _multiply_vec3(d_scaled_y, scale)
                d_row_0 = _add_vec3(d_row_0, _combine_linear(jacobian_x[0], d_local_x, jacobian_y[0], d_local_y))
                d_row_1 = _add_vec3(d_row_1, _combine_linear(jacobian_x[1], d_local_x, jacobian_y[1], d_local_y))
                d_row_2 = _add_vec3(d_row_2, _combine_linear(jacobian_x[2], d_local_x, jacobian_y[2], d_local_y))

                d_jacobian_x, d_jacobian_y = _apply_matrix(rotation, d_local_x), _apply_matrix(rotation, d_local_y)
                d_hx = (d_x - select_greater(absolute(clamped_x - x), 0, 0, _dot(d_jacobian_x, linear[2]))) * inverse_z
                d_hy = (d_y - select_greater(absolute(clamped_y - y), 0, 0, _dot(d_jacobian_y, linear[2]))) * inverse_z
                d_hz = d_depth * valid - d_hx * x - d_hy * y
                d_hz -= (_dot(d_scaled_x, scaled_x) + _dot(d_scaled_y, scaled_y)) * inverse_z
                d_mean = _add_vec3(d_mean, _apply_transposed(linear, (d_hx, d_hy, d_hz)))
                d_row_z = _combine_linear(clamped_x, d_jacobian_x, clamped_y, d_jacobian_y)
                _accumulate_row(sums, 3 * view, _combine_linear(d_hx, mean, one, d_jacobian_x), d_hx)
                _accumulate_row(sums, 3 * view + 1, _combine_linear(d_hy, mean, one, d_jacobian_y), d_hy)
                _accumulate_row(sums, 3 * view + 2, _combine_linear(d_hz, mean, 0 - one, d_row_z), d_hz)

            (r00, r01, r02), (r10, r11, r12), (r20, r21, r22) = d_row_0, d_row_1, d_row_2
            d_qw = qx * (r21 - r12) + qy * (r02 - r20) + qz * (r10 - r01)
            d_qx = qw * (r21 - r12) + qy * (r01 + r10) + qz * (r02 + r20) - 2 * qx * (r11 + r22)
            d_qy = qw * (r02 - r20) + qx * (r01 + r10) + qz * (r12 + r21) - 2 * qy * (r00 + r22)
            d_qz = qw * (r10 - r01) + qx * (r02 + r20) + qy * (r12 + r21) - 2 * qz * (r00 + r11)
            radial = 0.5 * (qw * d_qw + qx * d_qx + qy * d_qy + qz * d_qz)
            w, x, y, z = d_qw - radial * qw, d_qx - radial * qx, d_qy - radial * qy, d_qz - radial * qz
            _store_vec3(d_rows, QUATERNIONS * count + start, count, remaining, (factor * w, factor * x, factor * y))
            store_partial(d_rows, (QUATERNIONS + 3) * count + start, remaining, factor * z)
            if is_raw:
                d_scale, d_opacity = _multiply_vec3(d_scale, scale), d_opacity * opacity * (1 - opacity / MAX_OPACITY)
                for channel in range(3):
                    d_sh = select_greater(
                        _load_colour(rows, channel, start, remaining), 0, d_colour[channel] * SH_C0, 0
                    )
                    store_partial(d_rows, (COLOUR + channel) * count + start, remaining, d_sh)
            _store_vec3(d_rows, MEANS * count + start, count, remaining, d_mean)
            _store_vec3(d_rows, LOG_SCALES * count + start, count, remaining, d_scale)
            store_partial(
                d_rows, LOGIT_OPACITY * count + start, remaining, select_greater(opacity, MAX_OPACITY, 0, d_opacity)
            )
            if len(statistics):
                store_partial(statistics, start, remaining, load_partial(statistics, start, remaining) + grad2d)
                store_partial(
                    statistics,
                    count + start,
                    remaining,
                    load_partial(statistics, count + start, remaining) + visible_count,
                )
