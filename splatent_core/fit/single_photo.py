"""Creating a scene from one photo and its disparity map, without optimization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import LocalSpace
from ..corrections import Corrections
from ..gaussians import Gaussians, convert_rgb_to_sh
from ..ops.rotations import convert_matrices_to_quaternions
from ..scene import Scene
from ..surfaces import compute_norms, compute_one_sided_differences, compute_tangent_planes, snap_to_edges
from ..views import Views
from ..warping import unproject_disparity

_MAX_GAUSSIAN_COUNT = 400_000
_PIXEL_RADIUS, _OPACITY = 0.4, 0.98
"""The radius is a standard deviation in pixels. It covers a surface without gaps and barely crosses depth edges."""
_MAX_ASPECT_RATIO = 6
"""The limit on a disc's length over its width, which applies to surfaces seen at a grazing angle."""


def create_scene_from_photo(views: Views, disparity: Tensor) -> Scene:
    """Create a scene from one view and its (1, 1, h, w) disparity.

    Each pixel becomes one disc-shaped Gaussian, so surfaces separate cleanly at depth edges.
    """
    scale, cpu = views.cameras.compute_downscale_factor(_MAX_GAUSSIAN_COUNT), disparity.device
    centre_crop = disparity[
        ..., disparity.shape[2] // 3 : -disparity.shape[2] // 3, disparity.shape[3] // 3 : -disparity.shape[3] // 3
    ]
    space = LocalSpace(views.cameras.centres[0], 1 / float(centre_crop.median()))
    camera = space.to_local_cameras(views.cameras).scale_resolution(scale).to_device(cpu)
    image = views.get_image(0, cpu, scale)[None]
    disparity = _snap_flying_pixels(F.interpolate(disparity * space.unit, camera.size[::-1], mode="bilinear"), image)
    rays, planes = camera.compute_ray_directions(), compute_tangent_planes(camera, disparity)
    normals, directions = (vectors / compute_norms(vectors) for vectors in (planes, rays))
    aspect_ratios = 1 / (normals * directions).sum(1).flatten().clamp(min=1 / _MAX_ASPECT_RATIO)
    normals, directions = (vectors[0].flatten(1).T for vectors in (normals, directions))
    tangents = F.normalize(torch.linalg.cross(normals, directions + 1e-3 * camera.rotations[0, 0]))
    axes = torch.stack([tangents, torch.linalg.cross(normals, tangents), normals], 2)
    widths = _PIXEL_RADIUS / camera.K[0, 0, 0] / disparity.flatten()
    gaussians = Gaussians(
        unproject_disparity(camera, disparity)[0].flatten(1).T.contiguous(),
        torch.stack([widths, widths * aspect_ratios, 0.3 * widths], 1),
        convert_matrices_to_quaternions(axes),
        torch.full_like(widths, _OPACITY),
        convert_rgb_to_sh(image[0].flatten(1).T),
    )
    return Scene(views, space, gaussians, scale, Corrections.create_identity(1))


def _snap_flying_pixels(disparity: Tensor, image: Tensor) -> Tensor:
    """Assign each pixel that lies between two surfaces to one of them. Depth networks blur disparity across edges."""
    is_flying = torch.zeros_like(disparity, dtype=torch.bool)
    for backward_slope, forward_slope in compute_one_sided_differences(disparity.log()):
        is_flying |= backward_slope.abs().minimum(forward_slope.abs()) > 0.015
    return torch.where(is_flying, snap_to_edges(disparity, image), disparity)
