"""gsplat's CUDA kernels as a compositor."""

import torch
from gsplat import isect_offset_encode, isect_tiles, rasterize_to_pixels
from torch import Tensor

from ..reference.projection import Splats, composite_channel_groups

_TILE_SIZE = 16


def composite_splats(splats: Splats, features: Tensor) -> Tensor:
    width, height = splats.size
    tile_width, tile_height = -(-width // _TILE_SIZE), -(-height // _TILE_SIZE)
    means2d, conics, opacities = (part.contiguous() for part in splats.gaussians2d.mT.split([2, 3, 1], -1))
    radii = splats.compute_radii().mT.clamp(max=1 << 24).ceil().int().contiguous()
    _, isect_ids, flatten_ids = isect_tiles(means2d, radii, splats.depths.detach(), _TILE_SIZE, tile_width, tile_height)
    offsets = isect_offset_encode(isect_ids, len(features), tile_width, tile_height)

    def composite_group(group: Tensor) -> Tensor:
        values = group.mT.contiguous()
        planes = rasterize_to_pixels(
            means2d, conics, values, opacities[..., 0], width, height, _TILE_SIZE, offsets, flatten_ids
        )
        return torch.cat(planes, -1).permute(0, 3, 1, 2)

    return composite_channel_groups(composite_group, features)
