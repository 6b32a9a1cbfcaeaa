"""Puts an isolated subject on its background, with a soft contact shadow."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..cameras import Cameras
from ..frames import FrameBatch
from ..ops.images import resize_images
from ..ops.tensors import get_constant
from ..scene import Plane, Scene

_MAP_SIDE, _MAP_MARGIN, _MAX_PIXEL_COUNT = 192, 0.6, 100_000
_LAYERS = ((0.05, 0.025, 0.9), (0.2, 0.08, 0.6), (0.7, 0.2, 0.45))
"""The parts of the subject below a height cast a shadow with a blur radius and an opacity. The lengths, like
`_MAP_MARGIN`, are fractions of the width of its footprint. Their sum imitates ambient occlusion."""
_MIN_VIEW_COSINE = 0.1
"""The shadow fades out as a camera descends from this angle to the plane of the ground."""


class ContactShadow:
    """An opacity map on the ground plane. It is no part of the Gaussians, so exports do not have it."""

    def __init__(self, scene: Scene, ground: Plane, device: torch.device) -> None:
        gaussians = scene.gaussians
        points = gaussians.means[gaussians.opacities >= gaussians.opacities.median().clamp(max=0.3)] - ground.origin
        axes = torch.linalg.svd(ground.normal[None]).Vh[1:]
        coordinates, heights = points @ axes.T, points @ ground.normal
        low, high = coordinates.aminmax(dim=0)
        width = max(3.5 * float(torch.linalg.eigvalsh(coordinates.T.cov()).clamp(min=0).prod() ** 0.25), 1e-6)
        centre, side = (low + high) / 2, float((high - low).max()) + 2 * _MAP_MARGIN * width
        columns, rows = (_MAP_SIDE * ((coordinates - centre) / side + 0.5)).long().T
        transmittance = torch.ones(_MAP_SIDE, _MAP_SIDE)
        for max_height, radius, opacity in _LAYERS:
            is_low, footprint = heights < max_height * width, torch.zeros(_MAP_SIDE, _MAP_SIDE)
            footprint[rows[is_low], columns[is_low]] = 1
            footprint = ndimage.binary_fill_holes(ndimage.grey_closing(footprint.numpy(), 7)).astype("float32")
            transmittance *= 1 - opacity * torch.from_numpy(
                ndimage.gaussian_filter(footprint, radius * width * _MAP_SIDE / side)
            )
        self._opacities = (scene.shadow_opacity * (1 - transmittance))[None, None].to(device)
        self._origin = (ground.origin + centre @ axes).to(device)
        self._axes = torch.cat([axes * (2 / side), ground.normal[None]]).to(device)

    def render_shadows(self, cameras: Cameras) -> Tensor:
        """Return the (F, H, W) opacity of the shadow in local-space `cameras` of one size."""
        small_cameras = cameras.scale_resolution(cameras.compute_downscale_factor(_MAX_PIXEL_COUNT))
        rays = small_cameras.compute_ray_directions().movedim(1, -1) @ self._axes.T
        offsets = cameras.centres - self._origin
        centres = (offsets @ self._axes.T)[:, None, None]
        positions = centres[..., :2] - rays[..., :2] * centres[..., 2:] / rays[..., 2:].clamp(max=-1e-6)
        shadows = F.grid_sample(
            self._opacities.expand(len(cameras), -1, -1, -1), positions.clamp(-2, 2), align_corners=False
        )
        fade = (centres[..., 2:] / (_MIN_VIEW_COSINE * offsets.norm(dim=1)[:, None, None, None])).clamp(0, 1)
        return resize_images(shadows * fade, cameras.size)[:, 0]


def apply_backdrop(batch: FrameBatch, background: tuple[float, ...], shadow: Tensor | None) -> FrameBatch:
    """Replace the white behind frames that have alpha by `background`, darkened by the (F, H, W) `shadow`."""
    if batch.alpha is None or (shadow is None and background[:3] == (1, 1, 1)):
        return batch
    colour = get_constant(background[:3], batch.image)[:, None, None]
    backdrop = colour if shadow is None else colour * (1 - shadow[:, None])
    image = torch.addcmul(batch.image, 1 - batch.alpha[:, None], backdrop - 1).clamp_(0, 1)
    return replace(batch, image=image, shadow=shadow)
