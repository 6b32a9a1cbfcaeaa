"""Depth-based reprojection of target pixels into source views.

Positions in a source are normalized device coordinates (NDC), from −1 to 1 as in `grid_sample`. Disparity is 1 / depth.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cameras import Cameras, create_pixel_centres
from .ops.tensors import get_constant

UNIT_SIZE = (1, 1)
"""A placeholder size for batching source cameras of mixed sizes. Reprojection to NDC does not depend on the size."""
MIN_DEPTH = 1e-6
"""A point counts as behind a source camera if its source depth divided by its target depth is below this."""


def compute_reprojection_matrices(targets: Cameras, sources: Cameras) -> Tensor:
    """Return (T, K, 3, 4) matrices from a target's (x, y, 1, disparity) to a source's homogeneous NDC.

    `sources` holds T × K cameras: the K sources of the first target, then those of the second, and so on.
    """
    pixels_to_ndc = get_constant(
        tuple(((2 / w, 0, -1), (0, 2 / h, -1), (0, 0, 1)) for w, h in sources.sizes), sources.K
    )
    linear, translation = (pixels_to_ndc @ sources.projections).view(len(targets), -1, 4).split([3, 1], -1)
    rays = torch.cat([targets.back_projections, targets.centres[..., None]], -1)
    return (linear @ rays + F.pad(translation, (3, 0))).view(len(targets), -1, 3, 4)


def reproject_view(target: Cameras, disparity: Tensor, sources: Cameras) -> tuple[Tensor, Tensor]:
    """Reproject one target's (1, 1, H, W) disparity into N sources. The result is that of `reproject_pixels`."""
    return reproject_pixels(compute_reprojection_matrices(target, sources)[0], disparity)


def reproject_pixels(matrices: Tensor, disparity: Tensor) -> tuple[Tensor, Tensor]:
    """Apply (..., 3, 4) reprojection matrices to the pixels of (..., 1, H, W) target disparity.

    Returns (..., 2, H, W) NDC positions and (..., 1, H, W) disparity in the source. Points behind a source get
    positions outside −1..1.
    """
    homographies, epipoles = matrices.split([3, 1], -1)
    pixels = create_pixel_centres((disparity.shape[-1], disparity.shape[-2]), matrices)
    at_infinity = (homographies @ pixels.flatten(1)).unflatten(-1, disparity.shape[-2:])
    xy, z = torch.addcmul(at_infinity, epipoles[..., None], disparity).split([2, 1], -3)
    inverse_z = z.clamp(min=MIN_DEPTH).reciprocal()
    return torch.addcmul(4.0 * (z < MIN_DEPTH), xy, inverse_z), disparity * inverse_z


def sample_images(images: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample (N, C, h, w) images at (N, 2, H, W) NDC positions, clamped to the border."""
    return F.grid_sample(images, positions.permute(0, 2, 3, 1), mode, "border", align_corners=False)


def compute_border_distance(positions: Tensor) -> Tensor:
    """Return the (..., 1, H, W) distance of NDC positions to the border: 1 at the centre, negative outside."""
    x, y = positions.detach().abs().split(1, -3)
    return 1 - torch.maximum(x, y)


def unproject_disparity(camera: Cameras, disparity: Tensor) -> Tensor:
    """Return the (N, 3, H, W) world points of (N, 1, H, W) disparity."""
    return camera.centres[..., None, None] + camera.compute_ray_directions() / disparity
