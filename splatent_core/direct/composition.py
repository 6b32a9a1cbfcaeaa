"""Chooses the aim and the lens that frame a scene's subject, within what the photos cover."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from ..cameras import Cameras, compute_focal_length
from .boxes import MAX_EXTENT, compute_frame_boxes, fit_boxes, rotate_cameras, shift_principal_points
from .coverage import Coverage
from .framing import Framing, scale_focal_length
from .scene_layout import SceneLayout
from .subject_hull import SubjectHull

_FILL_EXTENT = 0.85
"""The extent of a subject that fills the frame. 1 is the image border."""
FULL_RANGE, CENTRAL_RANGE, _RANGE_STEP_COUNT = (-0.5, 0.5), (-0.25, 0.25), 16
"""Positions along the angles that the photos cover. A lens is chosen for the central ones, and the ends are trimmed."""
_MAX_FOV, _ZOOM_SEARCH_STEPS, _FAR_QUANTILE = math.radians(110), 5, 0.9
_MAX_ADDED_HOLES, _HOLE_PROBE_COUNT = 0.03, 8
"""An aim or a lens may add holes over this fraction of a frame, in the worst of this many frames of the path."""
_ASPECT_TOLERANCE = 0.03
"""A change of the aspect ratio below this, as from rounding the size, is a centre crop."""

Lens = Literal["fixed", "covered", "uncropped"]
"""A shot keeps its focal length, widens it only as far as the photos cover, or widens it until the subject is whole."""


@dataclass(frozen=True, eq=False)
class Shot:
    """The aim and the lens of a path."""

    offset: Tensor
    """(2,) angles of the subject from the optical axis. 0 centres it."""
    zoom: float
    """Multiplies the focal length."""
    is_rigid: bool
    """Whether all cameras turn by one angle, so that the subject does not shift between an orbit's frames."""


@dataclass(frozen=True, eq=False)
class Composition:
    """Cameras are in world space."""

    layout: SceneLayout
    subject: SubjectHull

    @classmethod
    def from_layout(cls, layout: SceneLayout) -> Composition | None:
        """Return None if the scene has no subject."""
        return None if (subject := SubjectHull.from_layout(layout)) is None else cls(layout, subject)

    def choose_distance_factor(self, cameras: Cameras) -> float:
        """Return how far to move `cameras` back so that the subject fits, as a factor of their distance from it.

        They go no farther than the photos. Moving back shows less of the background than a wider lens does.
        """
        photo_distances = (self.layout.input_cameras.centres - self.subject.centre).norm(dim=1)
        max_factor = photo_distances.quantile(_FAR_QUANTILE) / (cameras.centres - self.subject.centre).norm(dim=1).max()
        return max(min(1 / self.subject.compute_fitting_zoom(cameras), float(max_factor)), 1)

    def select_lens(self, framing: Framing, is_full_turn: bool) -> Lens:
        """A full turn never crops a subject that the user has set. Holes are worse than cropping an estimated one."""
        return "fixed" if framing.fov else "uncropped" if is_full_turn and not self.subject.is_estimated else "covered"

    def choose_shot(self, cameras: Cameras, probes: Cameras, lens: Lens, is_rigid: bool) -> Shot:
        """Return the aim and the lens that keep the subject whole in `cameras`, and add few holes to `probes`.

        A subject that is not estimated is centred, and fills the frame. An estimated one stays as near to its position
        in the photos as their coverage requires.
        """
        is_estimated = self.subject.is_estimated
        zoom = self.subject.compute_fitting_zoom(cameras, MAX_EXTENT if is_estimated else _FILL_EXTENT, is_rigid)
        zoom = 1 if lens == "fixed" else max(min(zoom, 1) if is_estimated else zoom, _compute_min_zoom(cameras))
        probes, offset = _select_probes(probes), probes.K.new_zeros(2)

        def orient_probes(offset: Tensor, zoom: float = 1) -> Cameras:
            return self.apply_shot(probes, Shot(offset, zoom, is_rigid))

        if is_estimated:
            photos = self.layout.input_cameras
            nearest_photos = photos[(probes.centres[:, None] - photos.centres).norm(dim=2).argmin(1).tolist()]
            photo_offset = self.subject.compute_boxes(nearest_photos).mean(1).median(0).values
            is_covered = self._create_coverage_test(orient_probes(photo_offset))
            candidates = (angles for angles in (offset, photo_offset / 2) if is_covered(orient_probes(angles)))
            offset = next(candidates, photo_offset)
        if lens == "covered":
            zoom = self._limit_zoom(zoom, partial(orient_probes, offset), orient_probes(offset))
        return Shot(offset, zoom, is_rigid)

    def apply_shot(self, cameras: Cameras, shot: Shot) -> Cameras:
        """Return `cameras` with the aim and the lens of `shot`. A subject that is too tall keeps its top in frame."""
        cameras = self.subject.align_subject(scale_focal_length(cameras, shot.zoom), shot.offset, shot.is_rigid)
        return self.subject.clamp_to_frame(cameras, shot.is_rigid)

    def find_covered_range(self, create_cameras: Callable[[Tensor], Cameras], shot: Shot) -> tuple[float, float]:
        """Return the part of `FULL_RANGE` in which `create_cameras`, given (N, 1) values, has few holes.

        It always includes `CENTRAL_RANGE`.
        """
        if self.layout.scene.is_isolated_object:
            return FULL_RANGE
        values = torch.linspace(*FULL_RANGE, _RANGE_STEP_COUNT + 1, dtype=torch.float64)
        holes = self._coverage.estimate_hole_fractions(self.apply_shot(create_cameras(values[:, None]), shot))
        limit = holes[values.abs() <= CENTRAL_RANGE[1]].max().clamp(min=_MAX_ADDED_HOLES)
        uncovered = values[holes > limit].tolist()
        low = max((value + 1 / _RANGE_STEP_COUNT for value in uncovered if value < 0), default=FULL_RANGE[0])
        return low, min((value - 1 / _RANGE_STEP_COUNT for value in uncovered if value > 0), default=FULL_RANGE[1])

    def is_as_covered(self, cameras: Cameras, baseline: Cameras) -> bool:
        """Whether a path has few more holes than `baseline`, a path of as many cameras."""
        return self._create_coverage_test(_select_probes(baseline))(_select_probes(cameras))

    def reframe_cameras(self, cameras: Cameras, framing: Framing, magnification: float = 1) -> Cameras:
        """Apply `framing` to cameras that are already aimed, keeping what they show of the subject in the frame.

        The lens leaves room for a later move to enlarge the subject by `magnification`, if the old frame had that room.
        """
        reframed = framing.reframe_cameras(cameras)
        old_frames, new_frames = compute_frame_boxes(cameras, 1), compute_frame_boxes(reframed, 1)
        if not (new_frames.tan() / old_frames.tan() < 1 - _ASPECT_TOLERANCE).any():
            return reframed
        boxes = self.subject.compute_boxes(cameras).clamp(old_frames[:, :1], old_frames[:, 1:])
        extents = (boxes.tan() / old_frames.tan()).clamp(min=MAX_EXTENT)
        weights = self.subject.compute_visibilities(cameras)
        if len(self.layout.input_cameras) == 1:
            angles = weights * fit_boxes(boxes, compute_frame_boxes(reframed, extents))
            return shift_principal_points(reframed, angles, old_frames)

        def aim_cameras(zoom: float) -> Cameras:
            path = scale_focal_length(reframed, zoom)
            angles = fit_boxes(boxes, compute_frame_boxes(path, extents))
            return rotate_cameras(path, weights * angles, self.layout.up)

        half_sides = (boxes.diff(dim=1) / 2).tan().clamp(min=1e-9)
        room = float(((old_frames.diff(dim=1) / 2).tan() * MAX_EXTENT / half_sides).min())
        half_sides = half_sides * max(min(magnification, room), 1)
        zoom = float((compute_frame_boxes(reframed, extents).tan().abs().mean(1, keepdim=True) / half_sides).min())
        zoom = 1 if framing.fov else max(min(zoom, 1), _compute_min_zoom(reframed))
        zoom = self._limit_zoom(zoom, lambda factor: _select_probes(aim_cameras(factor)), _select_probes(reframed))
        return aim_cameras(zoom)

    def _limit_zoom(self, zoom: float, create_cameras: Callable[[float], Cameras], baseline: Cameras) -> float:
        """Return the factor from `zoom` to 1 at which `create_cameras` adds few holes to `baseline`, by bisection."""
        if zoom >= 1 or (is_covered := self._create_coverage_test(baseline))(create_cameras(zoom)):
            return zoom
        covered_zoom = 1.0
        for _ in range(_ZOOM_SEARCH_STEPS):
            middle = math.sqrt(zoom * covered_zoom)
            zoom, covered_zoom = (zoom, middle) if is_covered(create_cameras(middle)) else (middle, covered_zoom)
        return covered_zoom

    def _create_coverage_test(self, baseline: Cameras) -> Callable[[Cameras], bool]:
        """Return a test of whether each of its cameras has at most `_MAX_ADDED_HOLES` more than in `baseline`."""
        if self.layout.scene.is_isolated_object:
            return lambda _: True
        limits = self._coverage.estimate_hole_fractions(baseline) + _MAX_ADDED_HOLES
        return lambda cameras: bool((self._coverage.estimate_hole_fractions(cameras) <= limits).all())

    @cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self.layout.scene)


def _compute_min_zoom(cameras: Cameras) -> float:
    """Return the focal length factor, at most 1, that gives `_MAX_FOV` across the shorter side."""
    return min(compute_focal_length(min(cameras.size), _MAX_FOV) / float(cameras.K[:, 0, 0].min()), 1)


def _select_probes(cameras: Cameras) -> Cameras:
    return cameras[torch.linspace(0, len(cameras) - 1, _HOLE_PROBE_COUNT).round().long().unique().tolist()]
