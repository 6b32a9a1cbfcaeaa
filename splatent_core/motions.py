"""Preset camera paths (through, orbit, spiral, dolly) that stay near the input views and clear of surfaces."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .cameras import Cameras, compute_pose_distances, sample_farthest_cameras
from .direct.chaining import mark_retimable
from .direct.composition import CENTRAL_RANGE, FULL_RANGE, Composition
from .direct.framing import Framing, validate_frame_count
from .direct.obstacles import DISTANCE_FACTORS, Obstacles
from .direct.scene_layout import Arc, SceneLayout, estimate_scene_layout
from .direct.splines import compute_azimuths, interpolate_spline
from .errors import SplatentError
from .scene import Scene

DEFAULT_FRAME_COUNT, MAX_AMOUNT = 48, 4
_MAX_KEYFRAME_COUNT = 48
_PROBE_FRAME_COUNT = 96
"""Collisions and the lens are computed on a path of this many frames, so that they do not depend on `frames`."""
_AMOUNT_FACTORS = tuple(0.85**power for power in range(1, 30))
"""Tried in this order until a path is clear."""
_logger = logging.getLogger("splatent")


@dataclass(frozen=True)
class _MotionSettings:
    frame_count: int
    amount: float
    loop: bool
    obstacles: Obstacles
    target: Tensor
    """(3,) point that an orbit circles, a spiral looks at, and a dolly approaches."""
    distance_factor: float = 1
    """Multiplies the distance from `target`."""
    sweep_range: tuple[float, float] = FULL_RANGE
    """The part of the input cameras' arc that an orbit covers, unless it is a full circle."""

    @property
    def angles(self) -> Tensor:
        """(N, 1) evenly spaced angles from 0 to 2π, without the endpoint."""
        return torch.arange(self.frame_count, dtype=torch.float64)[:, None] * (2 * math.pi / self.frame_count)

    @property
    def eased_times(self) -> Tensor:
        """(N, 1) cosine-eased times from 0 to 1, and back to 0 if `loop` is set."""
        one_way = torch.linspace(0, math.pi, self.frame_count, dtype=torch.float64)[:, None]
        return (1 - (self.angles if self.loop else one_way).cos()) / 2


def camera_path(
    scene: Scene, motion: str, frames: int, framing: Framing | None = None, amount: float = 1.0, loop: bool = False
) -> Cameras:
    """Return `frames` world-space cameras along `motion`, a key of `MOTIONS`.

    `amount` scales the motion: 1 spans the coverage of the input views. `loop` returns the path to its start. With a
    video model in `framing`, `frames` is rounded up to 4n + 1. A motion that would hit a surface is reduced until
    it is clear, with a logged warning. If the scene has a subject, the path is aimed at it and frames it.
    """
    if motion not in MOTIONS:
        raise SplatentError(f"Unknown `motion` {motion!r}. Expected one of: {', '.join(MOTIONS)}.")
    if not 0 <= amount <= MAX_AMOUNT:
        raise SplatentError(f"`amount` must be 0 to {MAX_AMOUNT}, not {amount}.")
    layout, framing = estimate_scene_layout(scene), framing or Framing()
    frames += -framing.count_excess_frames(frames) % 4
    validate_frame_count(frames)
    is_single_view = len(layout.input_cameras) == 1
    motion = "dolly" if motion == "through" and is_single_view else motion
    composition = None if motion == "through" and layout.is_walk_through else Composition.from_layout(layout)
    target = layout.pivot if motion == "orbit" and not layout.is_walk_through else layout.focus_point
    target = target if composition is None else composition.subject.centre
    if layout.is_walk_through and motion != "through":
        layout = _select_nearest_view(layout, target)
    settings = _MotionSettings(frames, amount, loop, Obstacles(scene), target)
    if composition is not None and not is_single_view:
        return mark_retimable(_create_framed_path(layout, composition, motion, settings, framing))
    path = MOTIONS[motion](layout, _avoid_obstacles(layout, motion, settings))
    if composition is not None:
        path = _copy_framing(path, composition.reframe_cameras(layout.central_camera, framing), layout, target)
    return mark_retimable(framing.reframe_cameras(path) if composition is None else path)


def _select_nearest_view(layout: SceneLayout, target: Tensor) -> SceneLayout:
    """Return the layout with the input camera that best frames `target` as its central camera."""
    cameras = layout.input_cameras
    focus_points = cameras.centres + layout.scene.space.unit * cameras.rotations[:, 2]
    return replace(layout, central_camera=cameras[int((focus_points - target).norm(dim=1).argmin())])


def _copy_framing(path: Cameras, camera: Cameras, layout: SceneLayout, target: Tensor) -> Cameras:
    """Give a `path` that looks at `target` the intrinsics of `camera`, and its position of `target` in the frame.

    Nothing around a single photo is covered, so any other aim or lens would add holes.
    """
    offset = camera.rotations @ layout.create_look_at_cameras(camera.centres, target).rotations.mT
    return Cameras.from_poses(offset @ path.rotations, path.centres, camera.K[0], camera.size)


def _create_framed_path(
    layout: SceneLayout, composition: Composition, motion: str, settings: _MotionSettings, framing: Framing
) -> Cameras:
    """Return the path of `motion`, aimed at the subject. The lens is the one for an `amount` of 1."""

    def create_probes(**changes: Any) -> Cameras:
        probe_settings = replace(settings, frame_count=_PROBE_FRAME_COUNT, amount=1, loop=False, **changes)
        return framing.reframe_cameras(MOTIONS[motion](layout, probe_settings))

    if motion != "through":
        settings = replace(settings, distance_factor=composition.choose_distance_factor(create_probes()))
        settings = _avoid_obstacles(layout, motion, settings)
    is_orbit, probes = motion == "orbit", create_probes()
    is_full_turn = is_orbit and _find_orbit_arc(layout, settings.target).is_full_circle
    lens = composition.select_lens(framing, is_full_turn)
    is_trimmed = is_orbit and not is_full_turn and lens == "covered"
    hole_probes = create_probes(sweep_range=CENTRAL_RANGE) if is_trimmed else probes
    shot = composition.choose_shot(probes, hole_probes, lens, motion in ("orbit", "spiral"))
    if is_trimmed:
        sweep_range = composition.find_covered_range(
            lambda values: framing.reframe_cameras(_create_orbit_cameras(layout, settings, values)), shot
        )
        settings = replace(settings, sweep_range=sweep_range)
    path = MOTIONS[motion](layout, settings)
    if motion == "through" and not composition.is_as_covered(composition.apply_shot(probes, shot), probes):
        return composition.reframe_cameras(path, framing)  # The photos' own aim is the only one without holes.
    return composition.apply_shot(framing.reframe_cameras(path), shot)


def _avoid_obstacles(layout: SceneLayout, motion: str, requested: _MotionSettings) -> _MotionSettings:
    """Return the settings nearest to `requested` whose path is clear of surfaces, or `requested` if there are none."""
    if motion == "through":  # It follows the input cameras around obstacles.
        return requested
    distance_factors = DISTANCE_FACTORS if motion == "orbit" and not layout.is_walk_through else (1,)
    for settings in (
        *(replace(requested, distance_factor=factor) for factor in (requested.distance_factor, *distance_factors)),
        *(replace(requested, amount=factor * requested.amount, distance_factor=1) for factor in _AMOUNT_FACTORS),
    ):
        path = MOTIONS[motion](layout, replace(settings, frame_count=_PROBE_FRAME_COUNT))
        if not requested.obstacles.is_path_clear(path.centres):
            continue
        if settings.amount < requested.amount:
            message = "Splatent: `amount` is lowered from %.2g to %.2g, to keep the %s clear of walls and objects."
            _logger.warning(message, requested.amount, settings.amount, motion)
        return settings
    _logger.warning("Splatent: This %s touches a wall or an object at any `amount`. Try the motion `through`.", motion)
    return requested


def interpolate_keyframes(scene: Scene, keyframes: Cameras, frame_count: int, loop: bool = False) -> Cameras:
    """Return `frame_count` cameras on a spline through `keyframes`, in their order, at about constant speed.

    Intrinsics are interpolated too.
    """
    validate_frame_count(frame_count)
    keyframes, layout = keyframes[[*range(len(keyframes)), 0]] if loop else keyframes, estimate_scene_layout(scene)
    return interpolate_spline(
        layout, keyframes, np.linspace(0, 1, frame_count, endpoint=not loop), compute_azimuths(layout, keyframes)
    )


def _select_orbit_offsets(layout: SceneLayout, target: Tensor) -> Tensor:
    """Return the (N, 3) centres, relative to `target`, of the input cameras that define an orbit."""
    return (layout.central_camera if layout.is_walk_through else layout.input_cameras).centres - target


def _find_orbit_arc(layout: SceneLayout, target: Tensor) -> Arc:
    return Arc.from_offsets(_select_orbit_offsets(layout, target), layout.up)


def _create_orbit(layout: SceneLayout, settings: _MotionSettings) -> Cameras:
    """A horizontal circle if the input cameras surround the target, or else a sweep over the arc that they cover.

    In a walk-through, it is a short sweep through the central camera.
    """
    if settings.amount >= 1 and _find_orbit_arc(layout, settings.target).is_full_circle:
        return _create_orbit_cameras(layout, settings, settings.angles / (2 * math.pi))
    low, high = settings.sweep_range
    return _create_orbit_cameras(layout, settings, settings.amount * (low + (high - low) * settings.eased_times))


def _create_orbit_cameras(layout: SceneLayout, settings: _MotionSettings, values: Tensor) -> Cameras:
    """Return cameras at (N, 1) `values`, in units of the sweep's angle from its middle."""
    offsets, arc = _select_orbit_offsets(layout, settings.target), _find_orbit_arc(layout, settings.target)
    heights = offsets @ layout.up
    radius = (offsets - heights[:, None] * layout.up).norm(dim=1).median()
    # Moving back keeps the photos' elevation. Moving in, to clear a wall, keeps their height.
    height = max(settings.distance_factor, 1) * heights.median()
    circle = settings.distance_factor * radius * arc.compute_directions(arc.sweep_angle * values)
    return layout.create_look_at_cameras(settings.target + height * layout.up + circle, settings.target)


def _create_spiral(layout: SceneLayout, settings: _MotionSettings) -> Cameras:
    """A closed spiral around the central camera, with radii set by the offsets of the nearest input cameras."""
    axes, centre = layout.central_camera.rotations[0], layout.central_camera.centres[0]
    offsets = (layout.input_cameras.centres - centre) @ axes.T
    nearest_offsets = offsets[offsets.norm(dim=1).argsort()[:6]]
    unit = layout.scene.space.unit
    radii = nearest_offsets.abs().mean(0).clamp(0.05 * unit * (len(nearest_offsets) == 1), 0.12 * unit)
    unit_spiral = torch.cat([(2 * settings.angles).cos(), (2 * settings.angles).sin(), settings.angles.sin()], 1)
    centre = settings.target.lerp(centre, settings.distance_factor)
    return layout.create_look_at_cameras(centre + (settings.amount * unit_spiral * radii) @ axes, settings.target)


def _create_dolly(layout: SceneLayout, settings: _MotionSettings) -> Cameras:
    """A straight move from the central camera towards the target, by 30% of the distance if `amount` is 1."""
    view_offset = settings.distance_factor * (settings.target - layout.central_camera.centres[0])
    direction = layout.compute_travel_direction(F.normalize(view_offset, dim=0))
    travel = (1 - 0.7**settings.amount) * view_offset.norm() * settings.eased_times * direction
    return layout.create_look_at_cameras(settings.target - view_offset + travel, settings.target + travel)


def _create_flythrough(layout: SceneLayout, settings: _MotionSettings) -> Cameras:
    """A spline through up to `_MAX_KEYFRAME_COUNT` input cameras, chosen by farthest-point sampling.

    Where a surface separates two of them, the spline follows other input cameras around it.
    """
    cameras = layout.input_cameras
    indices = sample_farthest_cameras(cameras, _MAX_KEYFRAME_COUNT)
    local_cameras = layout.scene.space.to_local_cameras(cameras[indices])
    order = _order_keyframes(compute_pose_distances(local_cameras, local_cameras).numpy())
    indices, is_clear = settings.obstacles.insert_detours(cameras, [indices[position] for position in order])
    if not is_clear:
        _logger.warning("Splatent: The path touches a wall or an object, because no photos lead around it.")
    keyframes = replace(cameras[indices], K=layout.central_camera.K.repeat(len(indices), 1, 1))
    times = settings.eased_times[:, 0].numpy() if settings.loop else np.linspace(0, 1, settings.frame_count)
    return interpolate_spline(layout, keyframes, min(settings.amount, 1) * times, np.zeros(len(keyframes)))


def _order_keyframes(distances: np.ndarray) -> list[int]:
    """Return the order in which to visit keyframes, given their (N, N) pose distances.

    The original order, which is usually the capture order, is kept unless it is at least 1.3 times as long as the open
    path that 2-opt finds.
    """
    original_order = list(range(len(distances)))
    padded = np.pad(distances, (0, 1))  # A dummy node at distance 0 turns the closed tour into an open path.
    tour, is_improved = [len(original_order), *original_order, len(original_order)], True
    while is_improved:
        is_improved = False
        for i in range(1, len(tour) - 2):
            for j in range(i + 1, len(tour) - 1):
                a, b, c, d = tour[i - 1], tour[i], tour[j], tour[j + 1]
                if padded[a, c] + padded[b, d] < padded[a, b] + padded[c, d] - 1e-9:
                    tour[i : j + 1], is_improved = tour[j : i - 1 : -1], True
    original_length = distances[original_order[:-1], original_order[1:]].sum()
    return original_order if original_length < 1.3 * padded[tour[:-1], tour[1:]].sum() else tour[1:-1]


MOTIONS: dict[str, Callable[[SceneLayout, _MotionSettings], Cameras]] = {
    "through": _create_flythrough,
    "orbit": _create_orbit,
    "spiral": _create_spiral,
    "dolly": _create_dolly,
}
