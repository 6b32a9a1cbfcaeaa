"""Flattening Gaussians onto the tangent planes of the rendered surface.

A Gaussian that is elongated along the input rays adds no training loss, but blurs views from other directions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..gaussians import Gaussians
from ..ops.images import apply_box_blur
from ..ops.memory import FIT_MEMORY_SETTINGS, run_with_oom_retry
from ..ops.rotations import convert_quaternions_to_matrices
from ..raster.reference.backend import Backend
from ..raster.reference.features import estimate_splat_bytes
from ..raster.reference.losses import ALPHA_EPSILON
from ..surfaces import compute_norms

_RENDER_PIXEL_COUNT, _VIEWS_PER_BATCH = 20_000, 32
_DEPTH_TOLERANCE = 0.03
"""A Gaussian is on the surface if its depth is within this fraction of the rendered depth."""
_NORMAL_SCALE_FACTOR = 0.15
"""Flattening multiplies a Gaussian's standard deviation along the normal by this factor."""


def _accumulate_normals(gaussians: Gaussians, cameras: Cameras, backend: Backend) -> Tensor:
    """(3, N): for each Gaussian, the sum of the rendered unit normals of the views in which it is on the surface."""
    cameras = cameras.scale_resolution(cameras.compute_downscale_factor(_RENDER_PIXEL_COUNT))
    points = F.pad(gaussians.means.T, (0, 0, 0, 1), value=1)

    def accumulate_batch(indices: list[int]) -> Tensor:
        batch = cameras[indices]
        width, height = batch.size
        _, disparity, alpha = backend.render_gaussians(gaussians, batch).split([3, 1, 1], 1)
        disparity = (disparity + ALPHA_EPSILON) / (alpha + ALPHA_EPSILON)
        x, y, depth = (batch.projections @ points).unbind(1)
        planes = apply_box_blur(backend.compute_plane_vectors(batch, disparity), 5)
        maps = torch.cat([planes / compute_norms(planes).clamp(min=1e-12), disparity], 1).flatten(2)
        x, y = (values / depth.clamp(min=1e-6) for values in (x, y))
        columns, rows = x.clamp(0, width - 1), y.clamp(0, height - 1)
        samples = maps.gather(2, (rows.long() * width + columns.long())[:, None].expand(-1, 4, -1))
        is_in_view = (x - columns).abs() + (y - rows).abs() < 1
        return (samples[:, :3] * (is_in_view & ((depth * samples[:, 3] - 1).abs() < _DEPTH_TOLERANCE))[:, None]).sum(0)

    batches = cameras.split_batches(
        backend.get_batch_size(_VIEWS_PER_BATCH, estimate_splat_bytes(len(gaussians), _RENDER_PIXEL_COUNT, 4))
    )
    return sum(
        (batch_sum for _, batch_sum in run_with_oom_retry(batches, accumulate_batch, FIT_MEMORY_SETTINGS)),
        torch.zeros_like(points[:3]),
    )


def flatten_gaussians(gaussians: Gaussians, cameras: Cameras, backend: Backend) -> tuple[Tensor, Tensor]:
    """Return (N, 3) scales and (N, 4) wxyz quaternions that flatten each Gaussian onto its tangent plane.

    Gaussians that are not on a rendered surface keep their scales and quaternions.
    """
    normals = _accumulate_normals(gaussians, cameras, backend)
    has_normal = normals.square().sum(0) > 0.25
    x, y, z = F.normalize(normals, dim=0) * torch.where(normals[2] < 0, -1, 1)

    # Two rotations are composed. The first maps the z axis to the normal. The second rotates about the normal, onto the
    # principal axes of the 2x2 covariance in the tangent plane.
    tangent_frame = convert_quaternions_to_matrices(torch.stack([1 + z, -y, x, 0 * z], 1))
    axes = convert_quaternions_to_matrices(gaussians.quaternions) * gaussians.scales.T
    u, v, w = (tangent_frame[:, :, None] * axes[:, None]).sum(0)
    uu, uv, vv = (u * u).sum(0), (u * v).sum(0), (v * v).sum(0)
    mean_variance = (uu + vv) / 2
    eigenvalue_offset = torch.hypot((uu - vv) / 2, uv)
    half_angle = torch.atan2(2 * uv, uu - vv) / 4
    variances = torch.stack(
        [
            mean_variance + eigenvalue_offset,
            mean_variance - eigenvalue_offset,
            _NORMAL_SCALE_FACTOR**2 * (w * w).sum(0),
        ],
        1,
    )
    cos, sin = half_angle.cos(), half_angle.sin()
    quaternions = F.normalize(torch.stack([(1 + z) * cos, x * sin - y * cos, x * cos + y * sin, (1 + z) * sin], 1))
    scales = torch.where(has_normal[:, None], variances.clamp(min=1e-12).sqrt(), gaussians.scales)
    return scales, torch.where(has_normal[:, None], quaternions, gaussians.quaternions)
