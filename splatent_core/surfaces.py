"""Tangent planes and depth edges of disparity (inverse depth) maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cameras import Cameras
from .ops.images import apply_box_blur, resize_images

_MAX_EDGE_MAP_PIXEL_COUNT = 130_000
"""Depth edges are detected at about the resolution at which Gaussians are fitted."""
_MIN_RELATIVE_STEP, _MIN_STEP_RATIO = 0.06, 0.65
"""Thresholds for a depth edge. The disparity range in a window must exceed the first fraction of the near disparity,
and the second fraction of the range in a window twice as wide. On a plane, the second ratio is 0.5.
"""
COLOUR_NOISE_VARIANCE = 0.004
"""The squared colour contrast below which disparity, rather than colour, decides the side of an edge."""
CONTRAST_CHANNEL, FAR_COLOUR_CHANNEL, NEAR_FRACTION_CHANNEL = 0, 3, 6
NEAR_DISPARITY_CHANNEL, FAR_DISPARITY_CHANNEL, IS_EDGE_CHANNEL = 7, 8, 9
"""The first channel of each field in the result of `find_depth_edges`."""


def compute_one_sided_differences(planes: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the (backward, forward) differences of (N, C, H, W) planes along x, then y. They are 0 at the border."""
    padded = F.pad(planes, (1, 1, 1, 1), "replicate")
    x_differences, y_differences = padded[..., 1:-1, :].diff(dim=-1), padded[..., 1:-1].diff(dim=-2)
    return [(x_differences[..., :-1], x_differences[..., 1:]), (y_differences[..., :-1, :], y_differences[..., 1:, :])]


def compute_tangent_planes(cameras: Cameras, disparity: Tensor) -> Tensor:
    """Return each pixel's world-space tangent plane as (N, 3, H, W), from (N, 1, H, W) disparity.

    A plane is the vector p with p · (point − camera centre) = 1, and its disparity is linear in pixel coordinates.
    Each axis uses the smaller one-sided difference (minmod), so that a depth edge is not taken for a steep surface.
    """
    slopes = [
        backward.clamp(forward.clamp(max=0), forward.clamp(min=0))
        for backward, forward in compute_one_sided_differences(disparity)
    ]
    x, y, _ = cameras.create_pixel_grid()
    pixel_space_planes = torch.cat([*slopes, disparity - slopes[0] * x - slopes[1] * y], 1)
    return torch.einsum("nji,njhw->nihw", cameras.projections[..., :3], pixel_space_planes)


def compute_norms(vectors: Tensor) -> Tensor:
    """Return the (..., 1, h, w) L2 norms of (..., 3, h, w) vectors. `torch.norm` is 20 times as slow on this axis."""
    return vectors.square().sum(-3, keepdim=True).sqrt()


def snap_to_edges(disparity: Tensor, image: Tensor) -> Tensor:
    """Sharpen the blurred depth edges of (N, 1, H, W) disparity, guided by an (N, 3, H, W) image.

    Each edge pixel takes the near or the far disparity, according to which side its colour is closer to.
    """
    (height, width), edges = disparity.shape[-2:], find_depth_edges(disparity, image)
    smooth_channels = resize_images(edges[:, :NEAR_DISPARITY_CHANNEL], (width, height))
    contrast, far_colour, near_fraction = smooth_channels.split([3, 3, 1], 1)
    near, far, is_edge = F.interpolate(edges[:, NEAR_DISPARITY_CHANNEL:], (height, width)).split(1, 1)
    colour_score = ((image - far_colour - contrast / 2) * contrast).sum(1, keepdim=True)
    near_score = colour_score + COLOUR_NOISE_VARIANCE * (near_fraction - 0.5)
    return torch.where(is_edge > 0, torch.where(near_score > 0, near, far), disparity)


def find_depth_edges(disparity: Tensor, image: Tensor) -> Tensor:
    """Return (N, 10, h, w) channels that describe both sides of each depth edge, at reduced resolution.

    The channels are near colour minus far colour (3), far colour (3), the disparity as a fraction from far to near,
    near disparity, far disparity, and the edge mask.
    """
    height, width = disparity.shape[-2:]
    scale = min((_MAX_EDGE_MAP_PIXEL_COUNT / (width * height)) ** 0.5, 1)
    small_disparity, colour = (
        resize_images(planes, (max(round(width * scale), 1), max(round(height * scale), 1)))
        for planes in (disparity, image)
    )
    extremes = dilate_images(torch.cat([small_disparity, -small_disparity], 1), 2)
    step, wide_step = extremes.sum(1, keepdim=True), dilate_images(extremes, 2).sum(1, keepdim=True)
    near, far = extremes[:, :1], -extremes[:, 1:]
    is_edge = (step > _MIN_RELATIVE_STEP * near) & (step > _MIN_STEP_RATIO * wide_step)
    near_fraction = (small_disparity - far) / step.clamp(min=1e-9)
    side_colours = []
    for fraction in (near_fraction, 1 - near_fraction):
        weight = is_edge * fraction**4 + 1e-6
        sums = apply_box_blur(torch.cat([colour * weight, weight], 1), 7)
        side_colours.append(sums[:, :3] / sums[:, 3:])
    return torch.cat([side_colours[0] - side_colours[1], side_colours[1], near_fraction, near, far, is_edge], 1)


def dilate_images(planes: Tensor, radius: int) -> Tensor:
    """Apply a square maximum filter of `radius` pixels. On a CPU, shifted maxima are much faster than pooling."""
    if not planes.is_cpu:
        return F.max_pool2d(planes, 2 * radius + 1, 1, radius)
    for axis, padding in ((-1, (radius, radius, 0, 0)), (-2, (0, 0, radius, radius))):
        length, padded = planes.shape[axis], F.pad(planes, padding, value=-torch.inf)
        for shift in range(2 * radius + 1):
            planes = planes.maximum(padded.narrow(axis, shift, length))
    return planes
