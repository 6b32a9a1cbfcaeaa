"""Composing full-size frames from a low-resolution render and the warped detail of reference photos."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...cameras import Size
from ...ops.images import resize_images
from ...warping import reproject_pixels, sample_images

GAUSSIAN_COLOUR_WEIGHT = 0.7
"""The render's weight in a frame's low frequencies. The photos contribute the rest, and all high frequencies."""


class WarpLayer(NamedTuple):
    """One source image that is warped into one frame."""

    reference_index: int
    """The index along K into `Composition.weights` and `Composition.transfers`."""
    source: Tensor
    """From `Backend.prepare_source`: a photo minus GAUSSIAN_COLOUR_WEIGHT times the render from its camera."""
    factor: float
    """Multiplies the weights. The factors of one reference's mip levels sum to 1."""


class Composition(NamedTuple):
    """The inputs for F frames of K references each. `size` is the frames' (width, height), and no input is larger."""

    size: Size
    colour: Tensor
    """(F, 3, any, any) rendered RGB."""
    disparity: Tensor
    """(F, 1, ...), at the size of `colour`."""
    weights: Tensor
    """(F, K, h, w) blend weights."""
    fill: Tensor
    """(F, 4, h, w): the RGB that fills holes, and each pixel's coverage by references, in 0..1."""
    transfers: Tensor
    """(F, K, 3, 4) matrices from a full-size pixel's (x, y, 1, disparity) to homogeneous reference coordinates."""
    layers: list[list[WarpLayer]]
    """One list per frame."""
    gains: Tensor
    """(F, 3) exposure gains."""
    hole_threshold: float
    """Pixels whose coverage is below this are marked as holes."""


def compose_frames(composition: Composition) -> tuple[Tensor, Tensor, Tensor]:
    """(F, 3, H, W) images in 0..1, (F, H, W) hole masks and (F, H, W) disparity. Sources are sampled bicubically."""
    size = composition.size
    colours, disparity = resize_images(composition.colour, size, "bicubic"), resize_images(composition.disparity, size)
    images = colours.clone()
    for frame, layers in enumerate(composition.layers):
        for reference_index, source, factor in layers:
            positions = reproject_pixels(composition.transfers[frame, reference_index], disparity[frame])[0]
            warped = sample_images(source, positions[None], "bicubic")[0]
            detail = warped - (1 - GAUSSIAN_COLOUR_WEIGHT) * colours[frame]
            weights = resize_images(composition.weights[frame, reference_index][None, None], size)[0]
            images[frame].addcmul_(weights, factor * detail)
    fill, coverage = resize_images(composition.fill, size).split([3, 1], 1)
    images = torch.lerp(fill, images, coverage).mul_(composition.gains[..., None, None]).clamp_(0, 1)
    return images, (coverage[:, 0] < composition.hole_threshold).float(), disparity[:, 0]
