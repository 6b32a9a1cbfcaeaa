"""Change detection between rendered frames and their edits: one global colour grade, and a mask per frame."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..frames import Frame
from ..ops.images import apply_box_blur, fill_holes
from ..progress import Progress, map_progress_range, track_progress
from ..surfaces import dilate_images
from ..vae import Vae
from .grade import Grade, fit_grade

_FINE_THRESHOLD, _FINE_WINDOW = 0.1, 5
_COARSE_THRESHOLD, _COARSE_WINDOW = 0.035, 15
"""A pixel is changed if a channel's mean residual over either window (in pixels) exceeds that window's threshold.

The VAE's errors average out over the coarse window, which allows its lower threshold.
"""
_DILATION_RADIUS = 2
_WHOLE_FRAME_FRACTION = 0.3
"""If more than this fraction of a frame is changed after grading, its mask covers the whole frame."""
_HOLE_GREY = 0.5


class Changes(NamedTuple):
    grade: Grade | None
    masks: Tensor
    """(N, H, W) in 0..1: the changes that `grade` does not explain."""
    images: list[Tensor]
    """The (3, H, W) edited frames. Holes that still have the grey fill are inpainted."""


def find_changes(images: list[Tensor], frames: list[Frame], vae: Vae, progress: Progress) -> Changes:
    """Compare rendered `frames` with `images`, their (3, H, W) edited and decoded versions.

    The frames are encoded and decoded too, so that the VAE's reconstruction error cancels.
    """
    originals = [_match_hole_fill(frame, image, None) for frame, image in zip(frames, images, strict=True)]
    holes = [frame.holes.cpu() for frame in frames]
    weights = [
        (1 - hole) * (1 if frame.alpha is None else frame.alpha.cpu())
        for frame, hole in zip(frames, holes, strict=True)
    ]

    def compute_residuals(expected: list[Tensor], progress: Progress) -> list[Tensor]:
        pairs = zip(track_progress(images, progress), expected, strict=True)
        return [image - vae.decode(vae.encode(prediction[None]))[0] for image, prediction in pairs]

    residuals = compute_residuals(originals, map_progress_range(progress, 0, 0.5))
    if grade := fit_grade(originals, list(map(torch.add, originals, residuals)), weights):
        # A VAE does not commute with a grade, so the comparison is repeated with graded frames.
        originals = [_match_hole_fill(frame, image, grade) for frame, image in zip(frames, images, strict=True)]
        graded = list(map(grade.map_colours, originals))
        residuals = compute_residuals(graded, map_progress_range(progress, 0.5, 1))
        grade = fit_grade(originals, list(map(torch.add, graded, residuals)), weights) or grade
        # Empty space is neither graded nor edited.
        residuals = [
            residual if frame.alpha is None else residual * weight
            for residual, frame, weight in zip(residuals, frames, weights, strict=True)
        ]
    regions = list(map(_find_changed_region, residuals))
    masks = [
        torch.ones_like(region)
        if region.mean() > _WHOLE_FRAME_FRACTION
        else apply_box_blur(dilate_images(region, _DILATION_RADIUS), 3)
        for region in regions
    ]
    filled_images = [
        image if torch.equal(original, frame.image.cpu()) else _fill_region(image, hole * (1 - region))
        for image, original, frame, hole, region in zip(images, originals, frames, holes, regions, strict=True)
    ]
    return Changes(grade, torch.stack(masks), filled_images)


def _fill_region(image: Tensor, region: Tensor) -> Tensor:
    """Inpaint the (H, W) `region` of a (3, H, W) image from the surrounding pixels."""
    is_known = 1 - dilate_images(region, _DILATION_RADIUS)[None, None]
    return fill_holes(image * is_known, is_known)[0]


def _match_hole_fill(frame: Frame, edited: Tensor, grade: Grade | None) -> Tensor:
    """Return the frame's image with smooth or grey holes, whichever is closer to `edited` after `grade`."""
    smooth = frame.image.cpu()
    grey = smooth.lerp(smooth.new_tensor(_HOLE_GREY), frame.holes.cpu())
    return min(
        (smooth, grey), key=lambda fill: float(((grade.map_colours(fill) if grade else fill) - edited).abs().sum())
    )


def _find_changed_region(residual: Tensor) -> Tensor:
    """Threshold a (3, H, W) residual into an (H, W) float mask of 0 and 1."""
    is_strong = apply_box_blur(residual, _FINE_WINDOW).abs().amax(0) > _FINE_THRESHOLD
    # Strong changes are excluded from the coarse window, which would dilate them.
    remainder = residual * (1 - dilate_images(is_strong.float(), _DILATION_RADIUS))
    return (is_strong | (apply_box_blur(remainder, _COARSE_WINDOW).abs().amax(0) > _COARSE_THRESHOLD)).float()
