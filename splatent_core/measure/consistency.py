"""Cross-view consistency of rendered frames."""

import torch

from ..cameras import Cameras
from ..frames import Frame
from ..warping import compute_border_distance, reproject_view, sample_images

_DISPARITY_TOLERANCE = 0.03
"""The relative disparity difference below which two pixels show the same surface."""


def compute_reprojection_error(
    first: Frame, first_camera: Cameras, second: Frame, second_camera: Cameras
) -> float | None:
    """Return the mean absolute colour difference after warping `second` to `first` by the rendered depth.

    Only co-visible pixels outside holes count. Returns None if there are none. The cameras must be in the scene's local
    space, on the frames' device.
    """
    positions, expected_disparity = reproject_view(first_camera, first.disparity[None, None], second_camera)
    planes = torch.cat([second.image, second.disparity[None], second.holes[None]])
    colour, disparity, holes = sample_images(planes[None], positions).split([3, 1, 1], 1)
    is_covisible = (
        (compute_border_distance(positions) > 0)
        & ((disparity / expected_disparity - 1).abs() < _DISPARITY_TOLERANCE)
        & (holes + first.holes < 0.5)
    )
    return (
        float((colour - first.image).abs().mean(1, keepdim=True)[is_covisible].mean()) if is_covisible.any() else None
    )
