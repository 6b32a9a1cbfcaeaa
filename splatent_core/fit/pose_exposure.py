"""Per-view exposure and pose optimization during a fit."""

import torch
from torch import Tensor

from ..cameras import Cameras
from ..corrections import Corrections, apply_pose_offsets
from ..raster.reference.backend import Backend
from .adam import Adam

# How far the fit displaces cameras whose input poses are accurate, in units of the median scene depth: the limit for
# any one camera, and for the median camera.
_POSE_NOISE_THRESHOLD, _MEDIAN_POSE_NOISE_THRESHOLD = 4e-3, 1.5e-3
_OFFSET_SCALES = 1, 1, 1, 0.5, 0.5, 0.5
"""Learning rate multipliers for a pose offset: 3 for the rotation vector, then 3 for the translation."""


class PoseExposureOptimizer:
    """Learns an RGB gain and a 6-DoF pose offset for each of V views.

    The mean over the views is subtracted from both, so the scene keeps its coordinate frame and the mean exposure.
    """

    def __init__(self, view_count: int, device: torch.device) -> None:
        self._log_gains = torch.zeros(view_count, 3, device=device)
        self._offset_scales = torch.tensor(_OFFSET_SCALES, device=device).repeat(view_count, 1)
        """(V, 6) multipliers of the offsets. They are 0 for a camera that keeps its input pose."""
        self._offsets = Adam(torch.zeros(view_count, 6, device=device), betas=(0.5, 0.99), eps=1e-12, weight_decay=100)
        self.is_optimizing_poses = True

    @property
    def corrections(self) -> Corrections:
        return Corrections(self._log_gains - self._log_gains.mean(0), self.offsets)

    @property
    def state_tensors(self) -> list[Tensor]:
        """The tensors that a step modifies in place."""
        return [self._log_gains, *self._offsets.state_tensors]

    @property
    def offsets(self) -> Tensor:
        """(V, 6) rotation vectors and translations. They are differentiable while `is_optimizing_poses` is true."""
        values = self._offsets.values if self.is_optimizing_poses else self._offsets.values.detach()
        return (values - values.mean(0)) * self._offset_scales

    @property
    def gains(self) -> Tensor:
        """(V, 3) RGB gains, which multiply the render."""
        return (self._log_gains - self._log_gains.mean(0)).exp()

    def match_exposure(self, indices: Tensor, sums: Tensor) -> None:
        """Move the gains of the B views at `indices` towards the ratio of photo to render brightness.

        `sums` is (B, 2, 3): the RGB sums of the renders at the current gains, then of the photos.
        """
        rendered_sums, photo_sums = (sums + 1).unbind(1)
        self._log_gains.index_add_(0, indices, (photo_sums / rendered_sums).log().clamp(-0.2, 0.2), alpha=0.7)

    def freeze_accurate_poses(self, cameras: Cameras) -> None:
        """Reset and freeze the pose offsets that are below the noise thresholds.

        Accurate input poses score better than refined ones. Displacement is measured at a point one unit along the
        optical axis. If the median displacement exceeds its threshold, no pose is frozen.
        """
        look_at_points = cameras.centres + cameras.rotations[:, 2]
        corrected_cameras = apply_pose_offsets(cameras, self.offsets)
        displacements = (corrected_cameras.centres + corrected_cameras.rotations[:, 2] - look_at_points).norm(dim=1)
        is_movable = (displacements > _POSE_NOISE_THRESHOLD) | (displacements.median() > _MEDIAN_POSE_NOISE_THRESHOLD)
        self._offset_scales *= is_movable[:, None]
        self.is_optimizing_poses = bool(is_movable.any())

    def set_learning_rate(self, learning_rate: float) -> None:
        self._offsets.learning_rates.fill_(learning_rate)

    def step_poses(self, backend: Backend) -> None:
        self._offsets.step(backend)


class FixedCorrections:
    """A `PoseExposureOptimizer` substitute whose corrections are constant.

    Used when a fit continues with added views, because those were rendered with the scene's existing corrections.
    """

    is_optimizing_poses = False

    def __init__(self, corrections: Corrections, device: torch.device) -> None:
        self.gains, self.offsets = corrections.log_gains.exp().to(device), corrections.offsets.to(device, copy=True)
        self.state_tensors: list[Tensor] = []

    def match_exposure(self, indices: Tensor, sums: Tensor) -> None: ...

    def freeze_accurate_poses(self, cameras: Cameras) -> None: ...

    def set_learning_rate(self, learning_rate: float) -> None: ...

    def step_poses(self, backend: Backend) -> None: ...
