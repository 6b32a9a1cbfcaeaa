"""The convex hull of a scene's subject: where it is in a frame, and how a camera turns to keep it there."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from ..cameras import Cameras
from ..scene import Scene
from .boxes import (
    CLAMP_WIDTH,
    MAX_ANGLE,
    MAX_EXTENT,
    compute_frame_boxes,
    compute_smooth_relu,
    fit_boxes,
    merge_boxes,
    rotate_cameras,
)
from .scene_layout import SceneLayout
from .subject import compute_robust_centre, find_subject_points

_DIRECTION_COUNT, _MAX_POINT_COUNT, _OUTLIER_FRACTION, _MAX_ZOOM = 400, 20_000, 0.01, 20
_MIN_VISIBLE_FRACTION = 0.25
"""Of the subject's width and height. With less in the frame, the camera counts as looking elsewhere."""
_EYE_LINE = 0.25
"""A close-up is centred no higher than this fraction of the subject's height below its top."""
_MAX_MOVE_EXTENT = 0.96
"""A move turns only to keep the subject within this extent."""
_CENTRING_MAGNIFICATION = 1.5
"""A move that magnifies the subject this much also centres it."""


@dataclass(frozen=True, eq=False)
class SubjectHull:
    """Cameras and points are in world space. Boxes and angles are those of `boxes.py`."""

    vertices: Tensor
    """(P, 3)."""
    centre: Tensor
    """(3,)."""
    up: Tensor
    """(3,) unit vector."""
    is_estimated: bool
    """False if the user has set the subject, or if the scene holds nothing else."""

    @classmethod
    def from_layout(cls, layout: SceneLayout) -> SubjectHull | None:
        """Return None if the scene has no subject, or if most input cameras are inside it, as in a cropped room.

        A walk-through has no estimated subject.
        """
        scene = layout.scene
        is_estimated = scene.subject is None and not scene.is_isolated_object
        if scene.subject is None and not is_estimated:
            points = _sample_opaque_points(scene)
        else:
            points = None if is_estimated and layout.is_walk_through else find_subject_points(layout)
        if points is None:
            return None
        vertices = _find_hull_vertices(_remove_outliers(points) if scene.subject is None else points)
        centre = compute_robust_centre(points)
        offsets = layout.input_cameras.centres - centre
        if (offsets.norm(dim=1) - (F.normalize(offsets) @ (vertices - centre).T).amax(1)).median() < 0:
            return None
        return cls(vertices, centre, layout.up, is_estimated)

    @property
    def diameter(self) -> float:
        return float((self.vertices[:, None] - self.vertices).norm(dim=2).max())

    def compute_boxes(self, cameras: Cameras) -> Tensor:
        """Return the subject's bounding box in each camera."""
        return torch.stack(self._compute_angles(cameras).aminmax(dim=1), 1)

    def _compute_focus_boxes(self, cameras: Cameras) -> Tensor:
        """Return the box to keep in each frame. It is the subject's, unless the subject is taller than the frame.

        It is then as wide as the subject's upper part, and in a close-up it starts below the subject's top.
        """
        x, y = self._compute_angles(cameras).unbind(2)
        frame_heights = compute_frame_boxes(cameras, 1).diff(dim=1)[..., 1]
        tops, bottoms = y.aminmax(dim=1, keepdim=True)
        weights = (1 - 4 * ((y - tops) / frame_heights - 1)).clamp(0, 1)
        x = ((weights * x).sum(1, keepdim=True) / weights.sum(1, keepdim=True)).lerp(x, weights)
        headrooms = _EYE_LINE * (bottoms - tops) - MAX_EXTENT * frame_heights / 2
        tops = tops + compute_smooth_relu(headrooms, CLAMP_WIDTH * frame_heights / 2)
        return torch.stack([torch.stack(x.aminmax(dim=1), 1), torch.cat([tops, bottoms], 1)], 2)

    def compute_visibilities(self, cameras: Cameras) -> Tensor:
        """Return (N, 1) values that rise from 0, with the subject out of the frame, to 1, with enough of it inside."""
        boxes, frames = self.compute_boxes(cameras), compute_frame_boxes(cameras, 1)
        overlaps = boxes.clamp(frames[:, :1], frames[:, 1:]).diff(dim=1)
        sizes = boxes.diff(dim=1).minimum(frames.diff(dim=1)).clamp(min=1e-9)
        return (overlaps / (_MIN_VISIBLE_FRACTION * sizes)).amin(2).clamp(max=1)

    def compute_fitting_zoom(self, cameras: Cameras, extent: float = MAX_EXTENT, is_rigid: bool = False) -> float:
        """Return the largest focal length factor at which the centred subject is within `extent` in every frame."""
        boxes = self.compute_boxes(self.align_subject(cameras, 0, is_rigid)).clamp(-MAX_ANGLE, MAX_ANGLE)
        return min(float((compute_frame_boxes(cameras, extent).tan() / boxes.tan()).abs().min()), _MAX_ZOOM)

    def align_subject(self, cameras: Cameras, offset: Tensor | float, is_rigid: bool) -> Cameras:
        """Turn the cameras so that the middle of the subject's box is at the (2,) angles `offset`."""
        boxes = self.compute_boxes(cameras)
        return rotate_cameras(cameras, (merge_boxes(boxes) if is_rigid else boxes).mean(1) - offset, self.up)

    def clamp_to_frame(self, cameras: Cameras, is_rigid: bool) -> Cameras:
        """Turn the cameras as little as keeps the subject within `MAX_EXTENT`, or its top if it is too tall."""
        boxes, limits = self._compute_focus_boxes(cameras), compute_frame_boxes(cameras)
        angles = fit_boxes(merge_boxes(boxes), limits, 1e-9) if is_rigid else fit_boxes(boxes, limits)
        return rotate_cameras(cameras, angles, self.up)

    def track_subject(self, cameras: Cameras, magnifications: Tensor) -> Cameras:
        """Turn the cameras of a move so that they crop the subject no more than the first does, which is unchanged.

        As the (N, 1) `magnifications` rise from 1, the subject also moves to the centre.
        """
        boxes = self._compute_focus_boxes(cameras)
        start_extents = boxes[:1].clamp(-MAX_ANGLE, MAX_ANGLE).tan() / compute_frame_boxes(cameras[0], 1).tan()
        limits = compute_frame_boxes(cameras, start_extents.clamp(min=_MAX_MOVE_EXTENT))
        progress = (magnifications.log() / math.log(_CENTRING_MAGNIFICATION)).clamp(0, 1)
        centred = rotate_cameras(cameras, progress * (2 - progress) * (boxes - limits).mean(1), self.up)
        angles = fit_boxes(self._compute_focus_boxes(centred), limits)
        return rotate_cameras(centred, angles - angles[:1], self.up)

    def _compute_angles(self, cameras: Cameras) -> Tensor:
        """Return the (N, P, 2) angles of the hull's vertices."""
        points = (self.vertices - cameras.centres[:, None]) @ cameras.rotations.mT
        return torch.atan2(points[..., :2], points[..., 2:].clamp(min=1e-12))


def _sample_opaque_points(scene: Scene) -> Tensor | None:
    gaussians = scene.gaussians
    means = gaussians.means[gaussians.opacities >= gaussians.opacities.median()]
    return scene.space.to_world_points(means[:: len(means) // _MAX_POINT_COUNT + 1]) if len(means) else None


def _remove_outliers(points: Tensor) -> Tensor:
    """Remove the `_OUTLIER_FRACTION` of `points` that are farthest from their eighth nearest neighbour."""
    distances = KDTree(points.numpy()).query(points.numpy(), [8])[0][:, 0]
    return points[distances.argsort()[: math.ceil((1 - _OUTLIER_FRACTION) * len(points))]]


def _find_hull_vertices(points: Tensor) -> Tensor:
    """Return the extreme points along many directions. Unlike an exact hull, this accepts flat point sets."""
    directions = torch.randn(_DIRECTION_COUNT, 3, generator=torch.Generator().manual_seed(0), dtype=points.dtype)
    return points[(directions @ (points - points[0]).T).argmax(1).unique()]
