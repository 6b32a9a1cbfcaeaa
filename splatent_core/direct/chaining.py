"""Joins a move to the path before it, so that the camera keeps its speed.

A twist is a (7,) change between two cameras, in the first one's axes: a rotation vector, the translation part of the
screw motion in typical scene depths, and the logarithm of the focal length ratio. An orbit, a pan or a straight move at
a constant speed has the same twist in every frame, however large its steps are.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, LocalSpace
from ..ops.rotations import convert_matrices_to_rotvecs
from .framing import scale_focal_length

_TRANSITION_FRAME_COUNT, _MAX_OVERSHOOT = 12, 0.06
"""A move blends from the previous velocity to its own over at most this many frames, and over fewer if it would
otherwise leave its course by more than this, in radians or typical scene depths.
"""
_MAX_SLOPE = 2
"""The largest speed at a move's start or end, relative to its mean speed."""
_EASE_OUT_SPEED_RATIO = 0.8
"""A move eases out if its last step is shorter than this fraction of its mean step."""


@dataclass(frozen=True, eq=False)
class RetimableCameras(Cameras):
    """A path whose last move may be retimed. A slice of it is plain `Cameras`, and keeps its timing."""

    last_move_index: int = 0
    """The index of the camera that the last move starts at."""


def mark_retimable(cameras: Cameras, last_move_index: int = 0) -> RetimableCameras:
    return RetimableCameras(cameras.names, cameras.sizes, cameras.K, cameras.world_to_camera, last_move_index)


def compute_eased_times(step_count: int, start_slope: float, end_slope: float) -> Tensor:
    """Return (`step_count` + 1, 1) times from 0 to 1, on the cubic with these slopes at its ends."""
    t = torch.linspace(0, 1, step_count + 1, dtype=torch.float64)[:, None]
    return t * t * (3 - 2 * t) + t * (1 - t) * (start_slope * (1 - t) - end_slope * t)


def match_join_speed(previous: Cameras, move: Cameras, space: LocalSpace) -> tuple[Cameras, float]:
    """Return `previous` without its ease-out, if it is retimable, and the slope at which `move` should start.

    `move` starts at the last camera of `previous`, at a constant speed. The speed at the join falls to 0 as the move
    turns back on the path, so that a reversal does not overshoot.
    """
    start_index = previous.last_move_index if isinstance(previous, RetimableCameras) else len(previous) - 2
    twists = _compute_twists(previous[range(start_index, len(previous))], space)
    speeds, (move_twist,) = twists.norm(dim=1), _compute_twists(move[range(2)], space)
    mean_speed, end_speed, move_speed = float(speeds.mean()), float(speeds[-1]), float(move_twist.norm())
    if min(mean_speed, move_speed) < 1e-9:
        return previous, 0
    alignment = float((1 + F.cosine_similarity(twists[-1], move_twist, 0, 1e-12)).clamp(0, 1))
    join_speed = alignment * 2 * mean_speed * move_speed / (mean_speed + move_speed)
    if len(speeds) > 2 and end_speed < min(_EASE_OUT_SPEED_RATIO * mean_speed, join_speed):
        return _retime_last_move(previous, twists, join_speed, space), join_speed / move_speed
    return previous, min(alignment * end_speed / move_speed, _MAX_SLOPE)


def _retime_last_move(path: Cameras, twists: Tensor, end_speed: float, space: LocalSpace) -> Cameras:
    """Slide the cameras of the last move, which has `twists`, along its course so that it ends at `end_speed`.

    Its first step is kept, because that joins it to the move before.
    """
    start_index, speeds = len(path) - 1 - len(twists), twists.norm(dim=1)
    distances = F.pad(speeds[1:].cumsum(0), (1, 0))
    slopes = (speeds.new_tensor([speeds[0], end_speed]) / speeds[1:].mean()).clamp(max=_MAX_SLOPE)
    new_distances = distances[-1] * compute_eased_times(len(speeds) - 1, *slopes.tolist())[1:-1, 0]
    indices = torch.searchsorted(distances, new_distances).clamp(1, len(speeds) - 1)
    fractions = (new_distances - distances[indices - 1]) / speeds[indices].clamp(min=1e-12)
    retimed = _apply_twists(path[(start_index + indices).tolist()], fractions[:, None] * twists[indices], space)
    return Cameras.concatenate([path[range(start_index + 2)], retimed, path[-1]])


def blend_join_velocity(previous: Cameras, move: Cameras, space: LocalSpace) -> Cameras:
    """Offset the first cameras of `move` so that it starts with the final velocity of `previous`."""
    previous_twist, move_twist = _compute_twists(Cameras.concatenate([previous[-2], move[range(2)]]), space)
    difference = previous_twist - move_twist
    # The weights peak at 4/27 of the transition's length.
    length = min(_TRANSITION_FRAME_COUNT, len(move) - 1, 27 / 4 * _MAX_OVERSHOOT / float(difference.norm() + 1e-12))
    frame_indices = torch.arange(min(len(move), _TRANSITION_FRAME_COUNT), dtype=torch.float64)[:, None]
    weights = frame_indices * (1 - frame_indices / length).clamp(min=0) ** 2
    blended = _apply_twists(move[range(len(weights))], weights * difference, space)
    return (
        blended if len(blended) == len(move) else Cameras.concatenate([blended, move[range(len(blended), len(move))]])
    )


def _compute_twists(path: Cameras, space: LocalSpace) -> Tensor:
    """Return the (N - 1, 7) twists between consecutive cameras."""
    rotations, centres = path.rotations, space.to_local_points(path.centres)
    rotvecs = convert_matrices_to_rotvecs(rotations[:-1] @ rotations[1:].mT)
    translations = torch.linalg.solve(_integrate_rotations(rotvecs)[1], rotations[:-1] @ centres.diff(dim=0)[..., None])
    return torch.cat([rotvecs, translations[..., 0], path.K[:, 0, :1].log().diff(dim=0)], 1)


def _apply_twists(cameras: Cameras, twists: Tensor, space: LocalSpace) -> Cameras:
    rotvecs, translations, log_zooms = twists.split([3, 3, 1], 1)
    rotations, integrals = _integrate_rotations(rotvecs)
    centres = cameras.centres + space.unit * (cameras.rotations.mT @ integrals @ translations[..., None])[..., 0]
    cameras = scale_focal_length(cameras, log_zooms.exp()[..., None])
    return cameras.replace_poses(rotations.mT @ cameras.rotations, centres)


def _integrate_rotations(rotvecs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, 3, 3) rotation matrices of `rotvecs`, and the mean of each over the rotation from the identity."""
    identity = torch.eye(3, dtype=rotvecs.dtype).expand(len(rotvecs), 3, 3)
    generators = torch.cat([torch.linalg.cross(identity, rotvecs[:, None]), identity], 2)
    rotations, integrals = torch.linalg.matrix_exp(F.pad(generators, (0, 0, 0, 3)))[:, :3].split(3, 2)
    return rotations, integrals
