"""Projection of 3D Gaussians to the 2D splats that every compositor takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ...cameras import Size
from ...gaussians import Gaussians
from ...ops.rotations import convert_quaternions_to_matrices
from ...ops.tensors import get_constant

MIN_ALPHA = 1 / 255
MAX_OPACITY = 0.99
NEAR_PLANE = 0.02
"""In normalised scene units, where the typical depth is 1."""
DILATION = 0.3
"""px² added to the 2D covariance's diagonal, so that no splat falls between pixel centres (gsplat's eps2d)."""
JACOBIAN_CLAMP_MARGIN = 0.15
"""The Jacobian diverges far off screen, so its position is clamped to this fraction of the size beyond the border."""
CROSS_TERM_SCALE = 1 - 1e-5
"""Scales the 2D covariance's cross term, because rounding can make an elongated splat's determinant non-positive."""


@dataclass(frozen=True, eq=False)
class Splats:
    """N Gaussians projected into V cameras of one image size."""

    gaussians2d: Tensor
    """(V, 6, N): gsplat's means2d (x, y), conics (a, b, c) and opacities, in one tensor.

    Alpha is opacity · exp(−(a·dx² + c·dy²) / 2 − b·dx·dy).
    """
    depths: Tensor
    """(V, N), positive. Splats behind the near plane have opacity 0."""
    size: Size

    def compute_radii(self) -> Tensor:
        """(V, 2, N) half-extents in pixels, in x and y, of the area where alpha exceeds MIN_ALPHA. 0 if off screen."""
        gaussians2d = self.gaussians2d.detach()
        _, _, a, b, c, opacity = gaussians2d.unbind(1)
        radius_scale = 2 * (opacity / MIN_ALPHA).clamp(min=1).log() / (a * c - b * b).clamp(min=1e-20)
        radii = torch.stack([radius_scale * c, radius_scale * a], 1).sqrt()
        half_size = get_constant(self.size, gaussians2d)[:, None] / 2
        return radii * ((gaussians2d[:, :2] - half_size).abs() < half_size + radii).all(1, keepdim=True)

    def compute_bounding_boxes(self, cell_size: int = 1) -> tuple[Tensor, Tensor]:
        """The start and size, each (V, 2, N) in x and y, of the boxes around the pixel centres that splats cover.

        The unit is a square cell of `cell_size` pixels.
        """
        centres, radii = self.gaussians2d.detach()[:, :2], self.compute_radii()
        limit = get_constant(self.size, centres)[:, None]
        start = ((centres - radii - 0.5).ceil().clamp(min=0).minimum(limit) / cell_size).long()
        end = ((centres + radii + 0.5).floor().clamp(min=0).minimum(limit) / cell_size).ceil().long()
        return start, torch.where(radii > 0, end - start, 0).clamp(min=0)


class Compositor(Protocol):
    def __call__(self, splats: Splats, features: Tensor) -> Tensor:
        """Alpha-composite (V, C, N) features front to back over zeros, giving (V, C + 1, H, W) with alpha last.

        Differentiable in `splats.gaussians2d` and `features`. Alphas under MIN_ALPHA count as 0.
        """


def composite_channel_groups(
    composite_group: Callable[[Tensor], Tensor], features: Tensor, group_size: int = 32
) -> Tensor:
    """Composite (V, C, N) features `group_size` channels at a time, and concatenate the results with alpha last.

    This serves kernels that keep a pixel's channels in registers.
    """
    layers = [
        composite_group(group)
        for group in (features.split(group_size, 1) if features.shape[1] > group_size else [features])
    ]
    return torch.cat([*(layer[:, :-1] for layer in layers[:-1]), layers[-1]], 1) if len(layers) > 1 else layers[0]


def project_gaussians(gaussians: Gaussians, projections: Tensor, size: Size) -> Splats:
    """EWA projection (Zwicker et al. 2001) by (V, 3, 4) world-to-pixel matrices, for a (width, height) `size`.

    Gaussians lie along the last axis, so every operation is vectorised over contiguous rows.
    """
    (width, height), view_count, gaussian_count = size, len(projections), len(gaussians)
    linear = projections[..., :3].reshape(-1, 3)
    x, y, z = ((linear @ gaussians.means.T).view(view_count, 3, gaussian_count) + projections[..., 3:]).unbind(1)
    opacities = gaussians.opacities.clamp(max=MAX_OPACITY) * (z > NEAR_PLANE)
    z = z.clamp(min=NEAR_PLANE)
    inverse_z = z.reciprocal()
    x, y = x * inverse_z, y * inverse_z

    axes = convert_quaternions_to_matrices(gaussians.quaternions) * gaussians.scales.T.contiguous()
    axes_x, axes_y, axes_z = (linear @ axes.flatten(1)).view(view_count, 3, 3, gaussian_count).unbind(1)
    projected_x = (
        axes_x - x.clamp(-JACOBIAN_CLAMP_MARGIN * width, (1 + JACOBIAN_CLAMP_MARGIN) * width)[:, None] * axes_z
    )
    projected_y = (
        axes_y - y.clamp(-JACOBIAN_CLAMP_MARGIN * height, (1 + JACOBIAN_CLAMP_MARGIN) * height)[:, None] * axes_z
    )
    inverse_z_squared = inverse_z * inverse_z
    xx = (projected_x * projected_x).sum(1) * inverse_z_squared + DILATION
    xy = (projected_x * projected_y).sum(1) * (inverse_z_squared * CROSS_TERM_SCALE)
    yy = (projected_y * projected_y).sum(1) * inverse_z_squared + DILATION
    inverse_determinant = (xx * yy - xy * xy).reciprocal()
    conic = [yy * inverse_determinant, -xy * inverse_determinant, xx * inverse_determinant]
    return Splats(torch.stack([x, y, *conic, opacities], 1), z, (width, height))
