"""Splines through keyframe cameras, which circle the scene's pivot instead of crossing it."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation, RotationSpline

from ..cameras import Cameras, compute_pose_distances
from ..ops.rotations import convert_rotvecs_to_matrices
from .scene_layout import SceneLayout, find_facing_cameras


def compute_azimuths(layout: SceneLayout, keyframes: Cameras) -> np.ndarray:
    """Return (N,) unwrapped azimuths about the pivot, in radians, relative to the first keyframe.

    The azimuth changes only between consecutive keyframes that both face the pivot.
    """
    offsets, is_facing = layout.pivot - keyframes.centres, find_facing_cameras(keyframes, layout.pivot)
    horizontal_offsets = offsets - (offsets @ layout.up)[:, None] * layout.up
    increments = torch.atan2(
        torch.linalg.cross(horizontal_offsets[:-1], horizontal_offsets[1:]) @ layout.up,
        (horizontal_offsets[:-1] * horizontal_offsets[1:]).sum(1),
    )
    return F.pad(increments * (is_facing[:-1] & is_facing[1:]), (1, 0)).cumsum(0).numpy()


def _rotate_about_pivot(layout: SceneLayout, cameras: Cameras, angles: np.ndarray) -> Cameras:
    """Rotate each camera about the up axis through the pivot, by its angle in radians."""
    matrices = convert_rotvecs_to_matrices(torch.from_numpy(angles)[:, None] * layout.up)
    centres = layout.pivot + (matrices @ (cameras.centres - layout.pivot)[..., None])[..., 0]
    return cameras.replace_poses(cameras.rotations @ matrices.mT, centres)


def interpolate_spline(layout: SceneLayout, keyframes: Cameras, times: np.ndarray, azimuths: np.ndarray) -> Cameras:
    """Evaluate a spline through `keyframes` at `times` in 0..1. Knots are spaced by pose distance.

    `azimuths` are factored out and interpolated separately, so the path circles the pivot instead of crossing it.
    """
    keyframes, azimuths = (keyframes[[0, 0]], np.zeros(2)) if len(keyframes) == 1 else (keyframes, azimuths)
    local_cameras = layout.scene.space.to_local_cameras(keyframes)
    segment_lengths = compute_pose_distances(local_cameras, local_cameras).diagonal(1).numpy() + 1e-4
    knots = np.concatenate([[0], segment_lengths.cumsum()])
    from scipy.interpolate import CubicSpline, PchipInterpolator  # Slow to import; fitting does not need it.

    keyframes = _rotate_about_pivot(layout, keyframes, -azimuths)
    centres = CubicSpline(knots, keyframes.centres.numpy(), bc_type="natural")(times * knots[-1])
    rotations = RotationSpline(knots, Rotation.from_matrix(keyframes.rotations.numpy()))(times * knots[-1]).as_matrix()
    intrinsics = PchipInterpolator(knots, keyframes.K.numpy())(times * knots[-1])
    path = Cameras.from_poses(torch.from_numpy(rotations), torch.from_numpy(centres), keyframes.K[0], keyframes.size)
    angles = CubicSpline(knots, azimuths, bc_type="natural")(times * knots[-1])
    return _rotate_about_pivot(layout, replace(path, K=torch.from_numpy(intrinsics)), angles)
