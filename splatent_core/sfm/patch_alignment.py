"""Drift correction for feature tracks, by alignment to each track's first patch (Shi and Tomasi 1994).

With frame-to-frame tracking, a point drifts along a surface whose orientation or scale changes, which biases the
poses. At each keyframe, the track's template is therefore aligned again under an affine warp, with the inverse
compositional method (Baker and Matthews 2004).
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_PATCH_RADIUS, _ITERATION_COUNT = 6, 4
_DAMPING = 0.02
"""Regularises the warp's linear terms, which some patches barely constrain, such as the scale of an ideal corner."""
_MIN_CORRELATION, _MAX_SHIFT_PIXELS = 0.9, 1.5
"""A template is resampled if its normalised correlation is too low or its alignment moves the point too far."""
_AXIS_OFFSETS = torch.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1.0)
_PATCH_OFFSETS = torch.stack(
    [*torch.meshgrid(_AXIS_OFFSETS, _AXIS_OFFSETS, indexing="xy"), torch.ones(len(_AXIS_OFFSETS), len(_AXIS_OFFSETS))]
).flatten(1)
"""(3, P) homogeneous offsets of a patch's pixels."""


class PatchAligner:
    """Stores a (P,) template and a (2, 3) affine warp, from patch offsets to image pixels, for each active track."""

    def __init__(self) -> None:
        self._track_ids = np.zeros(0, np.int64)
        self._templates, self._warps = torch.zeros(0, _PATCH_OFFSETS.shape[1]), torch.zeros(0, 2, 3)
        self._update_matrices = torch.zeros(0, 6, _PATCH_OFFSETS.shape[1])
        """(N, 6, P) Gauss-Newton matrices, which map a patch's residual to an update of its warp."""

    def align_points(
        self, grey: NDArray[np.float32], track_ids: NDArray[np.int64], points: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Return the drift-corrected (N, 2) `points` of a keyframe, whose (H, W) image is `grey`.

        `track_ids` must be ascending, so that tracks that start at this keyframe come last.
        """
        image, rows = torch.from_numpy(grey), torch.from_numpy(np.flatnonzero(np.isin(self._track_ids, track_ids)))
        warps = torch.cat([torch.eye(2).expand(len(points), 2, 2), torch.from_numpy(points)[..., None]], 2)
        templates, update_matrices, fitted_warps = self._templates[rows], self._update_matrices[rows], self._warps[rows]
        fitted_warps[..., 2] = warps[: len(rows), :, 2]
        for _ in range(_ITERATION_COUNT):
            samples = _normalize_patches(_sample_patches(image, fitted_warps))[0]
            update = (update_matrices @ (samples - templates)[..., None]).view(-1, 2, 3)
            fitted_warps = fitted_warps - fitted_warps[..., :2] @ update
        shifts = (fitted_warps[..., 2] - warps[: len(rows), :, 2]).norm(dim=1)
        is_valid = ((samples * templates).mean(1) > _MIN_CORRELATION) & (shifts < _MAX_SHIFT_PIXELS)
        is_aligned = F.pad(is_valid, (0, len(points) - len(rows)))
        self._templates, self._update_matrices = (
            old.new_empty(len(points), *old.shape[1:]) for old in (templates, update_matrices)
        )
        warps[is_aligned] = fitted_warps[is_valid]
        self._templates[is_aligned] = templates[is_valid]
        self._update_matrices[is_aligned] = update_matrices[is_valid]
        self._templates[~is_aligned], self._update_matrices[~is_aligned] = _create_templates(image, warps[~is_aligned])
        self._track_ids, self._warps = track_ids, warps
        return warps[..., 2].numpy().copy()


def _sample_patches(image: Tensor, warps: Tensor) -> Tensor:
    """Sample (N, P) patches from an (H, W) image through (N, 2, 3) affine warps."""
    grid = (warps @ _PATCH_OFFSETS).mT * (2 / torch.tensor(image.shape[::-1])) - 1
    return F.grid_sample(image[None, None], grid[None], "bilinear", "border", align_corners=False)[0, 0]


def _normalize_patches(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Return the patches at zero mean and unit variance, for exposure invariance, and their (N, 1) deviations."""
    patches = patches - patches.mean(1, keepdim=True)
    deviations = patches.square().mean(1, keepdim=True).sqrt() + 1e-3
    return patches / deviations, deviations


def _create_templates(image: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalised (N, P) patches at `warps` and their damped (N, 6, P) Gauss-Newton update matrices."""
    patches, deviations = _normalize_patches(_sample_patches(image, warps))
    offsets = F.pad(torch.eye(2)[..., None], (2, 0))
    gradients = torch.stack(
        [_sample_patches(image, warps + offset) - _sample_patches(image, warps - offset) for offset in offsets], 1
    )
    jacobians = (gradients[:, :, None] / (2 * deviations[..., None, None]) * _PATCH_OFFSETS).flatten(1, 2)
    jacobians = jacobians - jacobians.mean(2, keepdim=True)
    hessians = jacobians @ jacobians.mT
    mean_diagonals = hessians.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    damping = _DAMPING * mean_diagonals * torch.tensor([1.0, 1, 0] * 2).diag() + 1e-3 * torch.eye(6)
    return patches, torch.linalg.inv(hessians + damping) @ jacobians
