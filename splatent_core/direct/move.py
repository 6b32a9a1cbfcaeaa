"""Parametric camera moves: any combination of orbit, push, truck, pedestal, pan, tilt, roll and zoom."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..ops.rotations import convert_rotvecs_to_matrices
from ..scene import Scene
from .chaining import blend_join_velocity, compute_eased_times, mark_retimable, match_join_speed
from .composition import Composition
from .framing import Framing, scale_focal_length, validate_frame_count
from .obstacles import Obstacles
from .scene_layout import SceneLayout, estimate_scene_layout
from .subject_hull import SubjectHull

EASINGS = {"ease in and out": (0.0, 0.0), "ease in": (0.0, 2.0), "ease out": (2.0, 0.0), "linear": (1.0, 1.0)}
"""The speed at the start and at the end of a move, relative to its mean speed."""
_MAX_AIMED_PUSH = 0.7
"""Beyond this `push`, the camera may reach or pass the subject, and no longer turns to follow it."""
_PROBE_COUNT = 256
"""The number of positions along a move that are joined by segments and tested for collisions."""
_MAX_DISTANCE = 1_000
"""From the subject, in typical scene depths. Chained moves multiply the distance, and would overflow float32."""
_MIN_FOCAL_RATIO, _MAX_FOCAL_RATIO = 0.01, 1_000
"""Limits of the focal length divided by the frame's longer side."""


@dataclass(frozen=True)
class Move:
    """Total displacements over a move. Positive values go right, up and forward.

    Angles (`orbit`, `elevation`, `pan`, `tilt`, `roll`) are in degrees. Translations (`push`, `truck`, `pedestal`) are
    in units of the distance from the camera to the subject.
    """

    orbit: float = 0
    elevation: float = 0
    push: float = 0
    truck: float = 0
    pedestal: float = 0
    pan: float = 0
    tilt: float = 0
    roll: float = 0
    """Clockwise, as seen from behind the camera."""
    zoom: float = 1
    """Multiplies the focal length. At 1 − `push`, the subject keeps its size in the image (a dolly zoom)."""
    easing: str = "ease in and out"
    avoid_collisions: bool = True
    """Whether the move ends early, with a logged warning, if it would hit a surface."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "easing" and not math.isfinite(value):
                raise SplatentError(f"`{name}` is {value}, but must be a finite number.")
        if self.zoom <= 0:
            raise SplatentError(f"`zoom` is {self.zoom}, but must be above 0.")
        if self.easing not in EASINGS:
            raise SplatentError(f"Unknown `easing` {self.easing!r}. Expected one of: {', '.join(EASINGS)}.")

    def compute_magnifications(self, t: Tensor) -> Tensor:
        """Return the subject's size in the image at times `t` in 0..1, relative to its size at 0."""
        return (1 + (self.zoom - 1) * t) / (1 - (self.push * t).clamp(max=_MAX_AIMED_PUSH))


def camera_move(
    scene: Scene, move: Move, frames: int, start: int | Cameras = 0, framing: Framing | None = None
) -> Cameras:
    """Return the cameras of `move`, in world space.

    If `start` is an int, the path has `frames` cameras and begins at the captured view with that index. If it is a
    path, `frames` cameras are appended to it, and `framing` applies to both. The camera keeps its speed at the join,
    which may retime the path's last move. With a video model in `framing`, the total is rounded up to 4n + 1.
    """
    layout, framing, input_cameras = estimate_scene_layout(scene), framing or Framing(), scene.views.captured_cameras
    if isinstance(start, int) and not -len(input_cameras) <= start < len(input_cameras):
        raise SplatentError(f"There is no view {start}. The scene has views 0 to {len(input_cameras) - 1}.")
    total_count = frames if isinstance(start, int) else len(start) + frames
    total_count += -framing.count_excess_frames(total_count) % 4
    validate_frame_count(total_count)
    composition = Composition.from_layout(layout)
    previous = _reframe_path(input_cameras[start] if isinstance(start, int) else start, composition, framing, move)
    course = _Course(layout, None if composition is None else composition.subject, previous[-1], move)
    step_count = total_count - len(previous)
    obstacles = Obstacles(scene) if move.avoid_collisions else None
    fraction = 1 if obstacles is None else course.find_clear_fraction(obstacles)
    start_slope, end_slope = EASINGS[move.easing]
    is_joined = len(previous) > 1 and step_count > 0
    if is_joined and move.easing != "ease in":
        first_step = course.create_cameras(fraction / step_count * compute_eased_times(1, 1, 1))
        previous, join_slope = match_join_speed(previous, first_step, scene.space)
        start_slope = start_slope if move.easing == "linear" else join_slope
    cameras = course.create_cameras(fraction * compute_eased_times(step_count, start_slope, end_slope))
    course.validate_limits(cameras)
    if is_joined:
        blended = blend_join_velocity(previous, cameras, scene.space)
        cameras = blended if obstacles is None or obstacles.find_clear_fraction(blended.centres) == 1 else cameras
    path = Cameras.from_poses(
        torch.cat([previous.rotations, cameras.rotations[1:]]),
        torch.cat([previous.centres, cameras.centres[1:]]),
        previous.K[0],
        previous.size,
    )
    path = replace(path, K=torch.cat([previous.K, cameras.K[1:]]))
    return mark_retimable(path, len(previous) - 1) if fraction == 1 else path  # A move must slow down before a wall.


def _reframe_path(path: Cameras, composition: Composition | None, framing: Framing, move: Move) -> Cameras:
    """Return `path` with `framing`. Its `fov` is the first camera's, so that a zoom along the path is kept."""
    if composition is None:
        reframed = framing.reframe_cameras(path)
    else:
        reframed = composition.reframe_cameras(path, framing, float(move.compute_magnifications(torch.ones(1))))
    if framing.fov:
        reframed = scale_focal_length(reframed, path.K[:, :1, :1] / path.K[0, 0, 0])
    return replace(path, sizes=reframed.sizes, K=reframed.K, world_to_camera=reframed.world_to_camera)


@dataclass(frozen=True, eq=False)
class _Course:
    """The cameras of `move` from the camera `start`, at (N, 1) times `t` that rise from 0 to at most 1."""

    layout: SceneLayout
    subject: SubjectHull | None
    start: Cameras
    move: Move

    def create_cameras(self, t: Tensor) -> Cameras:
        """The subject stays in the frame, unless `truck`, `pedestal`, `pan` or `tilt` takes it out."""
        move, cameras = self.move, self._create_unaimed_cameras(self.move, t)
        if self.subject is not None and self._sees_subject:
            aimed_move = replace(move, truck=0, pedestal=0, pan=0, tilt=0, roll=0)
            aimed = self._create_unaimed_cameras(aimed_move, t, _MAX_AIMED_PUSH)
            turn = self.subject.track_subject(aimed, move.compute_magnifications(t)).rotations @ aimed.rotations.mT
            cameras = cameras.replace_poses(turn @ cameras.rotations, cameras.centres)
        return cameras

    def find_clear_fraction(self, obstacles: Obstacles) -> float:
        """Return the fraction of the move that the camera can make before it comes too close to a surface."""
        centres = self._create_unaimed_cameras(self.move, compute_eased_times(_PROBE_COUNT - 1, 1, 1)).centres
        if not self._compute_max_distance(centres) <= _MAX_DISTANCE:
            return 1  # `validate_limits` rejects this move.
        fraction = obstacles.find_clear_fraction(centres)
        if fraction < 1:
            message = (
                "Splatent: The move stops at %d%%, before a wall or an object. Turn `avoid_collisions` off to go on."
            )
            logging.getLogger("splatent").warning(message, 100 * fraction)
        return fraction

    def validate_limits(self, cameras: Cameras) -> None:
        distance, focal_ratio = self._compute_max_distance(cameras.centres), cameras.K[-1, 0, 0] / max(cameras.size)
        if not distance <= _MAX_DISTANCE:
            raise SplatentError(
                f"This move goes {distance:,.0f} times as far from the subject as the photos are, past the limit of "
                f"{_MAX_DISTANCE:,}. Lower `push`, `truck` or `pedestal`: chained moves multiply."
            )
        if not _MIN_FOCAL_RATIO <= focal_ratio <= _MAX_FOCAL_RATIO:
            raise SplatentError(
                f"`zoom` takes the focal length to {focal_ratio:.3g} times the frame's side, outside "
                f"{_MIN_FOCAL_RATIO} to {_MAX_FOCAL_RATIO:,}. Bring it nearer 1: chained zooms multiply."
            )

    @cached_property
    def _subject_centre(self) -> Tensor:
        if self.subject is not None:
            return self.subject.centre
        if self.layout.is_walk_through:
            return self.start.centres[0] + self.layout.scene.space.unit * self.start.rotations[0, 2]
        return self.layout.pivot

    @cached_property
    def _sees_subject(self) -> bool:
        return self.subject is not None and bool(self.subject.compute_visibilities(self.start) == 1)

    def _compute_max_distance(self, centres: Tensor) -> float:
        return float((centres - self._subject_centre).norm(dim=1).max()) / self.layout.scene.space.unit

    def _create_unaimed_cameras(self, move: Move, t: Tensor, max_push: float = math.inf) -> Cameras:
        (right, _, forward), up, radians = self.start.rotations[0], self.layout.up, t.deg2rad()
        offset = self.start.centres[0] - self._subject_centre
        # `push` goes towards a subject that is in the frame, and otherwise along the optical axis.
        push_direction = (
            -F.normalize(offset, dim=0) if self._sees_subject else self.layout.compute_travel_direction(forward)
        )
        horizontal_right = F.normalize(right - (right @ up) * up, dim=0)
        elevation_rotations = convert_rotvecs_to_matrices(-horizontal_right * move.elevation * radians)
        orbit_rotations = convert_rotvecs_to_matrices(up * move.orbit * radians) @ elevation_rotations
        translations = (move.push * t).clamp(max=max_push) * push_direction
        translations = offset.norm() * (translations + t * (move.truck * horizontal_right + move.pedestal * up))
        aim_rotations = (
            convert_rotvecs_to_matrices(-up * move.pan * radians)
            @ convert_rotvecs_to_matrices(right * move.tilt * radians)
            @ convert_rotvecs_to_matrices(forward * move.roll * radians)
        )
        centres = self._subject_centre + (orbit_rotations @ (offset + translations)[..., None])[..., 0]
        rotations = self.start.rotations @ (orbit_rotations @ aim_rotations).mT
        cameras = Cameras.from_poses(rotations, centres, self.start.K[0], self.start.size)
        return scale_focal_length(cameras, 1 + (move.zoom - 1) * t[..., None])
