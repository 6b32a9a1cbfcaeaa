"""Converts cameras to and from the format of ComfyUI's 3D viewer (LOAD3D_CAMERA).

The viewer's x, y, z axes are x, −y, −z of the upright space, which has x right, y down and z forward.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..cameras import Cameras, Size, build_pose_matrices, compute_focal_length
from ..errors import SplatentError
from ..formats.captures.capture import compute_centred_poses

ViewerCamera = Mapping[str, Any]
_AXIS_SIGNS = torch.tensor([1.0, -1.0, -1.0], dtype=torch.float64)
_DEFAULT_FOV = 35
_MIN_TARGET_DISTANCE_RATIO = 0.005
"""Of a camera's distance from the origin, as the upright space may have any scale."""
_DEFAULT_UP = {"x": 0, "y": 1, "z": -1e-9}
"""Slightly off vertical, so that a camera which looks straight down has a defined orientation."""


def parse_viewer_cameras(
    viewer_cameras: Sequence[ViewerCamera], size: Size, model_transform: ViewerCamera | None = None
) -> Cameras:
    """Return the viewer's cameras in upright space, with resolution `size`.

    `model_transform` is the position, quaternion and scale that the viewer applied to the splat, as its Fit to Viewer
    does.
    """
    if not viewer_cameras or not all(viewer_cameras):
        raise SplatentError("The viewer gave no camera. Run once so that it shows the scene, frame a shot, run again.")
    try:
        cameras = Cameras.concatenate([_parse_camera(camera, size) for camera in viewer_cameras])
        cameras = _to_model_space(cameras, model_transform) if model_transform else cameras
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise SplatentError(f"The viewer's camera cannot be used: {error} is missing or wrong.") from error
    if not cameras.projections.isfinite().all() or cameras.rotations.det().min() < 0.5:
        raise SplatentError("The viewer's camera cannot be used: it has no finite position and direction.")
    names = tuple(f"{index:05d}" for index in range(len(cameras)))
    return Cameras(names, cameras.sizes, cameras.K, cameras.world_to_camera)


def to_viewer_camera(camera: Cameras) -> dict[str, Any]:
    """Convert one camera in upright space to the viewer's format.

    The viewer has no principal point, so the view axis passes through the image centre. The target is the point on that
    axis nearest the origin.
    """
    centre, (width, height) = camera.centres[0], camera.size
    rotation = (compute_centred_poses(camera)[0, :3, :3] * _AXIS_SIGNS).T
    target = centre + rotation[2] * (-centre @ rotation[2]).clamp(
        min=_MIN_TARGET_DISTANCE_RATIO * float(centre.norm()) + 1e-6
    )
    quaternion = Rotation.from_matrix((_AXIS_SIGNS[:, None] * rotation.T * _AXIS_SIGNS).numpy()).as_quat()
    return {
        "position": dict(zip("xyz", (centre * _AXIS_SIGNS).tolist(), strict=True)),
        "target": dict(zip("xyz", (target * _AXIS_SIGNS).tolist(), strict=True)),
        "quaternion": dict(zip("xyzw", quaternion.tolist(), strict=True)),
        "fov": math.degrees(2 * math.atan(min(width, height) / 2 / float(camera.K[0, 1, 1]))),
        "zoom": 1.0,
        "cameraType": "perspective",
    }


def _parse_camera(camera: ViewerCamera, size: Size) -> Cameras:
    if camera.get("cameraType", "perspective") != "perspective":
        raise SplatentError("The viewer's camera is orthographic. Switch it to perspective.")
    fov, zoom = float(camera.get("fov") or _DEFAULT_FOV), float(camera.get("zoom") or 1)
    if not (0 < fov < 180 and zoom > 0):
        raise ValueError("its fov or zoom")
    # Only the interactive viewer sends "aspect". Its fov is vertical; the Render Splat node's spans the shorter side.
    focal = zoom * compute_focal_length(size[1] if "aspect" in camera else min(size), math.radians(fov))
    K = _AXIS_SIGNS.new_tensor([[focal, 0, size[0] / 2], [0, focal, size[1] / 2], [0, 0, 1]])
    centre = _parse_vector(camera["position"], "xyz")[None] * _AXIS_SIGNS
    if camera.get("quaternion"):
        return Cameras.from_poses(_parse_rotation(camera).T[None], centre, K, size)
    up = _parse_vector(camera.get("up") or _DEFAULT_UP, "xyz") * _AXIS_SIGNS
    return Cameras.from_look_at(centre, _parse_vector(camera["target"], "xyz") * _AXIS_SIGNS, up, K, size)


def _to_model_space(cameras: Cameras, model_transform: ViewerCamera) -> Cameras:
    """Apply the inverse of `model_transform` to `cameras`. Its scale must be uniform."""
    scales, rotation = _parse_vector(model_transform["scale"], "xyz"), _parse_rotation(model_transform)
    if not scales.min() > 0.999 * scales.max() > 0:
        raise SplatentError("The splat has a non-uniform scale in the viewer. Reset its scale there.")
    centres = (cameras.centres - _parse_vector(model_transform["position"], "xyz") * _AXIS_SIGNS) @ rotation / scales[0]
    return replace(cameras, world_to_camera=build_pose_matrices(cameras.rotations @ rotation, centres))


def _parse_rotation(transform: ViewerCamera) -> Tensor:
    """Return the (3, 3) rotation matrix of `transform["quaternion"]`, in upright axes."""
    matrix = torch.from_numpy(Rotation.from_quat(_parse_vector(transform["quaternion"], "xyzw").numpy()).as_matrix())
    return _AXIS_SIGNS[:, None] * matrix * _AXIS_SIGNS


def get_initial_viewer_camera(camera: Cameras) -> dict[str, Any]:
    """Return a viewer camera at the position of `camera` (in upright space) that looks at the origin.

    It has only the fields of a pose, so that the viewer keeps its own lens.
    """
    centres, up = camera.centres[:1], _parse_vector(_DEFAULT_UP, "xyz") * _AXIS_SIGNS
    K = camera.K[0].clone()
    K[:2, 2] = K.new_tensor(camera.size) / 2
    pose = to_viewer_camera(Cameras.from_look_at(centres, torch.zeros_like(centres), up, K, camera.size))
    return {"position": pose["position"], "target": dict.fromkeys("xyz", 0.0), "quaternion": pose["quaternion"]}


def is_default_viewer_camera(camera: ViewerCamera) -> bool:
    """Whether `camera` is the interactive viewer's default at (10, 10, 10), which is unrelated to the scene."""
    position = camera.get("position") if isinstance(camera, dict) and "aspect" in camera else None
    return isinstance(position, dict) and all(
        isinstance(value, int | float) and abs(value - 10) < 1e-3 for value in position.values()
    )


def _parse_vector(values: Mapping[str, float], axes: str) -> Tensor:
    return _AXIS_SIGNS.new_tensor([float(values[axis]) for axis in axes])
