"""Estimates a scene's up axis and the point that its input cameras look at."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, compute_pose_distances
from ..ops.rotations import convert_quaternions_to_matrices
from ..scene import Scene

_MIN_FACING_COSINE = 0.7
"""A camera faces a point if the cosine between its optical axis and the direction to the point exceeds this."""
_MIN_FACING_FRACTION, _MAX_PASSED_FRACTION = 0.5, 0.15
"""A capture is a walk-through if fewer of its cameras face the pivot, or if more have the pivot behind them."""
_MAX_WALKING_PITCH, _MAX_CIRCLE_GAP = math.radians(45), math.radians(90)
_SWEEP_FRACTION, _DEFAULT_SWEEP_ANGLE = 0.8, math.radians(30)
"""A sweep covers this fraction of the photos' arc. A single camera has no arc, and gets the default."""


@dataclass(frozen=True, eq=False)
class SceneLayout:
    """A scene's orientation and centre, estimated from its input cameras. All fields are in world space."""

    scene: Scene
    input_cameras: Cameras
    """The captured cameras that have the most common resolution."""
    central_camera: Cameras
    """The input camera with the smallest total pose distance to the others."""
    up: Tensor
    """(3,) unit vector."""
    pivot: Tensor
    """(3,) point that the input cameras look at."""
    is_walk_through: bool
    """Whether the input cameras look at no common point. If so, `pivot` may be anywhere, even inside a wall."""

    def create_look_at_cameras(self, centres: Tensor, target: Tensor) -> Cameras:
        """Return level cameras at (N, 3) `centres` that look at `target`, with the central camera's intrinsics."""
        up = self.up
        if (F.normalize(target - centres, dim=1) @ up).abs().max() > 0.99:  # `up` is parallel to the view axis.
            up = -self.central_camera.rotations[0, 1]
        return Cameras.from_look_at(centres, target, up, self.central_camera.K[0], self.central_camera.size)

    def compute_travel_direction(self, forward: Tensor) -> Tensor:
        """Return the (3,) unit direction in which a camera with the optical axis `forward` advances.

        In a walk-through it is horizontal, or a camera that is tilted slightly down would sink to the floor.
        """
        if self.is_walk_through and (forward @ self.up).abs() < math.sin(_MAX_WALKING_PITCH):
            return F.normalize(forward - (forward @ self.up) * self.up, dim=0)
        return forward

    @property
    def focus_point(self) -> Tensor:
        """(3,) point on the central camera's optical axis, as far from that camera as `pivot` is.

        In a walk-through, it is at the scene's typical depth.
        """
        centre = self.central_camera.centres[0]
        distance = self.scene.space.unit if self.is_walk_through else (self.pivot - centre).norm()
        return centre + self.central_camera.rotations[0, 2] * distance


@dataclass(frozen=True, eq=False)
class Arc:
    """The range of azimuths that some cameras cover, about a vertical axis."""

    axes: Tensor
    """(2, 3) horizontal unit vectors: to the middle of the arc, and to 90 degrees right of it, as cameras see it."""
    angle: float
    """The arc's length in radians. It is 2π if the cameras leave no gap of `_MAX_CIRCLE_GAP`."""

    @classmethod
    def from_offsets(cls, offsets: Tensor, up: Tensor) -> "Arc":
        """`offsets` are the (N, 3) camera centres relative to a point on the axis."""
        horizontal_offsets = offsets - (offsets @ up)[:, None] * up
        x_axis = F.normalize(horizontal_offsets[horizontal_offsets.norm(dim=1).argmax()], dim=0)
        y_axis = torch.linalg.cross(up, x_axis)
        azimuths = torch.atan2(horizontal_offsets @ y_axis, horizontal_offsets @ x_axis).sort().values
        gap, gap_index = azimuths.diff(append=azimuths[:1] + 2 * math.pi).max(0)
        middle = azimuths[gap_index] + gap / 2 + math.pi
        direction = middle.cos() * x_axis + middle.sin() * y_axis
        axes = torch.stack([direction, torch.linalg.cross(up, direction)])
        return cls(axes, 2 * math.pi - float(gap) * bool(gap >= _MAX_CIRCLE_GAP))

    @property
    def is_full_circle(self) -> bool:
        return self.angle == 2 * math.pi

    @property
    def sweep_angle(self) -> float:
        """The part of `angle` that a path covers. At the ends of an open arc, photos lie on one side only."""
        if self.is_full_circle:
            return self.angle
        return _SWEEP_FRACTION * self.angle if self.angle > 1e-6 else _DEFAULT_SWEEP_ANGLE

    def compute_directions(self, azimuths: Tensor) -> Tensor:
        """Return (N, 3) horizontal unit vectors at (N, 1) `azimuths`, in radians from the middle of the arc."""
        return torch.cat([azimuths.cos(), azimuths.sin()], 1) @ self.axes

    def compute_azimuth(self, offset: Tensor) -> float:
        """Return the azimuth of a (3,) `offset`, in radians from the middle of the arc."""
        x, y = (self.axes @ offset).tolist()
        return math.atan2(y, x)


def find_facing_cameras(cameras: Cameras, point: Tensor) -> Tensor:
    """Return an (N,) bool mask of the cameras that face the (3,) `point`."""
    return (F.normalize(point - cameras.centres) * cameras.rotations[:, 2]).sum(1) > _MIN_FACING_COSINE


def estimate_scene_layout(scene: Scene) -> SceneLayout:
    cameras = scene.views.captured_cameras
    size = cameras.most_common_size
    input_cameras = cameras[[index for index in range(len(cameras)) if cameras.sizes[index] == size]]
    local_cameras = scene.space.to_local_cameras(input_cameras)
    central_camera = input_cameras[int(compute_pose_distances(local_cameras, local_cameras).sum(1).argmin())]
    right, down, forward = input_cameras.rotations.unbind(1)
    centres, identity = input_cameras.centres, torch.eye(3, dtype=right.dtype)

    # Hand-held cameras have little roll, so `up` is the least-squares normal of their x axes. Their mean up axis
    # resolves the remaining ambiguity.
    up = F.normalize(torch.linalg.solve(right.T @ right / len(input_cameras) + 0.01 * identity, -down.mean(0)), dim=0)
    if not up.norm() > 0.5:
        up = -central_camera.rotations[0, 1]
    if len(input_cameras) == 1:
        up = _estimate_ground_normal(scene, central_camera)
    # The pivot is the least-squares intersection of the optical axes. For nearly parallel axes, it is regularised
    # towards the point one typical depth in front of the central camera.
    prior_point = central_camera.centres[0] + scene.space.unit * central_camera.rotations[0, 2]
    projectors = identity - forward[:, :, None] * forward[:, None]
    residual = (projectors @ (centres - prior_point)[..., None]).mean(0)[:, 0]
    pivot = prior_point + torch.linalg.solve(projectors.mean(0) + 0.01 * identity, residual)
    if ((pivot - centres) * forward).sum(1).median() < 0.2 * scene.space.unit:  # The cameras face outwards.
        pivot = prior_point
    facing_fraction = float(find_facing_cameras(input_cameras, pivot).double().mean())
    passed_fraction = float((((pivot - centres) * forward).sum(1) < 0).double().mean())
    is_walk_through = facing_fraction < _MIN_FACING_FRACTION or passed_fraction > _MAX_PASSED_FRACTION
    return SceneLayout(scene, input_cameras, central_camera, up, pivot, is_walk_through)


def _estimate_ground_normal(scene: Scene, camera: Cameras) -> Tensor:
    """Estimate the up axis of a single-view scene from the normals of its floor Gaussians.

    One camera without roll does not determine its own pitch. If under 10% of the normals face up, the camera's up axis
    is returned.
    """
    (right, down, _), gaussians = camera.rotations[0], scene.gaussians
    normals = -convert_quaternions_to_matrices(gaussians.quaternions[:: len(gaussians) // 5_000 + 1])[:, 2].T.double()
    floor_normals = normals[((normals @ right).abs() < 0.15) & (normals @ down < -0.6)]
    if len(floor_normals) < 0.1 * len(normals):
        return -down
    up = floor_normals.median(0).values
    return F.normalize(up - (up @ right) * right, dim=0)
