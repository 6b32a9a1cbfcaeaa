"""The Warp compositor, as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...cameras import Size
from ..reference.projection import Splats, composite_channel_groups
from .binning import TileLists, bin_records, get_tile_grid
from .composite_kernels import CHANNEL_COUNTS, KERNELS, TILE_PIXEL_COUNT
from .launch import launch_kernel
from .replay import BufferCapacity


def composite_splats(splats: Splats, features: Tensor, capacity: BufferCapacity | None = None) -> Tensor:
    """Alpha-composite (V, C, N) features into (V, C + 1, H, W) planes, with alpha last.

    Channels are zero-padded to a count that has a compiled kernel.
    """
    gaussians2d, tile_lists = splats.gaussians2d.mT, None

    def composite_group(group: Tensor) -> Tensor:
        nonlocal tile_lists
        padding = min(count for count in CHANNEL_COUNTS if count >= group.shape[1]) - group.shape[1]
        zeros = [group.new_zeros(()).expand(*splats.depths.shape, padding)] if padding else []
        records = torch.cat([gaussians2d, *zeros, group.mT], 2).contiguous()
        tile_lists = tile_lists or bin_records(records, splats.depths, splats.size, capacity)
        planes = composite_records(records, tile_lists, splats.size)
        return planes[:, padding:] if padding else planes

    return composite_channel_groups(composite_group, features, max(CHANNEL_COUNTS))


def composite_records(records: Tensor, tile_lists: TileLists, size: Size) -> Tensor:
    """(V, C + 1, H, W) planes from contiguous (V, N, 6 + C) records, where C is one of CHANNEL_COUNTS.

    A record is a splat's 2D mean, conic and opacity, followed by its features.
    """
    return _Composite.apply(records, tile_lists, size)


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, records: Tensor, tile_lists: TileLists, size: Size) -> Tensor:
        channel_count = records.shape[2] - 6
        planes = records.new_empty(len(records), channel_count + 1, size[1], size[0])
        forward_kernel, ctx.kernel = KERNELS[channel_count]
        ctx.dim = *get_tile_grid(len(records), size), TILE_PIXEL_COUNT
        launch_kernel(forward_kernel, ctx.dim, records.flatten(0, 1), *tile_lists, planes)
        ctx.save_for_backward(records, *tile_lists, planes)
        return planes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_planes: Tensor) -> tuple[Tensor, None, None]:
        records, *arguments = ctx.saved_tensors
        grad_records = torch.zeros_like(records)
        launch_kernel(ctx.kernel, ctx.dim, records.flatten(0, 1), *arguments, grad_planes, grad_records.flatten(0, 1))
        return grad_records, None, None
