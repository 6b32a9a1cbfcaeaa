"""The reference compositor, in plain torch. It runs on any device."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .projection import MIN_ALPHA, Splats

_VALUES_PER_CHUNK = 1 << 26
_VALUES_PER_PAIR = 16
"""Temporary values per (splat, pixel) pair, not counting its features."""


def composite_splats(splats: Splats, features: Tensor) -> Tensor:
    """Alpha-composite (V, C, N) features into (V, C + 1, H, W) planes, with alpha last.

    The (splat, pixel) pairs are enumerated front to back, in chunks of bounded memory. Autograd gives the gradient.
    """
    view_count, channel_count, gaussian_count = features.shape
    width, height = splats.size
    gaussians2d = splats.gaussians2d.transpose(0, 1).flatten(1)
    flat_features = features.transpose(0, 1).flatten(1)

    box_origins, box_sizes = (part.transpose(0, 1).flatten(1) for part in splats.compute_bounding_boxes())
    areas = box_sizes[0] * box_sizes[1]
    order = splats.depths.flatten().argsort(stable=True)
    order = order[areas[order] > 0]

    def composite_chunk(chunk: Tensor, log_transmittance: Tensor) -> tuple[Tensor, Tensor]:
        """The features that the splats at indices `chunk` add, and the log transmittance behind them."""
        with torch.no_grad():
            chunk_areas = areas[chunk]
            box_index = torch.repeat_interleave(chunk_areas)
            box_starts = chunk_areas.cumsum(0) - chunk_areas
            box_offset = torch.arange(len(box_index), device=chunk_areas.device) - box_starts[box_index]
            splat = chunk[box_index]
            box_width = box_sizes[0, splat]
            x, y = box_origins[0, splat] + box_offset % box_width, box_origins[1, splat] + box_offset // box_width
            kept = (_compute_alphas(gaussians2d[:, splat], x, y) >= MIN_ALPHA).nonzero()[:, 0]
            pixel, pixel_order = (((splat // gaussian_count) * height + y) * width + x)[kept].sort(stable=True)
            splat = splat[kept[pixel_order]]
        alpha = _compute_alphas(gaussians2d.index_select(1, splat), pixel % width, pixel // width % height)
        log_attenuation = torch.log1p(-alpha)
        totals = torch.zeros_like(log_transmittance).index_add(0, pixel, log_attenuation)
        chunk_sums = _SegmentedExclusiveSum.apply(log_attenuation, pixel, len(totals))
        pair_log_transmittance = chunk_sums + log_transmittance.index_select(0, pixel)
        weighted = flat_features.index_select(1, splat) * (alpha * pair_log_transmittance.exp())
        return features.new_zeros(channel_count, len(totals)).index_add(1, pixel, weighted), log_transmittance + totals

    chunk_indices = areas[order].cumsum(0) // (_VALUES_PER_CHUNK // (_VALUES_PER_PAIR + channel_count))
    chunks = order.split(chunk_indices.unique_consecutive(return_counts=True)[1].tolist()) or (order,)
    image = features.new_zeros(channel_count, view_count * height * width)
    log_transmittance = features.new_zeros(view_count * height * width)
    for chunk in chunks:
        if len(chunks) > 1 and torch.is_grad_enabled():
            layer, log_transmittance = checkpoint(composite_chunk, chunk, log_transmittance, use_reentrant=False)
        else:
            layer, log_transmittance = composite_chunk(chunk, log_transmittance)
        image = image + layer
    return torch.cat([image, -log_transmittance.expm1()[None]]).view(-1, view_count, height, width).transpose(0, 1)


def _compute_alphas(gaussians2d: Tensor, column: Tensor, row: Tensor) -> Tensor:
    x, y, a, b, c, opacity = gaussians2d
    dx, dy = column + 0.5 - x, row + 0.5 - y
    return opacity * (-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy).exp()


class _SegmentedExclusiveSum(torch.autograd.Function):
    """For each (splat, pixel) pair, the sum of the earlier values at the same pixel. Pairs are sorted by pixel.

    The backward pass is explicit, because autograd's would propagate rounding errors from pixel to pixel, and those
    accumulate in large occluded splats.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, pixel: Tensor, pixel_count: int) -> Tensor:
        ctx.save_for_backward(pixel)
        ctx.pixel_count = pixel_count
        return _compute_exclusive_sums(values, pixel, pixel_count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (pixel,) = ctx.saved_tensors
        reversed_pixel = ctx.pixel_count - 1 - pixel.flip(0)
        return _compute_exclusive_sums(gradient.flip(0), reversed_pixel, ctx.pixel_count).flip(0), None, None


def _compute_exclusive_sums(values: Tensor, pixel: Tensor, pixel_count: int) -> Tensor:
    """Exclusive prefix sums of `values`, restarting for each `pixel`.

    One float32 cumulative sum over all pixels would lose precision, and MPS has no float64, so each pixel's total is
    subtracted at its last element.
    """
    if not len(values):
        return values
    segment_offsets = torch.searchsorted(pixel, torch.arange(pixel_count + 1, device=pixel.device))
    totals = values.new_zeros(pixel_count).index_add_(0, pixel, values)
    cancelled = values.index_add(0, (segment_offsets[1:] - 1).clamp_(min=0), totals, alpha=-1)
    prefix_sums = cancelled.cumsum(0).roll(1)
    prefix_sums[0] = 0
    return prefix_sums - prefix_sums.index_select(0, segment_offsets.index_select(0, pixel))
