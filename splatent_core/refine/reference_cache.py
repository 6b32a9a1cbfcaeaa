"""A cache of the per-photo images that Reference Refine samples, computed on demand."""

from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.images import resize_images
from ..raster.reference.warp import GAUSSIAN_COLOUR_WEIGHT
from ..splat import Splatter
from ..surfaces import dilate_images
from ..warping import UNIT_SIZE
from .blend_inputs import BLEND_PIXEL_COUNT, create_guides
from .reference_selection import MAX_REFERENCE_COUNT

type DetailKey = tuple[int, int]
"""An input view's index and a mip level. Each level halves the width and height."""

_SPARE_ENTRY_COUNT = MAX_REFERENCE_COUNT
"""Each cache keeps this many entries in addition to those of the latest request."""


class _CoarseView(NamedTuple):
    colour: Tensor
    """(3, h, w): the Gaussians rendered from an input camera."""
    alpha: Tensor
    guide: Tensor


def encode_alpha(alpha: Tensor) -> Tensor:
    """Map alpha to the middle of 0..1, where composing frames does not clamp its overshoot."""
    return 0.25 + 0.5 * alpha


def decode_alpha(values: Tensor) -> Tensor:
    return 2 * values - 0.5


class ReferenceCache:
    """LRU caches of guide images and detail pyramids, so that memory does not grow with the number of views."""

    def __init__(self, splatter: Splatter) -> None:
        inputs, self._splatter = splatter.input_cameras, splatter
        self.unit_cameras = inputs.resize_to([UNIT_SIZE] * len(inputs))
        self._guide_size = inputs.scale_resolution(inputs.compute_downscale_factor(BLEND_PIXEL_COUNT)).most_common_size
        self._views: OrderedDict[int, _CoarseView] = OrderedDict()
        self._pyramids: OrderedDict[int, list[list[Tensor]]] = OrderedDict()

    def get_guides(self, indices: list[int]) -> Tensor:
        """Return (N, h, w, GUIDE_CHANNELS) guide images (disparity, RGB, valid mask, alpha) for unique `indices`."""
        return torch.stack([view.guide for view in self._get_views(indices).values()])

    def get_details(self, keys: Collection[DetailKey]) -> dict[DetailKey, list[Tensor]]:
        """Return each key's detail images, in the backend's sampling layout: of the colour, and of any cut-out's alpha.

        A detail image is the exposure-corrected photo minus GAUSSIAN_COLOUR_WEIGHT times the Gaussians' render.
        """
        splatter, max_levels = self._splatter, dict(sorted(keys))
        missing = [index for index, level in max_levels.items() if level >= len(self._pyramids.get(index, ()))]
        views = self._get_views(missing, should_evict=False)

        def create_pyramid(index: int) -> list[list[Tensor]]:
            photo = splatter.scene.views.get_image(index, splatter.backend.device)[None] / splatter.input_gains[index]
            coarse = resize_images(views[index].colour[None], splatter.input_cameras.sizes[index], "bicubic")
            levels = [photo.sub_(coarse, alpha=GAUSSIAN_COLOUR_WEIGHT)]
            if splatter.scene.views.has_transparent_background:
                alpha = encode_alpha(splatter.scene.views.get_matte(index, photo.device)[None, :1])
                coarse = resize_images(views[index].alpha[None], splatter.input_cameras.sizes[index], "bicubic")
                levels = [torch.cat([levels[0], alpha.sub_(encode_alpha(coarse), alpha=GAUSSIAN_COLOUR_WEIGHT)], 1)]
            # If any level above 0 is requested, build one more: it is cheap, and later frames are likely to need it.
            for _ in range(max_levels[index] and max_levels[index] + 1):
                height, width = levels[-1].shape[2:]
                levels.append(resize_images(levels[-1], (-(-width // 2), -(-height // 2)), "bicubic"))
            return [
                [splatter.backend.prepare_source(part.expand(-1, 3, -1, -1)) for part in level.split(3, 1)]
                for level in levels
            ]

        self._pyramids.update(zip(missing, splatter.backend.map_tasks(create_pyramid, missing), strict=True))
        pyramids = _get_lru_entries(self._pyramids, max_levels, should_evict=True)
        return {(index, level): pyramids[index][level] for index, level in keys}

    def _get_views(self, indices: list[int], should_evict: bool = True) -> dict[int, _CoarseView]:
        splatter, size = self._splatter, self._guide_size
        views, device = splatter.scene.views, splatter.backend.device
        if missing := sorted(set(indices) - self._views.keys()):
            for positions in splatter.split_batches(splatter.input_cameras[missing]):
                batch = [missing[position] for position in positions]
                render = splatter.render_coarse(splatter.input_cameras[batch])
                photos = (
                    torch.stack([views.get_image(index, device, size) for index in batch]) / splatter.input_gains[batch]
                )
                valid_mask = torch.ones_like(photos[:, :1])
                if views.mattes:
                    valid_mask = -dilate_images(
                        -torch.stack([views.get_matte(index, device, size)[1:] for index in batch]), 1
                    )
                guides = create_guides(
                    resize_images(render.disparity, size), photos, valid_mask, resize_images(render.alpha, size)
                )
                self._views.update(zip(batch, map(_CoarseView, render.colour, render.alpha, guides), strict=True))
        return _get_lru_entries(self._views, indices, should_evict)


def _get_lru_entries[K, V](cache: OrderedDict[K, V], keys: Collection[K], should_evict: bool) -> dict[K, V]:
    """Return the entries of `keys`, and mark them as the most recently used."""
    for key in keys:
        cache.move_to_end(key)
    while should_evict and len(cache) > len(keys) + _SPARE_ENTRY_COUNT:
        cache.popitem(last=False)
    return {key: cache[key] for key in keys}
