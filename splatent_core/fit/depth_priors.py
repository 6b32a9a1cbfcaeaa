"""Depth from a monocular model, aligned to each view's stereo and used where stereo cannot be trusted."""

import logging
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras
from ..ops.images import apply_box_blur, fill_holes
from .depth_fusion import find_depth_outliers
from .stereo import DisparityMaps

type DepthPriors = Mapping[str, Tensor]
"""(H, W) depth or inverse depth by view name, at any size, scale and offset. NaN is unknown."""

_MIN_TEXTURE_CONTRAST = 0.008
"""Stereo is not trusted where the local mean of a photo's absolute high-pass is below this: it matches at any depth."""
_MIN_TRUSTED_FRACTION = 0.02
_OUTLIER_SCALE, _ITERATION_COUNT = 0.1, 6
"""The relative disparity error that halves a pixel's weight in the alignment, and its reweighting passes."""
_MAX_MEDIAN_ERROR, _MIN_EXPLAINED_VARIATION = 0.25, 0.1
"""An aligned map is ignored if its median relative error is above the first value, or if it reduces the error of a
constant depth by less than the second fraction."""
_CORRECTION_WINDOW_SIZE = 15


def fuse_depth_priors(cameras: Cameras, images: Tensor, maps: DisparityMaps, priors: DepthPriors) -> DisparityMaps:
    """Replace the disparity of textureless, unreliable and outlier pixels by that of the aligned priors.

    `images` is (V, 3, H, W), at the size of `maps`. A view with no prior, or with one that contradicts its stereo, is
    unchanged.
    """
    grey = images.mean(1, keepdim=True)
    is_textured = apply_box_blur((grey - apply_box_blur(grey, 3)).abs(), 3) > _MIN_TEXTURE_CONTRAST
    is_trusted = maps.is_reliable & is_textured & ~find_depth_outliers(cameras, maps)
    disparity, is_reliable, ignored_names = maps.disparity.clone(), maps.is_reliable.clone(), []
    for index, name in enumerate(cameras.names):
        if name not in priors:
            continue
        values = F.interpolate(priors[name][None, None].float().cpu(), cameras.size[::-1], mode="nearest-exact")
        stereo, trusted = maps.disparity[index, None], is_trusted[index, None]
        if (aligned := _align_prior(values, stereo, trusted)) is None:
            ignored_names.append(name)
            continue
        disparity[index] = _correct_locally(aligned, stereo, trusted)[0]
        is_reliable[index] |= aligned[0].isfinite()
    if ignored_names:
        text = "Splatent: ignored %d depth maps that do not match the geometry of their photos, such as that of %s"
        logging.getLogger("splatent").warning(text, len(ignored_names), ignored_names[0])
    return DisparityMaps(disparity, is_reliable, maps.spacings)


def _align_prior(values: Tensor, stereo: Tensor, is_trusted: Tensor) -> Tensor | None:
    """Fit disparity as an affine function of `values` or their inverse, whichever is better. None if neither fits."""
    best_error, best = torch.inf, None
    for prior in values.reciprocal(), values:
        mask = is_trusted & prior.isfinite()
        if mask.float().mean() < _MIN_TRUSTED_FRACTION:
            continue
        prior, target = prior / prior[mask].abs().mean().clamp(min=1e-30), stereo[mask]
        basis, weights = (
            torch.stack([prior[mask], torch.ones_like(target)], 1) / target[:, None],
            torch.ones_like(target),
        )
        for _ in range(_ITERATION_COUNT):
            coefficients = ((basis.T * weights) @ basis).pinverse() @ (weights @ basis)
            errors = (basis @ coefficients - 1).abs()
            weights = 1 / (1 + (errors / _OUTLIER_SCALE) ** 2)
        constant_error = float((target.median() / target - 1).abs().median())
        error_limit = min(best_error, _MAX_MEDIAN_ERROR, (1 - _MIN_EXPLAINED_VARIATION) * constant_error)
        if coefficients[0] > 0 and (error := float(errors.median())) < error_limit:
            aligned = (coefficients[0] * prior + coefficients[1]).clamp(min=0.2 * float(target.min()))
            best_error, best = error, aligned.where(prior.isfinite(), torch.nan)
    return best


def _correct_locally(aligned: Tensor, stereo: Tensor, is_trusted: Tensor) -> Tensor:
    """Remove the prior's smooth error, and keep the trusted stereo that agrees with the result."""
    log_ratios = (stereo / aligned).log()
    is_trusted, log_ratios = is_trusted & log_ratios.isfinite(), log_ratios.nan_to_num(0)
    correction = torch.zeros_like(log_ratios)
    for scale in 2 * _OUTLIER_SCALE, _OUTLIER_SCALE / 2, _OUTLIER_SCALE / 4:
        weights = is_trusted / (1 + ((log_ratios - correction) / scale) ** 2) ** 2
        sums, coverage = apply_box_blur(torch.cat([log_ratios * weights, weights], 1), _CORRECTION_WINDOW_SIZE).split(
            1, 1
        )
        weight = (5 * coverage).clamp(0, 1)
        correction = fill_holes(sums / coverage.clamp(min=1e-6) * weight, weight, default_value=0)
    is_kept = is_trusted & ((log_ratios - correction).abs() < _OUTLIER_SCALE / 2)
    return torch.where(is_kept | aligned.isnan(), stereo, aligned * correction.exp())
