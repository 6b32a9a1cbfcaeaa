"""Detects cameras that are not in a scene's world space. Distances are in units of the scene's typical depth."""

import logging
import math
from pathlib import PurePosixPath

import torch

from ..cameras import Cameras, compute_pose_distances
from ..errors import SplatentError
from ..scene import Scene
from .scene_layout import estimate_scene_layout

_MAX_SAMPLE_COUNT = 200
_MIN_SHARED_COUNT = 3
_MAX_ALIGNMENT_ERROR = 0.03
_MAX_PIVOT_SHIFT, _MAX_TILT, _MAX_SCALE = 0.2, math.radians(10), 2
_MAX_PHOTO_DISTANCE, _MAX_PATH_DISTANCE = 0.45, 1.0
"""Pose distances to the nearest input. On six real captures, the nearest held-out photo is within 0.25."""
_MIN_VISIBLE_FRACTION = 0.01


def check_world_space(scene: Scene, cameras: Cameras) -> None:
    """Raise if `cameras` are provably in another world space, and warn if they are only far from all inputs.

    Cameras of an unrelated capture that happen to lie among the scene's own cannot be detected.
    """
    if not cameras.projections.isfinite().all():
        raise SplatentError("`cameras` has a pose or focal length that is not finite.")
    if not scene.has_photos:  # An imported splat has no input cameras to compare with.
        return
    if _is_transformed_copy(scene, cameras):
        raise SplatentError(
            "These cameras are of the scene's own photos, but in another world space: they were solved or exported "
            "separately. Use the cameras that the scene was fitted from."
        )
    local_cameras = scene.space.to_local_cameras(cameras[range(0, len(cameras), len(cameras) // _MAX_SAMPLE_COUNT + 1)])
    distance = float(compute_pose_distances(local_cameras, scene.space.to_local_cameras(scene.views.cameras)).min())
    # Cameras of a generated path have purely numeric names, and may look away from the scene on purpose.
    are_photos = not all(map(str.isdecimal, cameras.names))
    if distance <= (_MAX_PHOTO_DISTANCE if are_photos else _MAX_PATH_DISTANCE):
        return
    points = scene.gaussians.means[:: len(scene.gaussians) // 5_000 + 1].double()
    visible_fractions = torch.stack([camera.project_points(points)[1].float().mean() for camera in local_cameras])
    if are_photos and visible_fractions.median() < _MIN_VISIBLE_FRACTION:
        raise SplatentError(
            "These cameras do not look at the scene, so they are in another world space. Use cameras that were "
            "solved together with the scene's photos."
        )
    logging.getLogger("splatent").warning(
        "Splatent: every camera is far from the scene's photos. Cameras of another capture or scene do not fit it."
    )


def _is_transformed_copy(scene: Scene, cameras: Cameras) -> bool:
    """Whether cameras that share names with inputs match them only after a similarity transform that moves the scene.

    A turntable's test orbit also reuses names, but its transform keeps the pivot and the up axis.
    """
    input_indices = {PurePosixPath(name).name: index for index, name in enumerate(scene.views.cameras.names)}
    matches = {
        input_indices[base_name]: index
        for index, name in enumerate(cameras.names)
        if (base_name := PurePosixPath(name).name) in input_indices
    }
    if len(matches) < _MIN_SHARED_COUNT:
        return False
    expected = scene.space.to_local_cameras(scene.views.cameras[list(matches)])
    actual = scene.space.to_local_cameras(cameras[list(matches.values())])
    rotations = expected.rotations.mT @ actual.rotations
    rotation = rotations.mean(0)
    expected_mean, actual_mean = expected.centres.mean(0), actual.centres.mean(0)
    expected_offsets, actual_offsets = expected.centres - expected_mean, (actual.centres - actual_mean) @ rotation.T
    scale = expected_offsets.norm() / actual_offsets.norm()
    errors = torch.stack(
        [(rotations - rotation).norm(dim=(1, 2)), (scale * actual_offsets - expected_offsets).norm(dim=1)]
    )
    if not errors.amax(0).median() < _MAX_ALIGNMENT_ERROR:
        return False
    layout = estimate_scene_layout(scene)
    pivot = scene.space.to_local_points(layout.pivot)
    pivot_shift = (scale * rotation @ (pivot - actual_mean) + expected_mean - pivot).norm()
    is_tilted = layout.up @ rotation @ layout.up < math.cos(_MAX_TILT)
    return bool(is_tilted or pivot_shift > _MAX_PIVOT_SHIFT or max(scale, 1 / scale) > _MAX_SCALE)
