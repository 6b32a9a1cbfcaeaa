"""Colour grades: global edits that map each pixel's colour through one polynomial."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gaussians import SH_C0, convert_rgb_to_sh
from ..ops.images import to_float, to_uint8
from ..scene import Scene
from ..views import Views

_CELLS_PER_SIDE = 48
"""Cells along a frame's longer side. A grade is fitted to cell means, in which the VAE's errors average out."""
_OUTLIER_SCALES = (1.0, 0.3, 0.15, 0.08, 0.04, 0.02, 0.02, 0.02)
_LINEAR_RIDGE, _CURVE_RIDGE = 3e-6, 1e-5
"""Ridge penalties that keep the grade near the identity for colours that are absent from the frames."""
_MAX_CLIPPED_FRACTION = 0.1
_INLIER_ERROR, _MIN_INLIER_FRACTION = 0.03, 0.7
_MIN_SHIFT, _MIN_SHIFTED_FRACTION = 0.012, 0.4
_MAX_UNGRADED_FRACTION = 0.05
"""If a larger fraction of cells is unchanged where the grade predicts a change, the edit is local and not a grade."""


@dataclass(frozen=True, eq=False)
class Grade:
    coefficients: Tensor
    """(3, 13): the change of each channel, as a polynomial in the terms of `_expand_terms`."""

    def map_colours(self, colours: Tensor) -> Tensor:
        """Return the graded (3, ...) `colours`. Input and output are in 0..1."""
        return (colours + torch.tensordot(self.coefficients, _expand_terms(colours), 1)).clamp(0, 1)


def fit_grade(originals: list[Tensor], targets: list[Tensor], weights: list[Tensor]) -> Grade | None:
    """Fit a grade from (3, H, W) `originals` to `targets`, on the pixels whose (H, W) `weights` are 1.

    Returns None if the difference is negligible, or if a global grade does not explain it.
    """
    cells = torch.cat(list(map(_pool_cells, originals, targets, weights)), 1).double()
    terms, shifts, clipped_fractions = cells[:-1, cells[-1] > 0.99].split([13, 3, 3])
    if not terms.numel():
        return None
    ridge = torch.diag(terms.new_tensor([1e-9] + 3 * [_LINEAR_RIDGE] + 9 * [_CURVE_RIDGE])) * terms.shape[1]
    colours, errors = terms[1:4] + 0.5, torch.zeros_like(shifts[0])
    # Iteratively reweighted least squares with a shrinking Geman-McClure scale, so that local edits drop out.
    for scale in _OUTLIER_SCALES:
        cell_weights = (1 + (errors / scale).square()) ** -2 * (clipped_fractions < _MAX_CLIPPED_FRACTION).add(1e-2)
        weighted_terms = terms * cell_weights[:, None]
        coefficients = torch.linalg.solve(weighted_terms @ terms.T + ridge, weighted_terms @ shifts[..., None])[..., 0]
        predicted_shifts = (colours + coefficients @ terms).clamp(0, 1) - colours
        errors = (predicted_shifts - shifts).abs().amax(0)
    is_inlier = errors < _INLIER_ERROR
    is_ungraded = ~is_inlier & (shifts.abs().amax(0) < _MIN_SHIFT)
    is_shifted = predicted_shifts.abs().amax(0) > _MIN_SHIFT
    if (
        is_inlier.float().mean() < _MIN_INLIER_FRACTION
        or is_shifted.float().mean() < _MIN_SHIFTED_FRACTION
        or is_ungraded.float().mean() > _MAX_UNGRADED_FRACTION
    ):
        return None
    return Grade(coefficients.float())


def grade_scene(scene: Scene, grade: Grade) -> Scene:
    """Apply `grade` to the scene's photos, points and Gaussians. The result has no latents."""
    harmonics = scene.gaussians.colour_sh
    colours = (0.5 + SH_C0 * harmonics[:, 0]).T
    clamped = colours.clamp(0, 1)
    # View-dependent terms, and any excess beyond 0..1, are offsets: they take the grade's slope at mid grey.
    slope = torch.eye(3) + grade.coefficients[:, 1:4]
    graded_harmonics = harmonics @ slope.T
    graded_harmonics[:, :1] = convert_rgb_to_sh((grade.map_colours(clamped) + slope @ (colours - clamped)).T)
    gaussians = replace(scene.gaussians, colour_sh=graded_harmonics)
    return replace(scene, views=_grade_views(scene.views, grade), gaussians=gaussians, latent_features=None)


def _grade_views(views: Views, grade: Grade) -> Views:
    def grade_photo(index: int) -> Tensor:
        image = to_float(views.photos[index])
        return to_uint8(
            image.lerp(grade.map_colours(image), views.get_matte(index, image.device)[0])
        )  # Empty space stays white.

    return replace(
        views,
        photos=tuple(map(grade_photo, range(len(views)))),
        point_colours=to_uint8(grade.map_colours(views.point_colours.T / 255)),
        encoding=None,
        extra_views=views.extra_views and _grade_views(views.extra_views, grade),
    )


def _expand_terms(colours: Tensor) -> Tensor:
    """(13, ...): a constant, each channel's first three powers, and the products of two channels."""
    centred = colours - 0.5
    return torch.cat([torch.ones_like(centred[:1]), centred, centred**2, centred**3, centred * centred.roll(1, 0)])


def _pool_cells(original: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """(20, cells): the means of the terms, the change of colour, whether each channel clips, and the weight."""
    is_clipped = (target - 0.5).abs() > 0.49
    planes = torch.cat([_expand_terms(original), target - original, is_clipped, weight[None]])
    return F.avg_pool2d(planes, min(max(max(weight.shape) // _CELLS_PER_SIDE, 4), *weight.shape)).flatten(1)
