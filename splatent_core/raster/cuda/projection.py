"""Projection, spherical harmonics and densification statistics in Warp, which generates the backward passes."""

from typing import Any

import torch
import warp as wp
from torch import Tensor

from ...cameras import Cameras, Size
from ...gaussians import SH_C0, Gaussians
from ..reference.projection import CROSS_TERM_SCALE, DILATION, JACOBIAN_CLAMP_MARGIN, MAX_OPACITY, NEAR_PLANE, Splats
from ..reference.raw import COLOUR, LOG_SCALES, LOGIT_OPACITY, MEANS, QUATERNIONS
from .binning import bin_records
from .composite import composite_records
from .launch import ATOMIC_COPY_COUNT, apply_kernel, create_module, expand_for_atomics, launch_kernel
from .replay import BufferCapacity
from .sampling import Matrix34

kernel = create_module("projection")

Vector6: Any = wp.types.vector(6, float)
Vector16: Any = wp.types.vector(16, float)


@wp.func
def load_column(rows: wp.array2d[float], first_row: int, index: int) -> wp.vec3:
    return wp.vec3(rows[first_row, index], rows[first_row + 1, index], rows[first_row + 2, index])


@wp.func
def project_gaussian(mean: wp.vec3, scale: wp.vec3, quaternion: wp.quat, matrix: Matrix34, size: wp.vec2) -> Vector6:
    """EWA projection: the 2D mean (x, y), the conic (a, b, c), and the depth before clamping to NEAR_PLANE."""
    point = matrix @ wp.vec4(mean[0], mean[1], mean[2], 1.0)
    disparity = 1.0 / wp.max(point[2], NEAR_PLANE)
    x, y = point[0] * disparity, point[1] * disparity
    rotation = wp.quat_to_matrix(wp.normalize(quaternion))
    row_u = (
        matrix[0] - wp.clamp(x, -JACOBIAN_CLAMP_MARGIN * size[0], (1.0 + JACOBIAN_CLAMP_MARGIN) * size[0]) * matrix[2]
    )
    row_v = (
        matrix[1] - wp.clamp(y, -JACOBIAN_CLAMP_MARGIN * size[1], (1.0 + JACOBIAN_CLAMP_MARGIN) * size[1]) * matrix[2]
    )
    u = wp.cw_mul(wp.vec3(row_u[0], row_u[1], row_u[2]) @ rotation, scale) * disparity
    v = wp.cw_mul(wp.vec3(row_v[0], row_v[1], row_v[2]) @ rotation, scale) * disparity
    uu, uv, vv = wp.dot(u, u) + DILATION, wp.dot(u, v) * CROSS_TERM_SCALE, wp.dot(v, v) + DILATION
    inverse_determinant = 1.0 / (uu * vv - uv * uv)
    return Vector6(x, y, vv * inverse_determinant, -uv * inverse_determinant, uu * inverse_determinant, point[2])


@kernel(enable_backward=True)
def project_activated(
    means: wp.array2d[float],
    scales: wp.array2d[float],
    quaternions: wp.array2d[float],
    opacities: wp.array[float],
    matrices: wp.array2d[Matrix34],
    size: wp.vec2,
    gaussians2d: wp.array3d[float],
    depths: wp.array2d[float],
) -> None:
    view, index = wp.tid()
    mean, scale = load_column(means, 0, index), load_column(scales, 0, index)
    quaternion = wp.quat(load_column(quaternions, 1, index), quaternions[0, index])
    splat = project_gaussian(mean, scale, quaternion, matrices[view, index % ATOMIC_COPY_COUNT], size)
    for field in range(5):
        gaussians2d[view, field, index] = splat[field]
    gaussians2d[view, 5, index] = wp.where(splat[5] > NEAR_PLANE, wp.min(opacities[index], MAX_OPACITY), 0.0)
    depths[view, index] = wp.max(splat[5], NEAR_PLANE)


@kernel(enable_backward=True)
def project_raw(
    raw: wp.array2d[float],
    matrices: wp.array2d[Matrix34],
    size: wp.vec2,
    records: wp.array3d[float],
    depths: wp.array2d[float],
) -> None:
    """Project (14, N) unconstrained parameters to (V, N, 10) records: 2D mean, conic, opacity, RGB and disparity."""
    view, index = wp.tid()
    mean, log_scale = load_column(raw, MEANS, index), load_column(raw, LOG_SCALES, index)
    scale = wp.vec3(wp.exp(log_scale[0]), wp.exp(log_scale[1]), wp.exp(log_scale[2]))
    quaternion = wp.quat(load_column(raw, QUATERNIONS + 1, index), raw[QUATERNIONS, index])
    splat = project_gaussian(mean, scale, quaternion, matrices[view, index % ATOMIC_COPY_COUNT], size)
    for field in range(5):
        records[view, index, field] = splat[field]
    opacity = MAX_OPACITY / (1.0 + wp.exp(-wp.max(raw[LOGIT_OPACITY, index], -30.0)))
    records[view, index, 5] = wp.where(splat[5] > NEAR_PLANE, opacity, 0.0)
    for channel in range(3):
        records[view, index, 6 + channel] = wp.max(SH_C0 * raw[COLOUR + channel, index] + 0.5, 0.0)
    records[view, index, 9] = 1.0 / wp.max(splat[5], NEAR_PLANE)
    depths[view, index] = splat[5]


@kernel
def accumulate_statistics(grad_records: wp.array3d[float], size: wp.vec2, statistics: wp.array2d[float]) -> None:
    index = wp.tid()
    for view in range(grad_records.shape[0]):
        gradient = wp.vec2(grad_records[view, index, 0] * size[0], grad_records[view, index, 1] * size[1])
        statistics[0, index] = statistics[0, index] + 0.5 * wp.length(gradient)
        statistics[1, index] = statistics[1, index] + wp.where(gradient[0] != 0.0 or gradient[1] != 0.0, 1.0, 0.0)


@wp.func
def compute_sh_basis(direction: wp.vec3) -> Vector16:
    """The real spherical harmonics up to degree 3 for a unit `direction`, divided by SH_CONSTANT."""
    x, y, z = direction[0], direction[1], direction[2]
    xx, yy, zz = x * x, y * y, z * z
    return Vector16(
        1.0,
        -wp.sqrt(3.0) * y,
        wp.sqrt(3.0) * z,
        -wp.sqrt(3.0) * x,
        wp.sqrt(15.0) * x * y,
        -wp.sqrt(15.0) * y * z,
        wp.sqrt(5.0 / 4.0) * (3.0 * zz - 1.0),
        -wp.sqrt(15.0) * x * z,
        wp.sqrt(15.0 / 4.0) * (xx - yy),
        wp.sqrt(35.0 / 8.0) * y * (yy - 3.0 * xx),
        wp.sqrt(105.0) * x * y * z,
        wp.sqrt(21.0 / 8.0) * y * (1.0 - 5.0 * zz),
        wp.sqrt(7.0 / 4.0) * z * (5.0 * zz - 3.0),
        wp.sqrt(21.0 / 8.0) * x * (1.0 - 5.0 * zz),
        wp.sqrt(105.0 / 4.0) * z * (xx - yy),
        wp.sqrt(35.0 / 8.0) * x * (3.0 * yy - xx),
    )


@kernel(enable_backward=True)
def sum_sh_bands(
    coefficients: wp.array3d[float], means: wp.array2d[float], centres: wp.array2d[float], values: wp.array3d[float]
) -> None:
    """`coefficients` are (K, C, N), `means` (3, N), `centres` (3, V) and `values` (V, C, N)."""
    view, channel, index = wp.tid()
    offset, last_band = load_column(means, 0, index) - load_column(centres, 0, view), coefficients.shape[0] - 1
    basis, total = compute_sh_basis(offset / wp.sqrt(wp.length_sq(offset) + 1e-12)), float(0.0)
    for band in range(16):
        if band <= last_band:
            total += basis[band] * coefficients[band, channel, index]
    values[view, channel, index] = SH_C0 * total


@kernel
def add_to_sh_bands(
    bands: wp.array3d[float], means: wp.array2d[float], centres: wp.array2d[float], values: wp.array3d[float]
) -> None:
    """The adjoint of `sum_sh_bands` with respect to its coefficients, added to `bands` in place."""
    channel, index = wp.tid()
    for view in range(values.shape[0]):
        value = SH_C0 * values[view, channel, index]
        if value != 0.0:
            offset = load_column(means, 0, index) - load_column(centres, 0, view)
            basis = compute_sh_basis(offset / wp.sqrt(wp.length_sq(offset) + 1e-12))
            for band in range(16):
                if band < bands.shape[0]:
                    bands[band, channel, index] = bands[band, channel, index] + basis[band] * value


def project_gaussians(gaussians: Gaussians, cameras: Cameras) -> Splats:
    view_count, gaussian_count = len(cameras), len(gaussians)
    fields = gaussians.means.T, gaussians.scales.T, gaussians.quaternions.T, gaussians.opacities
    inputs = *fields, expand_for_atomics(cameras.projections), wp.vec2(*cameras.size)
    outputs = apply_kernel(
        project_activated,
        (view_count, gaussian_count),
        inputs,
        (view_count, 6, gaussian_count),
        (view_count, gaussian_count),
    )
    return Splats(outputs[0], outputs[1], cameras.size)


def render_raw(
    raw: Tensor, projections: Tensor, size: Size, statistics: Tensor | None, capacity: BufferCapacity | None
) -> Tensor:
    dim, extent = (len(projections), raw.shape[1]), wp.vec2(*size)
    records, depths = apply_kernel(project_raw, dim, (raw, expand_for_atomics(projections), extent), (*dim, 10), dim)
    if statistics is not None:
        records.register_hook(lambda grad: launch_kernel(accumulate_statistics, dim[1:], grad, extent, statistics))
    return composite_records(records, bin_records(records, depths, size, capacity), size)


def evaluate_sh(coefficients: Tensor, means: Tensor, centres: Tensor) -> Tensor:
    shape = torch.Size([len(centres), coefficients.shape[2], len(means)])
    return apply_kernel(sum_sh_bands, shape, (coefficients.permute(1, 2, 0), means.T, centres.T), shape)[0]


def accumulate_sh_adjoint(bands: Tensor, means: Tensor, centres: Tensor, values: Tensor) -> None:
    launch_kernel(add_to_sh_bands, bands.shape[1:], bands, means.T, centres.T, values)
