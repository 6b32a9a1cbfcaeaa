"""Rings of cameras round the subject, with a caption for each: a multi-view data set."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..scene import Scene
from .composition import CENTRAL_RANGE, FULL_RANGE, Composition, Shot
from .framing import MAX_FRAME_COUNT, Framing
from .obstacles import DISTANCE_FACTORS, Obstacles
from .scene_layout import Arc, SceneLayout, estimate_scene_layout, find_facing_cameras

MAX_AZIMUTH_COUNT, MAX_ELEVATION_COUNT = 360, MAX_FRAME_COUNT // 360
_MIN_RING_SPACING, _MAX_ELEVATION, _RING_TOLERANCE = 5, 80, 15
"""In degrees. A ring spans the azimuths of the photos whose elevation is within the tolerance of the nearest one's."""
_ELEVATION_QUANTILE = 0.05
"""The rings exclude this fraction of the photos at each end of their elevations."""
_logger = logging.getLogger("splatent")


def create_camera_dome(
    scene: Scene, azimuth_count: int, elevation_count: int, framing: Framing | None = None
) -> tuple[Cameras, list[str]]:
    """Return world-space cameras on `elevation_count` rings of `azimuth_count`, lowest ring first, and their captions.

    The rings span the angles that the photos cover. Where those have too little room, there are fewer cameras, with a
    logged warning. A caption's distance is in diameters of the subject, or in typical scene depths if there is none.
    """
    if not (1 <= azimuth_count <= MAX_AZIMUTH_COUNT and 1 <= elevation_count <= MAX_ELEVATION_COUNT):
        raise SplatentError(
            f"`azimuth_count` must be 1 to {MAX_AZIMUTH_COUNT} and `elevation_count` 1 to {MAX_ELEVATION_COUNT}, "
            f"not {azimuth_count} and {elevation_count}."
        )
    layout, framing = estimate_scene_layout(scene), framing or Framing()
    composition = Composition.from_layout(layout)
    centre = layout.pivot if composition is None else composition.subject.centre
    photo_indices = find_facing_cameras(layout.input_cameras, centre).nonzero()[:, 0].tolist()
    if not photo_indices or (composition is None and layout.is_walk_through):
        raise SplatentError("The photos share no subject to put a dome round. Choose one with Set Subject and a mask.")
    dome = _Dome(replace(layout, input_cameras=layout.input_cameras[photo_indices]), composition, centre, framing)
    angles = dome.create_rings(azimuth_count, elevation_count)
    distances = dome.find_clear_distances(angles)
    if not (is_clear := distances[:, 0] > 0).any():
        raise SplatentError("Every camera of the dome is in a wall or an object. Choose the subject with Set Subject.")
    angles, distances = angles[is_clear], distances[is_clear]
    if len(angles) < azimuth_count * elevation_count:
        message = "Splatent: The dome has %d of %d cameras. The photos cover too few angles, or walls are in the way."
        _logger.warning(message, len(angles), azimuth_count * elevation_count)
    cameras, unit = dome.create_cameras(angles, distances), scene.space.unit
    if composition is not None:
        cameras = composition.apply_shot(cameras, dome.choose_shot(composition, cameras))
        unit = composition.subject.diameter or unit
    captions = [
        f"azimuth {azimuth % 360:.0f} degrees, elevation {elevation:z.0f} degrees, distance {distance / unit:.1f}"
        for azimuth, elevation, distance in torch.cat([angles, distances], 1).tolist()
    ]
    return cameras, captions


@dataclass(frozen=True, eq=False)
class _Dome:
    """Angles are (N, 2) azimuths and elevations about `centre`, in degrees. Azimuths increase to the right."""

    layout: SceneLayout
    composition: Composition | None
    centre: Tensor
    framing: Framing

    def create_rings(self, azimuth_count: int, elevation_count: int) -> Tensor:
        """Return distinct angles in whole degrees, without the ends at which frames would have holes."""
        low, high = self._find_covered_range(lambda values: self._create_meridian(values[:, 0]))
        span = (high - low) * (self._elevation_range[1] - self._elevation_range[0])
        count = min(elevation_count, int(span / _MIN_RING_SPACING) + 3)  # At most one spacing beyond each end.
        middle = self._create_meridian(self.centre.new_tensor([(low + high) / 2]))[0, 1]
        rings = []
        for elevation in (middle + max(span, (count - 1) * _MIN_RING_SPACING) * _create_centred_steps(count)).tolist():
            if self._find_ring_arc(elevation).is_full_circle:
                azimuths = torch.arange(azimuth_count, dtype=torch.float64) * 360 / azimuth_count
                rings.append(F.pad(azimuths[:, None], (0, 1), value=elevation))
                continue
            low, high = self._find_covered_range(partial(self._create_ring, elevation))
            values = (low + high) / 2 + (high - low) * _create_centred_steps(azimuth_count)
            rings.append(self._create_ring(elevation, values[:, None]))
        return torch.cat(rings).round().unique_consecutive(dim=0)

    def create_cameras(self, angles: Tensor, distances: Tensor | float) -> Cameras:
        centres = self.centre + distances * self._compute_directions(angles)
        return self.framing.reframe_cameras(self.layout.create_look_at_cameras(centres, self.centre))

    def choose_shot(self, composition: Composition, cameras: Cameras) -> Shot:
        """A full circle is aimed at one point, as its photos are. It has no ends to trim, so all of it is probed."""
        is_full_circle = self._arc.is_full_circle
        probes = cameras if is_full_circle else self.create_cameras(self._create_grid(CENTRAL_RANGE), self._distance)
        lens = composition.select_lens(self.framing, is_full_circle)
        return composition.choose_shot(cameras, probes, lens, is_rigid=is_full_circle)

    def find_clear_distances(self, angles: Tensor) -> Tensor:
        """Return (N, 1) distances at which no surface separates a camera from the nearest photo's, or 0."""
        obstacles, distances = Obstacles(self.layout.scene), angles.new_zeros(len(angles), 1)
        for factor in DISTANCE_FACTORS:
            if len(indices := (distances[:, 0] == 0).nonzero()[:, 0]):
                offsets = factor * self._distance * self._compute_directions(angles[indices])
                starts = self._offsets[torch.cdist(offsets, self._offsets).argmin(1)]
                is_blocked = obstacles.find_blocked_segments(self.centre + starts, self.centre + offsets)
                distances[indices[~is_blocked]] = factor * self._distance
        return distances

    @cached_property
    def _offsets(self) -> Tensor:
        """(V, 3) centres of the photos' cameras, relative to `centre`."""
        return self.layout.input_cameras.centres - self.centre

    @cached_property
    def _arc(self) -> Arc:
        """Its middle is azimuth 0. A full circle has its middle at the first photo."""
        arc = Arc.from_offsets(self._offsets, self.layout.up)
        first_arc = Arc.from_offsets(self._offsets[:1], self.layout.up)
        return replace(arc, axes=first_arc.axes) if arc.is_full_circle else arc

    @cached_property
    def _photo_elevations(self) -> Tensor:
        return (F.normalize(self._offsets) @ self.layout.up).clamp(-1, 1).asin().rad2deg()

    @cached_property
    def _elevation_range(self) -> list[float]:
        quantiles = self.centre.new_tensor([_ELEVATION_QUANTILE, 1 - _ELEVATION_QUANTILE])
        return self._photo_elevations.quantile(quantiles).clamp(-_MAX_ELEVATION, _MAX_ELEVATION).tolist()

    @cached_property
    def _distance(self) -> float:
        distance = float(self._offsets.norm(dim=1).median())
        if self.composition is None:
            return distance
        cameras = self.create_cameras(self._create_grid(FULL_RANGE), distance)
        return distance * self.composition.choose_distance_factor(cameras)

    def _find_ring_arc(self, elevation: float) -> Arc:
        differences = (self._photo_elevations - elevation).abs()
        return Arc.from_offsets(self._offsets[differences <= differences.min() + _RING_TOLERANCE], self.layout.up)

    def _create_ring(self, elevation: float, values: Tensor) -> Tensor:
        """Return the angles at (N, 1) `values` in `FULL_RANGE` along the ring at `elevation`."""
        arc = self._find_ring_arc(elevation)
        azimuths = self._arc.compute_azimuth(arc.axes[0]) + arc.sweep_angle * values
        return F.pad(azimuths.rad2deg(), (0, 1), value=elevation)

    def _create_meridian(self, values: Tensor) -> Tensor:
        """Return the angles of the rings' middles, at (N,) `values` in `FULL_RANGE` along the photos' elevations."""
        low, high = self._elevation_range
        elevations = (low + (high - low) * (values + 0.5)).tolist()
        return torch.cat([self._create_ring(elevation, values.new_zeros(1, 1)) for elevation in elevations])

    def _create_grid(self, value_range: tuple[float, float]) -> Tensor:
        values = torch.linspace(*value_range, 3, dtype=torch.float64)
        elevations = self._create_meridian(values)[:, 1].tolist()
        return torch.cat([self._create_ring(elevation, values[:, None]) for elevation in elevations])

    def _compute_directions(self, angles: Tensor) -> Tensor:
        azimuths, elevations = angles.deg2rad().split(1, 1)
        return elevations.cos() * self._arc.compute_directions(azimuths) + elevations.sin() * self.layout.up

    @cached_property
    def _trial_shot(self) -> Shot | None:
        """The shot of the untrimmed dome. None if the dome is not trimmed."""
        if self.composition is None or self.framing.fov:
            return None
        return self.choose_shot(self.composition, self.create_cameras(self._create_grid(FULL_RANGE), self._distance))

    def _find_covered_range(self, create_angles: Callable[[Tensor], Tensor]) -> tuple[float, float]:
        if self.composition is None or (shot := self._trial_shot) is None:
            return FULL_RANGE
        return self.composition.find_covered_range(
            lambda values: self.create_cameras(create_angles(values), self._distance), shot
        )


def _create_centred_steps(count: int) -> Tensor:
    """Return `count` evenly spaced values from -0.5 to 0.5, or 0 if `count` is 1."""
    return (torch.arange(count, dtype=torch.float64) - (count - 1) / 2) / max(count - 1, 1)
