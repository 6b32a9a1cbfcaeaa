"""Bounding boxes in a camera's view, and the turns that bring one box inside another.

A box is (N, 2, 2): for N cameras, the lower and upper bounds of the horizontal and the vertical angle from the optical
axis, in radians. Angles increase to the right and down.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras

MAX_EXTENT = 0.9
"""A subject's largest extent in a frame. 0 is the image centre, and 1 the border."""
MAX_ANGLE = 1.5
"""Angles are clamped to this before their tangent is taken."""
CLAMP_WIDTH = 0.1
"""The aim starts to follow a box when it is this close to its limit, as a fraction of half the field of view."""


def compute_frame_boxes(cameras: Cameras, extents: Tensor | float = MAX_EXTENT) -> Tensor:
    """Return the box of each frame, with its sides scaled about the image centre by (N, 2, 2) `extents`."""
    half_sizes = cameras.K.new_tensor(cameras.sizes)[:, None] / 2
    pixels = half_sizes * (1 + cameras.K.new_tensor([[-1], [1]]) * extents)
    return ((pixels - cameras.K[:, None, :2, 2]) / cameras.K.diagonal(dim1=1, dim2=2)[:, None, :2]).atan()


def merge_boxes(boxes: Tensor) -> Tensor:
    return torch.stack([boxes[:, 0].amin(0), boxes[:, 1].amax(0)])[None]


def fit_boxes(boxes: Tensor, limits: Tensor, relative_width: float = CLAMP_WIDTH) -> Tensor:
    """Return the smallest (N, 2) angles that, subtracted from `boxes`, put them within `limits`.

    A box that is too wide is centred. One that is too tall keeps its top, where a head or a lid is. The result has a
    continuous slope, and starts to rise `relative_width` times half the limits' size before a box reaches them.
    """
    max_angles, min_angles = (boxes - limits).unbind(1)
    widths = relative_width * limits.diff(dim=1)[:, 0] / 2
    excesses = compute_smooth_relu(min_angles - max_angles, widths) * boxes.new_tensor([0.5, 1])
    min_angles, max_angles = min_angles - excesses, max_angles + excesses * boxes.new_tensor([1, 0])
    return compute_smooth_relu(min_angles, widths) - compute_smooth_relu(-max_angles, widths)


def compute_smooth_relu(values: Tensor, widths: Tensor) -> Tensor:
    """max(`values`, 0), with a parabola in place of the corner, from -`widths` to `widths`."""
    return values.clamp(min=0) + (widths - values.abs()).clamp(min=0).square() / (4 * widths)


def shift_principal_points(cameras: Cameras, angles: Tensor, bounds: Tensor) -> Cameras:
    """Move the frames by (N, 2) `angles` within the boxes `bounds`. Unlike a turn, this is an exact crop."""
    min_shifts, max_shifts = (bounds.tan() - compute_frame_boxes(cameras, 1).tan()).unbind(1)
    shifts, K = angles.tan().clamp(min_shifts.clamp(max=0), max_shifts.clamp(min=0)), cameras.K.clone()
    K[:, :2, 2] -= shifts * K.diagonal(dim1=1, dim2=2)[:, :2]
    return replace(cameras, K=K)


def rotate_cameras(cameras: Cameras, angles: Tensor, up: Tensor) -> Cameras:
    """Pan and tilt each camera to the direction with the (N, 2) or (1, 2) `angles`. The horizon keeps its roll."""
    _, down, forward = cameras.rotations.unbind(1)
    tangents = angles.clamp(-MAX_ANGLE, MAX_ANGLE).tan()
    directions = (F.pad(tangents, (0, 1), value=1)[:, None] @ cameras.rotations)[:, 0]
    # A camera that looks straight up or down has no horizon, so it turns about its own axes.
    steepness = (((forward @ up).abs() - 0.8) / 0.15).clamp(0, 1)[:, None]
    ups = (torch.where(down @ up > 0, -1, 1)[:, None] * up).lerp(-down, steepness)
    old, new = (Cameras.from_look_at(0 * ups, axes, ups, cameras.K[0], (1, 1)) for axes in (forward, directions))
    return cameras.replace_poses(cameras.rotations @ old.rotations.mT @ new.rotations, cameras.centres)
