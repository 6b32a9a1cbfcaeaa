"""The upright space, used for 3D viewers and exports: x right, y down, z forward, with the subject at the origin.

Its unit is the metre if the scene has a `subject_length`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, build_pose_matrices
from ..errors import SplatentError
from ..formats.splats.rotation import rotate_gaussians
from ..gaussians import Gaussians
from ..raster.reference.projection import DILATION
from ..scene import Scene
from ..splat import Splatter
from .scene_layout import SceneLayout, estimate_scene_layout

VIEWER_DISTANCE = 17.0
"""The distance from the origin to the most central input camera. It matches ComfyUI's default viewer camera."""
EXPORT_SPACES = ("upright", "source")
"""`source` is the capture's own world space, in which a splat lines up with the capture's cameras."""
_MAX_SOURCE_OFFSET = 10_000
"""In typical depths. There, float32's step is about a pixel of a 1,000 px photo."""
_BOX_ANGLE_COUNT = 180
_MAX_GROUND_TILT = math.radians(15)


@dataclass(frozen=True, eq=False)
class UprightSpace:
    """The similarity transform from world space to upright space: `scale * axes @ (point - origin)`."""

    axes: Tensor
    """(3, 3). The rows are the x, y and z axes, in world space."""
    origin: Tensor
    """(3,), in world space."""
    scale: float

    @classmethod
    def from_scene(cls, scene: Scene) -> UprightSpace:
        upright = cls.from_scene_layout(scene)
        if scene.subject is None or not scene.subject_length:
            return upright
        return replace(upright, scale=scene.subject_length / measure_subject_length(scene))

    @classmethod
    def from_scene_layout(cls, scene: Scene) -> UprightSpace:
        """Return the upright space at the scale of `VIEWER_DISTANCE`, whatever the scene's `subject_length`."""
        if not scene.has_photos:  # An imported splat keeps its own coordinates.
            return cls(torch.eye(3).double(), torch.zeros(3).double(), 1.0)
        layout = estimate_scene_layout(scene)
        (right, down, _), up = layout.central_camera.rotations[0], choose_up_axis(layout)
        x_axis = max((right, down), key=lambda axis: -abs(float(axis @ up)) + 0.3 * (axis is right))
        x_axis = F.normalize(x_axis - (x_axis @ up) * up, dim=0)
        axes = torch.stack([x_axis, -up, torch.linalg.cross(x_axis, -up)])
        distance = float((layout.central_camera.centres[0] - layout.pivot).norm())
        return cls(axes, layout.pivot, VIEWER_DISTANCE / distance)

    def transform_points(self, world_points: Tensor) -> Tensor:
        return self.scale * (world_points - self.origin) @ self.axes.T

    def transform_cameras(self, world_cameras: Cameras) -> Cameras:
        poses = build_pose_matrices(world_cameras.rotations @ self.axes.T, self.transform_points(world_cameras.centres))
        return replace(world_cameras, world_to_camera=poses)

    def to_world_cameras(self, cameras: Cameras) -> Cameras:
        centres = cameras.centres @ self.axes / self.scale + self.origin
        return replace(cameras, world_to_camera=build_pose_matrices(cameras.rotations @ self.axes, centres))


def choose_up_axis(layout: SceneLayout) -> Tensor:
    """Return the normal of a nearly level `Scene.ground`, or else the cameras' up axis, which is a few degrees off."""
    if layout.scene.ground is None:
        return layout.up
    normal = F.normalize(layout.scene.ground.normal.double(), dim=0)
    return normal if normal @ layout.up > math.cos(_MAX_GROUND_TILT) else layout.up


def measure_subject_length(scene: Scene) -> float:
    """Return the longest side, in world units, of the smallest upright box that contains `scene.subject`."""
    points = torch.zeros(0, 3) if scene.subject is None else scene.subject
    if len(points) < 2 or not points.std(0).any():
        raise SplatentError("The subject has no extent, so its `length` cannot set a scale. Select a larger subject.")
    up = choose_up_axis(estimate_scene_layout(scene))
    ground_axes = torch.linalg.svd(up[None]).Vh[1:]
    angles = torch.arange(2 * _BOX_ANGLE_COUNT).double() * (math.pi / 2 / _BOX_ANGLE_COUNT)
    directions = torch.cat([up[None], torch.stack([angles.cos(), angles.sin()], 1) @ ground_axes])
    lower, upper = (directions @ points.double().T).aminmax(dim=1)
    height, widths = (upper - lower)[0], (upper - lower)[1:].view(2, _BOX_ANGLE_COUNT)
    # The perimeter, unlike the area, also determines the box of a curved or triangular subject, such as a banana.
    return float(max(height, widths[:, widths.sum(0).argmin()].max())) * scene.space.unit


def to_upright_cameras(splatter: Splatter, world_cameras: Cameras) -> Cameras:
    """Return the cameras in upright space, with the pose corrections that their frames are rendered with."""
    scene = splatter.scene
    local_cameras = scene.space.to_local_cameras(world_cameras)
    corrected = splatter.interpolate_corrections(world_cameras).apply_to_poses(local_cameras)
    poses = build_pose_matrices(corrected.rotations, scene.space.to_world_points(corrected.centres))
    return UprightSpace.from_scene(scene).transform_cameras(replace(world_cameras, world_to_camera=poses))


def to_upright_gaussians(scene: Scene) -> Gaussians:
    """Return the scene's own Gaussians in upright space."""
    return to_export_space(scene, dilate_gaussians(scene))


def to_export_space(scene: Scene, gaussians: Gaussians, space_name: str = "upright") -> Gaussians:
    """Transform `gaussians` from the scene's local space to one of `EXPORT_SPACES`. The result is on the CPU."""
    check_export_space(scene, space_name)
    gaussians, local_space = gaussians.to(torch.device("cpu")), scene.space
    means, scale = local_space.to_world_points(gaussians.means), local_space.unit
    if space_name == "upright":
        upright = UprightSpace.from_scene(scene)
        means, scale = upright.transform_points(means), scale * upright.scale
        gaussians = rotate_gaussians(gaussians, upright.axes) if scene.has_photos else gaussians
    return replace(gaussians, means=means.float(), scales=gaussians.scales * scale)


def check_export_space(scene: Scene, space_name: str) -> None:
    """Raise if the name is unknown, or if float32 positions cannot resolve the scene in that space."""
    if space_name not in EXPORT_SPACES:
        raise SplatentError(f"Unknown space {space_name!r}. Expected one of: {', '.join(EXPORT_SPACES)}.")
    offset = float(scene.space.origin.abs().max())
    if space_name == "source" and offset > _MAX_SOURCE_OFFSET * scene.space.unit:
        raise SplatentError(
            f"The capture is {offset:,.0f} units from its origin but its typical depth is {scene.space.unit:.3g}, "
            "as with map coordinates. A splat file's 32-bit positions would blur it. Export in the `upright` space."
        )


def dilate_gaussians(scene: Scene) -> Gaussians:
    """Return the scene's Gaussians in local space, with the rasteriser's dilation added to their scales.

    The rasteriser dilates each Gaussian in screen space at the fit's low resolution. Other renderers work at a higher
    resolution, and would show gaps. An imported splat without photos is returned unchanged.
    """
    gaussians = scene.gaussians
    if not scene.has_photos:
        return gaussians
    fit_cameras = scene.space.to_local_cameras(scene.views.cameras).scale_resolution(scene.render_scale)
    fit_cameras = fit_cameras.to_device(gaussians.means.device)
    distances = torch.cat([torch.cdist(chunk, fit_cameras.centres).amin(1) for chunk in gaussians.means.split(20_000)])
    pixel_sizes = distances[:, None] / fit_cameras.K[:, 0, 0].median()
    return replace(gaussians, scales=(gaussians.scales.square() + DILATION * pixel_sizes.square()).sqrt())
