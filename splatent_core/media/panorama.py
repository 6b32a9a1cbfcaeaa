"""Equirectangular 360° images: their detection, and the pinhole views that they are cut into."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..cameras import create_pixel_centres
from ..ops.images import to_float, to_uint8
from ..warping import sample_images
from .limits import SIDE_MULTIPLE

RIG_VIEW_COUNT = 6
"""Square views with a field of view of 90°, evenly spaced around the horizon. The first faces the image centre."""
RIG_WIDTH_RATIO = 4
"""The panorama's width divided by a view's side."""
_FEATURE_ROWS = 0.12, 0.78
"""The fractions of the height between which features are detected. The poles are stretched, and the lower one shows
the operator or the tripod."""
_ASPECT_TOLERANCE = 0.02
_MAX_ERROR_RATIO, _MIN_CONTRAST = 0.3, 4
_SEAM_PADDING = 2


def has_panorama_shape(height: int, width: int) -> bool:
    return abs(width / height - 2) <= _ASPECT_TOLERANCE


def are_panoramas(grey_images: Iterable[NDArray[np.uint8]]) -> bool:
    """Whether a third or more of the (H, W) images look equirectangular. Editors may remove the projection tag."""
    results = []
    for grey in grey_images:
        if not has_panorama_shape(*grey.shape):
            return False
        results.append(_is_equirectangular(grey))
    return 0 < len(results) <= 3 * sum(results)


def create_feature_mask(height: int, width: int) -> NDArray[np.bool_]:
    mask = np.zeros((height, width), bool)
    mask[round(_FEATURE_ROWS[0] * height) : round(_FEATURE_ROWS[1] * height)] = True
    return mask


def compute_rig_rotations() -> Tensor:
    """Return (`RIG_VIEW_COUNT`, 3, 3) float64 rotations from each view's camera space to the panorama's."""
    yaws = np.linspace(0, 2 * math.pi, RIG_VIEW_COUNT, endpoint=False)
    return torch.from_numpy(Rotation.from_euler("y", yaws[:, None]).as_matrix())


def cut_panorama(pixels: Tensor, view_indices: Iterable[int]) -> list[Tensor]:
    """Resample (H, W, C) uint8 pixels to the rig's views at `view_indices`, each (S, S, C) with focal length S / 2."""
    width = pixels.shape[1]
    side = max(width // RIG_WIDTH_RATIO // SIDE_MULTIPLE, 1) * SIDE_MULTIPLE
    padded = to_float(torch.cat([pixels[:, -_SEAM_PADDING:], pixels, pixels[:, :_SEAM_PADDING]], 1))[None]
    rays = create_pixel_centres((side, side), padded)
    rays[:2] = rays[:2] * 2 / side - 1
    views = []
    for rotation in compute_rig_rotations()[list(view_indices)].float():
        x, y, z = torch.einsum("ij,jhw->ihw", rotation, rays)
        columns = torch.atan2(x, z) / math.pi * width / padded.shape[3]
        positions = torch.stack([columns, torch.atan2(y, torch.hypot(x, z)) * 2 / math.pi])
        views.append(to_uint8(sample_images(padded, positions[None], "bicubic")[0]))
    return views


def _is_equirectangular(grey: NDArray[np.uint8]) -> bool:
    """Whether the image wraps around horizontally, and has a nearly uniform top row (the pole)."""
    height, width = grey.shape
    levels, offset = grey.astype(np.float32), width // 16
    contrast = np.abs(levels[:, offset] - levels[:, 0]).mean()
    seam_error = np.abs(levels[:, -1] - levels[:, 0]).mean() - np.abs(levels[:, 1] - levels[:, 0]).mean()
    is_pole = levels[0].std() < _MAX_ERROR_RATIO * levels[height // 2].std()
    return bool(contrast > _MIN_CONTRAST and seam_error < _MAX_ERROR_RATIO * contrast and is_pole)
