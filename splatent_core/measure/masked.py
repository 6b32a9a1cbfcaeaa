"""Image metrics that exclude masked pixels."""

import math

from torch import Tensor

from .metrics import Scorer, Scores


def score_valid_pixels(scorer: Scorer, image: Tensor, photo: Tensor, valid_mask: Tensor) -> Scores:
    """Score a (3, H, W) `image` against `photo`, weighted by an (H, W) `valid_mask` in 0..1.

    Each score derives from a spatial mean of errors, so masked pixels get zero error and the mean is rescaled.
    """
    fraction = float(valid_mask.mean())
    if fraction == 1:
        return scorer(image, photo)
    scores, fraction = scorer(image, image.to(photo).lerp(photo, valid_mask)), max(fraction, 1e-6)
    lpips = None if scores.lpips is None else scores.lpips / fraction
    return Scores(scores.psnr + 10 * math.log10(fraction), 1 - (1 - scores.ssim) / fraction, lpips)
