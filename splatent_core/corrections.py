"""Per-view exposure and pose corrections, and their interpolation to new cameras."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .cameras import Cameras, build_pose_matrices, compute_pose_distances, sample_farthest_cameras
from .ops.rotations import convert_quaternions_to_matrices

_MAX_REGRESSION_VIEW_COUNT = 200
_EXPOSURE_NOISE_VARIANCE = 0.4
_MIN_EXPOSURE_LENGTH_SCALE, _SPACINGS_PER_LENGTH_SCALE = 0.25, 5


@dataclass(frozen=True, eq=False)
class Corrections:
    log_gains: Tensor
    """(V, 3) log exposure gains per RGB channel: photo = scene colour × exp(log_gains)."""
    offsets: Tensor
    """(V, 6) pose offsets in local space: a small rotation vector in radians, then a translation."""

    @classmethod
    def create_identity(cls, view_count: int) -> Corrections:
        return cls(torch.zeros(view_count, 3), torch.zeros(view_count, 6))

    def __getitem__(self, indices: list[int]) -> Corrections:
        return Corrections(self.log_gains[indices], self.offsets[indices])

    def __add__(self, other: Corrections) -> Corrections:
        """Concatenate along the view axis."""
        return Corrections(torch.cat([self.log_gains, other.log_gains]), torch.cat([self.offsets, other.offsets]))

    def compute_gains(self, device: torch.device) -> Tensor:
        """Return the (V, 3, 1, 1) linear exposure gains."""
        return self.log_gains.exp()[..., None, None].to(device)

    def apply_to_poses(self, local_cameras: Cameras) -> Cameras:
        return apply_pose_offsets(local_cameras, self.offsets)


def apply_pose_offsets(local_cameras: Cameras, offsets: Tensor) -> Cameras:
    """Rotate and translate the cameras by (V, 6) offsets, laid out as `Corrections.offsets`."""
    rotation_vectors, translations = offsets.to(local_cameras.K).split(3, 1)
    quaternions = torch.cat([torch.ones_like(rotation_vectors[:, :1]), rotation_vectors / 2], 1)
    rotations = local_cameras.rotations @ convert_quaternions_to_matrices(quaternions).permute(2, 0, 1)
    return replace(local_cameras, world_to_camera=build_pose_matrices(rotations, local_cameras.centres + translations))


class CorrectionInterpolator:
    """Predicts corrections for any camera by Gaussian process regression over pose distance to the input views.

    Auto-exposure depends on what the camera faces, and new views should reproduce that. Exposure drift between
    similar views would make a camera path flicker, so the exposure kernel's length scale is not fitted to the data.
    """

    def __init__(self, local_inputs: Cameras, corrections: Corrections) -> None:
        indices = sample_farthest_cameras(local_inputs, _MAX_REGRESSION_VIEW_COUNT)
        self._input_cameras = local_inputs[indices]
        distances = compute_pose_distances(self._input_cameras, self._input_cameras)
        length_scale = _choose_exposure_length_scale(self._input_cameras, distances)
        noise_variance = _EXPOSURE_NOISE_VARIANCE * max(len(indices) * length_scale**2 / 30, 1)
        noise_covariance = noise_variance * torch.eye(len(indices))
        exposure_weights = torch.linalg.solve(
            _evaluate_matern_kernel(distances, length_scale) + noise_covariance, corrections.log_gains[indices].double()
        )
        self._regressions = [
            (length_scale, exposure_weights),
            _fit_gaussian_process(distances, corrections.offsets[indices].double()),
        ]

    def interpolate_at(self, local_cameras: Cameras) -> Corrections:
        distances = compute_pose_distances(local_cameras, self._input_cameras)
        log_gains, offsets = (
            _evaluate_matern_kernel(distances, length_scale) @ weights for length_scale, weights in self._regressions
        )
        return Corrections(log_gains.float(), offsets.float())


def is_walk(local_cameras: Cameras) -> bool:
    """Whether the points that the cameras look at are spread over more than the typical depth, unlike an orbit's."""
    look_at_points = local_cameras.centres + local_cameras.rotations[:, 2]
    return bool(look_at_points.var(0, correction=0).sum() >= 1)


def _choose_exposure_length_scale(cameras: Cameras, distances: Tensor) -> float:
    """Return 1, the typical depth, or less for a densely sampled walk, which passes through differently lit places."""
    if not is_walk(cameras):
        return 1.0
    return min(max(_SPACINGS_PER_LENGTH_SCALE * _compute_spacing(distances), _MIN_EXPOSURE_LENGTH_SCALE), 1.0)


def _compute_spacing(distances: Tensor) -> float:
    """The median pose distance from a view to its nearest neighbour."""
    return float(distances.sort(1).values[:, :2].amax(1).median()) + 1e-6


def _evaluate_matern_kernel(distances: Tensor, length_scale: float) -> Tensor:
    """Evaluate the Matérn 3/2 covariance function."""
    return (1 + distances / length_scale) * (-distances / length_scale).exp()


def _fit_gaussian_process(distances: Tensor, values: Tensor) -> tuple[float, Tensor]:
    """Return the length scale and (V, D) weights with the lowest leave-one-out error, by grid search.

    `distances` is (V, V) and `values` is (V, D).
    """
    spacing = _compute_spacing(distances)
    candidates = []
    for length_scale in (spacing, 3 * spacing, 9 * spacing):
        eigenvalues, eigenvectors = torch.linalg.eigh(_evaluate_matern_kernel(distances, length_scale))
        for noise_variance in (0.003, 0.03, 0.3, 3, 300):
            inverse = eigenvectors / (eigenvalues.clamp(min=0) + noise_variance) @ eigenvectors.T
            weights = inverse @ values
            candidates.append((float((weights / inverse.diagonal()[:, None]).norm()), length_scale, weights))
    return min(candidates, key=lambda candidate: candidate[0])[1:]
